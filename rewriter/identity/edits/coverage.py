"""Which of the project's functions have run in this process, learnt at no cost to the calls.

From Python 3.12, `sys.monitoring` tells of each function's first call. Before that, the interpreter counts calls in the
code object, to know when to optimise it, and `cpython.call_counts` reads that count.
"""

from __future__ import annotations

import functools
import sys
from types import CodeType

from rewriter.cpython import call_counts
from rewriter.patching.patcher import Patcher

_TOOL = "detrain-rewrite"


class Coverage:
    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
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
        if call_counts.available():
            for key, code in list(self._waiting.items()):
                if call_counts.was_called(code):
                    self._ran.append(self._waiting.pop(key))
        return list(self._ran)

    def _can_watch(self) -> bool:
        if sys.version_info < (3, 12):
            return call_counts.available()
        else:
            # The other numbers are reserved for debuggers, profilers and the like.
            for tool in (4, 3) if self._tool is None else ():
                if sys.monitoring.get_tool(tool) is None:
                    sys.monitoring.use_tool_id(tool, _TOOL)
                if sys.monitoring.get_tool(tool) == _TOOL:
                    sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, self._started)
                    self._tool = tool
                    self._patcher.on_undo(functools.partial(self._stop, tool))
                    break
            return self._tool is not None

    if sys.version_info >= (3, 12):

        def _started(self, code: CodeType, offset: int) -> object:
            self._ran.append(code)
            return sys.monitoring.DISABLE

        def _stop(self, tool: int) -> None:
            for code in self._waiting.values():
                sys.monitoring.set_local_events(tool, code, 0)
            sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, None)
            sys.monitoring.free_tool_id(tool)
            self._tool = None
