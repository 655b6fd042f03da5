"""`%run`: the script gets a process and a run of its own, as under `python`, and leaves neither behind."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar

from rewriter import debug
from rewriter.engine.ending import Ending
from rewriter.engine.session import session_of
from rewriter.launch import tracebacks
from rewriter.notebook.cells import HAS_HASH_SEED, compiled
from rewriter.notebook.names import use_builtin_open
from rewriter.notebook.recoding import Recoding
from rewriter.patching.patcher import Patcher
from rewriter.process import Process
from rewriter.runtime import startup
from rewriter.script import calls, stack
from rewriter.script.relaunch import Launch
from rewriter.source.header import prelude_length, start_call
from rewriter.source.plan import survey
from rewriter.workspace.project import find_root


class ScriptRun:
    """Nothing tells of the script's end, so its run is closed with the cell, or when the next script starts."""

    current: ClassVar[ScriptRun | None] = None
    _imported: ClassVar[set[str]] = set()
    """The project's modules that scripts have imported."""

    def __init__(self, shell: Any, process: Process, main: FrameType, saves: bool, then: Callable[[], None]) -> None:
        """Open the run of the script whose top-level frame is `main`. `then` is called once it is closed."""
        self._process, self._main = process, main
        process.on_close(lambda: setattr(ScriptRun, "current", None))
        self.forget_modules()
        self._before, self._then = set(process.project.modules()), then
        try:
            if not HAS_HASH_SEED:
                text = "the order of sets will differ between kernels; start Jupyter with PYTHONHASHSEED=0 to fix it"
                process.warn("hash-seed", text)
            startup.open_run(process, Launch(None), saves=saves, main=main)
        except BaseException:
            then()
            raise
        ScriptRun.current, session = self, session_of(process)
        process.patcher.delitem(vars(sys), "last_value")  # It is of some earlier cell.
        self._ending = session and Ending(session, main)
        if session:
            session.signals.holds_interrupt = True
        process.patcher.wrap(shell, "showtraceback", show_traceback)
        use_builtin_open(process.patcher, main.f_globals)
        shell.events.register("post_execute", self.close)
        process.patcher.on_undo(lambda: shell.events.unregister("post_execute", self.close))

    @classmethod
    def forget_modules(cls) -> None:
        """The last script left its state in those that it imported, and they may have been edited since."""
        while cls._imported:
            sys.modules.pop(cls._imported.pop(), None)

    def is_running(self) -> bool:
        return self._main in stack.frames()

    def close(self) -> None:
        ScriptRun._imported = self._process.project.modules().keys() - self._before - {"__main__"}
        try:
            startup.close_run(self._process, ended_normally=bool(self._ending and self._ending.was_normal()))
        finally:
            self._then()


def show_traceback(original: Any, exc_tuple: Any = None, *args: Any, **options: Any) -> Any:
    """Show the user's own lines, and none of ours."""
    if error := (exc_tuple or sys.exc_info())[1]:
        tracebacks.clean(error)
        exc_tuple = type(error), error, error.__traceback__
    return original(exc_tuple, *args, **options)


def rewrite(process: Process, patcher: Patcher, shell: Any, filename: str) -> None:
    """If a script trains and is not instrumented, have IPython run it with our calls, until the patcher undoes that."""
    path = Path(filename).expanduser().resolve()
    found = survey(path, root=find_root(path), is_known_script=False, functions=process.settings.loop)
    for each in (each for each in found.findings if each.obstacle):
        process.warn("not-saved", f"the loop at {each.file.name}:{each.site.line} is not being saved: {each.obstacle}")
    sites = found.sites()
    if not any(sites.values()) or calls.seem_present(path.read_bytes()):
        return
    ScriptRun.forget_modules()
    recoding = Recoding(patcher, sites)
    for warning in recoding.swap():
        process.warn("not-saved", warning)
    tree = recoding.module_tree(str(path))
    tree.body.insert(prelude_length(tree) + 1, ast.parse(start_call()).body[0])

    def compile_(source: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        return compiled(tree, str(name)) if name == path else compile(source, name, *args, **kwargs)

    debug.log(f"{path} is rewritten in memory")
    # IPython reads and compiles the file by itself, past every import hook.
    patcher.setitem(type(shell).safe_execfile.__globals__, "compile", compile_)
