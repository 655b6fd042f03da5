"""Jitted functions: how one is made again, and whether its compiled code holds a value that has changed since.

`jit` runs a function once, and keeps the globals and closure variables that it read as constants. A resume traces it
again and finds their present values, so it would not compute what the first process did.
"""

from __future__ import annotations

import dis
import functools
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
from jax._src import core, pjit  # No public call tells when a function is traced, or with what it was jitted.

from rewriter.adapters.jax import placement
from rewriter.plugin import CONSTANT, Host, Parts, Recipe, TypeHandler, attributes, debug, require

Captured = dict[str, Any]
"""Values by the expression that reads each. Arrays stand as weak references."""

_RESOLVED = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_MOST_ITEMS = 256


def install(host: Host) -> None:
    require(pjit, "make_jit", "_infer_params")
    jitted_class = type(jax.jit(install))
    require(jitted_class, "_clear_cache")
    handler, traces = Jitted(), Traces(host)

    def make_jit(original: Any, function: Any, **options: Any) -> Any:
        made = original(function, **options)
        if core.trace_state_clean():
            handler.options[made] = options
        return made

    host.wrap(pjit, "make_jit", make_jit)
    host.register(jitted_class, handler)
    host.wrap(pjit, "_infer_params", traces.on_slow_call)
    check = functools.partial(traces.watch_stale, handler.options)
    host.observe(entered=check, capturing=check)


class Jitted(TypeHandler):
    """All but the function inside is a cache."""

    def __init__(self) -> None:
        self.options: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()

    def read(self, obj: Any) -> Parts:
        return {"__wrapped__": obj.__wrapped__} if hasattr(obj, "__wrapped__") else {}

    def recipe(self, obj: Any) -> Recipe:
        if obj not in self.options:
            return CONSTANT.recipe(obj)
        # These were worked out from the function's signature, which a blank function may not show.
        resolved = {name: getattr(obj._jit_info, name) for name in _RESOLVED}
        return jitted, (obj._fun, placement.dumps(self.options[obj] | resolved))


def jitted(function: Any, options: bytes) -> Any:
    return pjit.make_jit(function, **placement.loads(options))


class Traces:
    """Keeps what each trace of the user's code has captured, and warns when one is called after that has changed."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._traces: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], Captured]] = weakref.WeakKeyDictionary()

    def on_slow_call(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        """JAX takes this path to trace a function, and to find an earlier trace that its fast path does not have."""
        result = original(function, *args, **kwargs)
        if self._host.run_id is None or not core.trace_state_clean():
            return result
        trace = result[0].params["jaxpr"]
        if trace not in self._traces:
            # A trace from set-up is made in the same way by a resume.
            captured = {} if self._host.in_set_up else self._captured(function)
            with debug.suppress(TypeError):  # A callable that takes no weak reference.
                self._traces[trace] = (weakref.ref(function), captured)
        elif name := self._changed(function, self._traces[trace][1]):
            self._traces[trace][1].clear()
            title, line = getattr(function, "__name__", "function"), self._host.script_line()
            self._host.warn(
                "jax-retrace",
                f"the jitted `{title}` that is called at {line} still uses the `{name}` that it was traced with, which "
                "has changed since. A resume would use the new one, and not be exact; pass it as an argument",
            )
        return result

    def watch_stale(self, functions: Any) -> None:
        """Send the next call of each function with a stale trace down the slow path. It finds the same trace there."""
        for reference, captured in list(self._traces.values()):
            if captured and (function := reference()) is not None and self._changed(function, captured):
                for each in [each for each in list(functions) if each._fun is function]:
                    each._clear_cache()

    def _changed(self, function: Any, before: Captured) -> str | None:
        now = self._captured(function) if before else {}
        return next((name for name, value in before.items() if name in now and not _is_same(value, now[name])), None)

    def _captured(self, function: Any) -> Captured:
        """Follow the user's functions from this one, and collect the numbers and arrays that they name."""
        found: Captured = {}
        waiting, seen = [function], set()
        for each in waiting:
            if id(each) in seen:
                continue
            seen.add(id(each))
            named: list[tuple[str, Any]] = []
            if isinstance(each, functools.partial):
                waiting.append(each.func)
            elif isinstance(each, MethodType) and isinstance(each.__func__, FunctionType):
                named = self._named_by(each.__func__, each.__self__)
            elif isinstance(each, FunctionType) and self._host.owns(each.__code__.co_filename):
                named = self._named_by(each)
            elif "__wrapped__" in (own := getattr(each, "__dict__", {})):
                waiting.append(own["__wrapped__"])
            for name, value in named:
                if callable(value) and not isinstance(value, type):
                    waiting.append(value)
                elif constants := tuple(_constants(value)):
                    found.setdefault(name, constants)
        return found

    def _named_by(self, function: FunctionType, instance: Any = None) -> list[tuple[str, Any]]:
        code = function.__code__
        if not self._host.owns(code.co_filename):
            return []
        outer = dict(zip(code.co_varnames[:1], [instance], strict=False)) if instance is not None else {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with debug.suppress(ValueError):  # The cell is empty.
                outer[name] = cell.cell_contents
        named = []
        for is_global, name, attribute in _reads(code):
            value = (function.__globals__ if is_global else outer).get(name)
            if isinstance(value, ModuleType) and not self._host.owns(value):
                continue
            own = attributes(value) if attribute and not isinstance(value, type | jax.Array) else {}
            named.append((f"{name}.{attribute}", own[attribute]) if attribute in own else (name, value))
        return named


@functools.lru_cache(1024)
def _reads(code: CodeType) -> list[tuple[bool, str, str]]:
    """List the variables that the code reads and never sets: whether each is global, its name, and its attribute."""
    codes = [code]
    steps: list[dis.Instruction] = []
    for each in codes:
        codes += (constant for constant in each.co_consts if isinstance(constant, CodeType))
        steps += dis.get_instructions(each)
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    reads = []
    for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        if step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")) and isinstance(step.argval, str):
            attribute = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
            if stored.isdisjoint((step.argval, attribute)):
                reads.append((step.opname == "LOAD_GLOBAL", step.argval, attribute))
    return list(dict.fromkeys(reads))


def _constants(value: Any) -> Iterator[Any]:
    """Give the first numbers and arrays in a value, looking into its lists, tuples and dictionaries."""
    waiting = [value]
    for each in waiting:
        if isinstance(each, bool | int | float | str):
            yield repr(each)
        elif isinstance(each, jax.Array):
            yield weakref.ref(each)
        elif isinstance(each, dict | list | tuple) and len(waiting) + len(each) <= _MOST_ITEMS:
            waiting += each.values() if isinstance(each, dict) else each


def _is_same(before: tuple[Any, ...], now: tuple[Any, ...]) -> bool:
    """What was added since, as to a list that the function itself appends to, does not count."""
    pairs = zip(before, now, strict=False)
    return all(a == b if str in (type(a), type(b)) else a() is b() for a, b in pairs)
