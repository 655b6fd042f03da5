"""matplotlib: figures are saved by their own pickle, and replaced by their copies wherever the script holds them.

A figure's parts are tied together by weak references and tables of ids, which only its pickle mends. All the objects of
one checkpoint go through one pickler, so that the copy of `ax` is an axes of the copy of `fig`.
"""

from __future__ import annotations

import io
import pickle
import re
import types
import warnings
from contextvars import ContextVar
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.cbook import CallbackRegistry

from rewriter.plugin import (
    IGNORED,
    Host,
    Parts,
    Pickler,
    Recipe,
    Recreated,
    TypeHandler,
    Unpickler,
    Unsavable,
    imported,
    is_importable,
    require,
)

_PACKAGES = ("matplotlib", "mpl_toolkits")
_REGISTRIES = ("rcParams", "rcParamsDefault", "colormaps", "color_sequences")
_GOES_BACK = re.compile(rb"get_fig(nums|labels)|fignum_exists|\bnum\s*=|\bfigure\(\s*(?!\w+\s*=|\))")
"""The calls by which a script can reach an open figure that it does not hold."""
_LATEST = 3
_OUTSIDE: ContextVar[tuple[Any, ...]] = ContextVar("outside")
"""The script's objects that the pickle which is being loaded refers to."""


def install(host: Host) -> None:
    copied = Copied(host)
    shared = {id(getattr(matplotlib, name)): name for name in _REGISTRIES if hasattr(matplotlib, name)}
    by_name = Recreated(lambda obj: (imported, ("matplotlib", shared[id(obj)])))

    def choose(obj: Any) -> TypeHandler:
        return by_name if id(obj) in shared else IGNORED if host.is_worker else copied

    def on_backends(module: types.ModuleType) -> None:
        host.register(module.FigureCanvasBase, OfFigure())
        host.register(module.FigureManagerBase, OfFigure())
        host.register(module.RendererBase, IGNORED)  # Each drawing fills it anew.

    def on_pyplot(_: types.ModuleType) -> None:
        # pyplot has no public way to list its figures without making each the current one, or to adopt a figure.
        require(_figures(), "figs", "_set_new_active_manager")
        host.register(Pyplot, OpenHandler(host))
        host.add_global_object("@pyplot", PYPLOT)

    for package in _PACKAGES:
        host.register(package, choose)
    # A `with` block goes on holding the writer that set-up made, so that one must get the frames.
    host.register("matplotlib.animation.AbstractMovieWriter", None)
    host.register(matplotlib.RcParams, lambda obj: by_name if id(obj) in shared else copied)
    host.observe(capturing=copied.begin)
    host.on_import("matplotlib.backend_bases", on_backends)
    host.on_import("matplotlib.pyplot", on_pyplot)
    host.add_global_state("matplotlib", _Settings().read, _write_settings)


class _Settings:
    """`rcParams`, as far as the loop has changed them."""

    def __init__(self) -> None:
        self._first = dict(dict.items(matplotlib.rcParams))

    def read(self) -> dict[str, bytes]:
        changed = (each for each in dict.items(matplotlib.rcParams) if each[1] is not self._first.get(each[0]))
        return {name: pickle.dumps(value) for name, value in changed if not name.startswith("backend")}


def _write_settings(saved: dict[str, bytes]) -> None:
    dict.update(matplotlib.rcParams, {name: pickle.loads(value) for name, value in saved.items()})


def _figures() -> Any:
    return imported("matplotlib._pylab_helpers", "Gcf")


def outside(index: int) -> Any:
    """Stands in a pickle for one of the script's own objects."""
    return _OUTSIDE.get()[index]


def with_canvas(figure: Any, saved: tuple[dict[str, Any], Any]) -> None:
    state, canvas = saved
    figure.__setstate__(state)
    if canvas:
        canvas(figure)


