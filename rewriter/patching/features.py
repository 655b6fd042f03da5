"""Keep a library's new release from breaking more than the one part of an adapter that it no longer fits.

Each such part is installed as a feature. If its installation fails, or one of its wrappers later runs into a name or
a signature that has changed, all that the feature did is taken back, the user is warned, and the script goes on.
"""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.messages import told
from rewriter.script import stack

REMEDY = "upgrade detrain-rewrite, or use an older release"
_ABSENT = object()

installing: ContextVar[Feature | None] = ContextVar("installing", default=None)

Table = dict[Any, Any] | list[Any]


class Moved(DetrainError):
    """A library no longer has a part that an adapter relies on."""


def is_misfit(error: BaseException) -> bool:
    """Tell whether our own code ran into this error. One that the library or the script raised is not ours to catch."""
    if isinstance(error, Moved):
        return True
    if not isinstance(error, AttributeError | ImportError | LookupError | TypeError | ValueError):
        return False
    places = stack.traceback_of(error)
    while places and places[-1].tb_frame.f_code.co_name in ("__getattr__", "__getattribute__"):
        places.pop()
    if not places:
        return False
    code = places[-1].tb_frame.f_code
    is_deliberate = dis.opname[code.co_code[places[-1].tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    return stack.is_ours(places[-1].tb_frame) and not is_deliberate


class Feature:
    """A part of an adapter that can be turned off by itself."""

    def __init__(
        self, library: str, purpose: str, warn: Callable[[str, str], None], tables: list[Table], plugin: str = ""
    ) -> None:
        """`tables` are the registries that an adapter may add to. `plugin` names the other package that it is from."""
        self.library, self.purpose, self.plugin = library, purpose, plugin
        self.on = True
        self.undo: list[Callable[[], object]] = []
        self.warn, self._tables = warn, tables
        self._seen: list[Table] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[Feature]:
        """Own what the block patches and registers, except for what a feature inside it does."""
        outer = installing.get()
        if outer:
            outer._claim()
        token = installing.set(self)
        self._note_tables()
        try:
            try:
                yield self
            finally:
                self._claim()
        except Exception as error:
            self.turn_off(error)
        finally:
            installing.reset(token)
            if outer:
                outer._note_tables()

    def needs(self, *others: Feature) -> None:
        """Go off with any of these, now or later."""
        for other in others:
            reason = Moved(f"it needs {other.purpose}")
            if not other.on:
                raise reason
            other.undo.append(functools.partial(self.turn_off, reason))

    def needs_one_of(self, *others: Feature) -> None:
        """Go off once all of these are off, now or later."""

        def check() -> None:
            if not any(other.on for other in others):
                self.turn_off(Moved(f"it needs {others[0].purpose}"))

        for other in others:
            other.undo.append(check)
        check()

    def turn_off(self, error: BaseException) -> None:
        if not self.on:
            return
        self.on = False
        debug.log(f"turning off {self.purpose or 'the adapter'} for {self.library}: {told(error)}")
        while self.undo:
            self.undo.pop()()
        lost = f"{self.purpose} is off and " if self.purpose else ""
        if self.plugin:
            cause = error.cause if isinstance(error, Moved) else told(error)
            fault, cause = f"the plug-in {self.plugin} does not fit {self.library}", f"{cause}; upgrade or uninstall it"
        else:
            cause = str(error) if isinstance(error, Moved) else f"{told(error)}; {REMEDY}"
            fault = f"our support for {self.library} does not fit"
        self.warn("adapter", f"{fault}, so {lost}a resume may not be exact: {cause}")

    def is_misfit(self, error: Exception) -> bool:
        """Tell whether an error that left this feature's code is a reason to turn it off, rather than to raise."""
        return bool(self.plugin) or is_misfit(error)

    def guard(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls `wrapper(original, ...)`, and the original alone once the wrapper has failed.

        `Patcher.wrap` does this by itself. Use it for a callback that is handed to a library.
        """

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not self.on:
                return original(*args, **kwargs)
            call = GuardedCall(original)
            try:
                return wrapper(call, *args, **kwargs)
            except Exception as error:
                if not call.is_to_blame(self, error):
                    raise
                misfit = error
            return call.finish(self, misfit, args, kwargs)

        return guarded

    def _note_tables(self) -> None:
        self._seen = [table.copy() for table in self._tables]

    def _claim(self) -> None:
        """Take on the undoing of all that the tables have gained since they were last noted."""
        for table, seen in zip(self._tables, self._seen, strict=True):
            if isinstance(table, dict) and isinstance(seen, dict):
                changed = [(key, new) for key, new in table.items() if seen.get(key, _ABSENT) is not new]
                self.undo += (_putting_back(table, key, new, seen.get(key, _ABSENT)) for key, new in changed)
            elif isinstance(table, list):
                self.undo += (_removing(table, new) for new in table if not any(new is old for old in seen))


class GuardedCall:
    """The original function as a wrapper sees it during one call. It notes the outcome, so as never to run twice."""

    __slots__ = ("__wrapped__", "_failed", "_result")

    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__, self._failed, self._result = original, False, _ABSENT

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._result = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            # Arguments that a Python function cannot take are refused before any of it has run.
            has_run = error.__traceback__ is None or error.__traceback__.tb_next is not None
            self._failed = has_run or not isinstance(error, TypeError)
            raise
        return self._result

    def is_to_blame(self, feature: Feature, error: Exception) -> bool:
        """Tell whether an error that left the wrapper means that the wrapper does not fit the library."""
        return not self._failed and feature.is_misfit(error)

    def finish(self, feature: Feature, misfit: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Complete the call without the wrapper, and turn its feature off."""
        # If the original refuses these arguments too, the fault is the caller's, and the feature stays on.
        result = self.__wrapped__(*args, **kwargs) if self._result is _ABSENT else self._result
        feature.turn_off(misfit)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _putting_back(table: dict[Any, Any], key: Any, ours: object, before: object) -> Callable[[], object]:
    def put_back() -> None:
        if table.get(key) is ours:
            table.pop(key) if before is _ABSENT else table.update({key: before})

    return put_back


def _removing(table: list[Any], ours: object) -> Callable[[], object]:
    def remove() -> None:
        table[:] = [other for other in table if other is not ours]

    return remove
