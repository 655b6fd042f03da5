"""Which of the project's functions have run in this process, learnt at no cost to the calls.

From Python 3.12, `sys.monitoring` tells of each function's first call. Before that, the interpreter counts calls in the
code object, to know when to optimise it; the counter's place is measured and proved at import.
"""

from __future__ import annotations

import ctypes
import sys
from types import CodeType

_TOOL = "detrain-rewrite"


class Coverage:
    def __init__(self) -> None:
        self.files: set[str] = set()
        """Those that are watched."""
        self._waiting: dict[int, CodeType] = {}
        self._ran: list[CodeType] = []
        self._tool: int | None = None

    def watch(self, module: CodeType) -> None:
        """Follow all functions in a module's code. Where this Python cannot, the file stays out of `files`."""
        if not self._can_watch():
            return
        self.files.add(module.co_filename)
        waiting = [module]
        while waiting:
            inner = [each for each in waiting.pop().co_consts if isinstance(each, CodeType)]
            waiting += inner
            for code in inner:
                self._waiting[id(code)] = code
                if sys.version_info >= (3, 12) and self._tool is not None:
                    sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.PY_START)

    def ran(self) -> list[CodeType]:
        """Return the code objects that have been called. The list only grows."""
        if _COUNTER:
            offset, fresh = _COUNTER
            for address in list(self._waiting):
                if ctypes.string_at(address + offset, len(fresh)) != fresh:
                    self._ran.append(self._waiting.pop(address))
        return list(self._ran)

    def _can_watch(self) -> bool:
        if sys.version_info < (3, 12):
            return _COUNTER is not None
        else:
            # The other numbers are reserved for debuggers, profilers and the like.
            for tool in (4, 3) if self._tool is None else ():
                if sys.monitoring.get_tool(tool) is None:
                    sys.monitoring.use_tool_id(tool, _TOOL)
                if sys.monitoring.get_tool(tool) == _TOOL:
                    sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, self._started)
                    self._tool = tool
                    break
            return self._tool is not None

    if sys.version_info >= (3, 12):

        def _started(self, code: CodeType, offset: int) -> object:
            self._ran.append(code)
            return sys.monitoring.DISABLE


def _find_counter() -> tuple[int, bytes] | None:
    """Return the offset of a code object's count of calls, and its bytes before the first."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 12):
        return None
    first, second = (eval("lambda: None") for _ in range(2))
    size, header = CodeType.__basicsize__, object.__basicsize__

    def read(function: object) -> bytes:
        return ctypes.string_at(id(function.__code__), size)  # type: ignore[attr-defined]

    first()  # Python 3.10 also keeps a frame from the first call, so the counter is what the second one changes.
    once = read(first)
    first()
    changed = [at for at, (old, new) in enumerate(zip(once, read(first), strict=True)) if old != new and at >= header]
    if len(changed) != 1:
        return None
    span = slice(changed[0], changed[0] + 2)
    fresh = read(second)[span]
    for _ in range(300):
        second()
        if read(second)[span] == fresh:
            return None
    return span.start, fresh


_COUNTER = _find_counter()