class _Writer(Pickler):
    def __init__(self, host: Host) -> None:
        self._file, self._host = io.BytesIO(), host
        super().__init__(self._file, 5)
        self.last: Any = None
        self._outside: list[Any] = []

    def take(self, obj: Any) -> tuple[Any, ...]:
        """Return the object that was pickled before, this one's pickle, and the script's objects that it refers to."""
        self._file.seek(0)
        self._file.truncate()
        self._outside = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.dump(obj)
        before, self.last = self.last, obj
        return before, self._file.getvalue(), *self._outside

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if isinstance(obj, (types.FunctionType, type)):
            is_outside = not is_importable(obj)
        else:
            is_outside = self._host.owns(cls) and not _is_drawn(cls)
        if is_outside:
            self._outside.append(obj)
            return outside, (len(self._outside) - 1,)
        if not isinstance(obj, (Artist, CallbackRegistry)):
            return super().reducer_override(obj)
        # Their own pickles drop the callbacks by which a colour bar follows its image, and a window its figure.
        make, arguments, state, *_ = obj.__reduce_ex__(5)
        if isinstance(obj, CallbackRegistry):
            state["callbacks"] = {signal: self._lasting(table) for signal, table in obj.callbacks.items()}
        elif is_importable(getattr(obj.stale_callback, "__func__", obj.stale_callback)):
            state["stale_callback"] = obj.stale_callback
        if "__mpl_version__" not in state:  # Which marks a figure.
            return make, arguments, state
        state.pop("_restore_to_pylab", None)  # `Open` gives it back its own number instead.
        canvas = None if obj.canvas.required_interactive_framework else type(obj.canvas)
        return make, arguments, (state, canvas), None, None, with_canvas

    def _lasting(self, references: dict[int, Any]) -> dict[int, Any]:
        """Leave out the callbacks of a window, which a new one connects again."""
        kept = {}
        for number, reference in references.items():
            callback = reference()
            owner, code = getattr(callback, "__self__", None), getattr(callback, "__code__", None)
            is_part = _is_drawn(type(owner)) and "backend" not in type(owner).__module__
            is_named = owner is None and is_importable(callback)
            if is_part or is_named or (code and self._host.owns(code.co_filename)):
                kept[number] = callback
        return kept


def _is_drawn(cls: type) -> bool:
    return any(str(base.__module__).startswith(_PACKAGES) for base in cls.__mro__)


class _Reader(Unpickler):
    """Loads one pickle after another, each of which may refer to what those before it made."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(types.SimpleNamespace(read=self._file.read, readline=self._file.readline))

    def take(self, data: bytes, outside: tuple[Any, ...]) -> Any:
        self._file.seek(0)
        self._file.write(data)
        self._file.seek(0)
        token = _OUTSIDE.set(outside)
        try:
            return self.load()
        finally:
            _OUTSIDE.reset(token)


class _Stream:
    """Stands in the recipes for the reader that they share."""


def reader() -> Any:
    return _Reader()


def copy(source: _Reader, before: Any, data: bytes, *outside: Any) -> Any:
    """`before` is only there to be made first."""
    return source.take(data, outside)


class Copied(TypeHandler):
    """Any object of matplotlib's. It is saved at each snapshot, as a pickle that may refer to those before it."""

    runs_user_code = True  # Pickling does, for the script's own subclass of an artist.

    def __init__(self, host: Host) -> None:
        self._host = host
        self._open: tuple[_Stream, _Writer] | None = None
        host.register(_Stream, Recreated(lambda _: (reader, ())))

    def begin(self) -> None:
        self._open = None

    def fixed(self, obj: Any) -> object:
        return object()  # Nothing cheaper than the pickle tells whether it has changed.

    def recipe(self, obj: Any) -> Recipe:
        stream, writer = self._open = self._open or (_Stream(), _Writer(self._host))
        try:
            return copy, (stream, *writer.take(obj))
        except Exception as error:
            self._open = None  # The pickler now remembers objects that no pickle holds.
            raise Unsavable(f"this {type(obj).__name__} of matplotlib's cannot be pickled") from error


class OfFigure(TypeHandler):
    """A canvas or a window, which is found again through its figure."""

    def fixed(self, obj: Any) -> object:
        return object()

    def recipe(self, obj: Any) -> Recipe:
        if hasattr(obj, "canvas"):
            return getattr, (obj.canvas, "manager")
        return canvas_of, (obj.figure, obj.manager and obj.manager.num)


def canvas_of(figure: Any, number: int | None) -> Any:
    """A figure with a number is pyplot's. Giving it a window gives it a new canvas, so that comes first."""
    if number is not None and figure.canvas.manager is None:
        imported("matplotlib.pyplot", "new_figure_manager")(number, FigureClass=lambda **_: figure)
    return figure.canvas


class Pyplot:
    """Stands among the roots for pyplot's open figures, which no variable need hold."""


PYPLOT = Pyplot()


def pyplot() -> Pyplot:
    imported("matplotlib.pyplot")
    return PYPLOT


class OpenHandler(TypeHandler):
    """The figures by their numbers, the current one last. Many scripts leave one open in each epoch, for good."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def read(self, obj: Any) -> Parts:
        managers = list(_figures().figs.values())
        if len(managers) > _LATEST and not self._host.source_has(_GOES_BACK):
            managers = managers[-_LATEST:]
        return {f"figure({manager.num})": manager.canvas.figure for manager in managers}

    def write(self, obj: Any, parts: Parts) -> None:
        plt = imported("matplotlib.pyplot")
        for manager in list(_figures().figs.values()):
            if manager.canvas.figure not in parts.values():
                plt.close(manager.num)
        for name, figure in parts.items():
            if (number := int(name.removeprefix("figure(")[:-1])) not in _figures().figs:
                _figures()._set_new_active_manager(canvas_of(figure, number).manager)
            plt.figure(number)

    def recipe(self, obj: Any) -> Recipe:
        return pyplot, ()
