"""The run of one training cell, inside a process that was seeded long before and lives on after it."""

from __future__ import annotations

import ast
import logging
import os
import signal
import sys
from dataclasses import dataclass
from time import monotonic
from types import FrameType
from typing import Any

from rewriter import debug, messages, runtime
from rewriter.engine.schedule import DEFAULT_SECONDS
from rewriter.engine.session import Session
from rewriter.notebook.cells import HAS_HASH_SEED, Cell, Notebook
from rewriter.notebook.finding import Plan
from rewriter.notebook.names import Namespace, use_builtin_open
from rewriter.notebook.recoding import Recoding
from rewriter.notebook.selection import CellIdentity, CellSelector
from rewriter.notebook.start import CannotRewind, Start
from rewriter.patching.patcher import Patcher
from rewriter.process import Current, Process
from rewriter.process.observer import LoopView, Observer
from rewriter.runtime import startup
from rewriter.script import calls
from rewriter.script.relaunch import Launch
from rewriter.state.context import KnownDigests
from rewriter.store import Run, location
from rewriter.workspace.settings import load_settings

_LONGEST_LABEL = 60
_OF_ONE_RUN = tuple(f"rewriter.{part}." for part in ("engine", "outputs", "record", "determinism.readings"))
"""Where the observers come from that are made for each run. Those of adapters and pools stay."""
_STATE_OF_ONE_RUN = ("outputs", "open files", "environment")


class _Lease(Process):
    """The kernel's process as one run sees it. All is shared, but closing it undoes only what the run installed."""

    def __init__(self, kernel: Process) -> None:
        vars(self).update(_kernel=kernel, patcher=Patcher(), _on_close=[], _warned=set())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._kernel, name, value)


class _AfterRewind(Observer):
    """A compiled graph or a cache may hold on to what a rewind has dropped, and train that in place of the model."""

    def __init__(self, session: Session, start: Start) -> None:
        self._session, self._start = session, start

    def stepped(self, loop: LoopView) -> None:
        if not self._start.dropped:
            return
        observers = self._session.process.observers
        self._session.schedule.watched = any(
            type(each).stepped is not Observer.stepped for each in observers if each is not self
        )
        if variable := self._start.still_in_use():
            self._start.is_spoilt = True
            raise messages.stop(
                f"the cell cannot go on in this kernel, because a cache still uses an old part of {variable}; "
                "restart the kernel and run all cells"
            )


@dataclass
class Stopped:
    """What is kept of a training cell that did not come to its end, in case it is run again."""

    code: str
    start: Start
    run: Run
    seconds: float


class Training:
    """Surrounds the statements `block` of the notebook's last cell, with `open` and `close`."""

    def __init__(
        self, kernel: Process, notebook: Notebook, namespace: Namespace, block: list[ast.stmt], seeds: list[ast.stmt]
    ) -> None:
        """`seeds` are the statements by which the cell has just seeded something. They count as part of its code."""
        block = [*seeds, *block]
        self._kernel, self._notebook, self._namespace, self._block = kernel, notebook, namespace, block
        self._process, self._began = _Lease(kernel), monotonic()
        self.code = ast.unparse(ast.Module(block, []))
        self.run: Run | None = None
        self.is_finished = False

    def open(self, plan: Plan, flags: int, id_: str | None, after: list[str], stopped: Stopped | None) -> ast.Module:
        """Choose the run, and return the cell's tree with our calls. Call `close` even if this fails."""
        process, notebook, cell = self._process, self._notebook, self._notebook.cells[-1]
        self._prepare(plan)
        launch = Launch(None)
        launch.arguments = [_label(cell)]
        selector = self._selector = CellSelector(process, launch, CellIdentity(process, launch, self.code, id_, after))
        if not (stopped and stopped.code == self.code and self._rewind(stopped)):
            self._start = Start(process, notebook, self._namespace, self._block)
        reach = self._start.reach
        selector.identity.cell["start"] = self._start.digests
        self._namespace.only = reach.read | reach.written
        for name, module in reach.globals.items():
            process.patcher.setitem(process.library_objects, f"@{name}", module)

        selector.apply_threads()
        in_force = dict(process.remembered)
        process.on_close(lambda: process.remembered.update(in_force))
        session = startup.choose(selector)
        _hold_interrupts(session)
        if self._start.dropped:
            process.patcher.insert(process.observers, _AfterRewind(session, self._start))
        startup.follow(session)
        self._warn_of_set_up(in_force)

        variables = vars(notebook.module)
        process.patcher.setitem(variables, calls.ALIAS, runtime)
        use_builtin_open(process.patcher, variables)
        recoding = Recoding(process.patcher, plan.modules)
        trees = {each: recoding.cell_tree(each, sites, flags) for each, sites in plan.cells.items()}
        for warning in recoding.swap():
            process.warn("not-saved", warning)
        return trees.get(cell, cell.tree)

    def _prepare(self, plan: Plan) -> None:
        """Read the settings, which a cell may have changed, and forget what the last run knew."""
        process, notebook = self._process, self._notebook
        debug.configure()
        messages.Stop.was_raised = False
        settings = load_settings(process.root)
        if settings.seed != process.settings.seed:
            messages.say(
                f"the seed stays {process.seed}, since cells have drawn from it; %reload_ext rewriter seeds anew"
            )
        process.settings = settings._replace(seed=process.settings.seed)
        process.state.digests = KnownDigests()
        process.patcher.delitem(vars(sys), "last_value")  # It is of some earlier cell.
        process.on_close(location.close_all)
        own = [each for each in notebook.cells[-1].family() if each in plan.cells] or notebook.cells[-1:]
        definers = (cell for cell in reversed(notebook.cells) if cell is notebook.cells[-1] or _defines(cell))
        notebook.show_sources([*own, *plan.cells, *(each for cell in definers for each in cell.family())])

    def _rewind(self, stopped: Stopped) -> bool:
        """Put things back for a cell that is run again, unless its run cannot go on from there."""
        selector, run = self._selector, stopped.run
        try:
            if self._process.settings.resume == "never":
                raise CannotRewind("DETRAIN_RESUME is never")
            if not run.checkpoints() and stopped.seconds > DEFAULT_SECONDS:
                raise CannotRewind("none of its training was saved")
            if self._process.settings.resume == "auto" and (objection := selector.objection(run)):
                raise CannotRewind(objection)
            stopped.start.rewind()
        except Exception as error:
            why = error if isinstance(error, CannotRewind) else f"putting its state back raised {messages.told(error)}"
            selector.refusal = f"the cell starts over with the variables as they are now, because {why}"
            if run.checkpoints():
                selector.refusal += "; the old run is kept, and goes on if you run all cells as they were"
            return False
        if not run.checkpoints():
            messages.say("the cell stopped before its first save, so its variables are back as they were when it began")
        self._start, selector.rewound = stopped.start, run.folder.name
        return True

    def _warn_of_set_up(self, in_force: dict[str, Any]) -> None:
        """Name what earlier cells did that a script's run would have had a say in."""
        process, reach = self._process, self._start.reach
        if other := [name for name, now in in_force.items() if process.remembered.get(name) != now]:
            then = process.remembered[other[0]]
            text = f"{other[0]} was {then}, and is {in_force[other[0]]} in this kernel"
            process.warn("environment", f"{text}: the bits may differ from an unbroken run's")
        has_log = any(isinstance(each, logging.FileHandler) for each in logging.root.handlers)
        for name in (*reach.open_files, *["logging"] * has_log):
            text = f"`{name}` holds a file that an earlier cell opened, so a resume does not put its contents back"
            process.warn("outputs", f"{text}; open it in the cell that trains")
        if not HAS_HASH_SEED and (reach.text_sets or self._start.orders_a_set):
            text = "the order of a set of strings differs in each kernel, so a cell that depends on it cannot resume"
            process.warn("hash-seed", f"{text}; sort the set, or start Jupyter with PYTHONHASHSEED=0")

    def close(self, succeeded: bool) -> None:
        """End the run. This passes on an interrupt that is still being held back."""
        kernel, session = self._kernel, self._process.session
        try:
            startup.close_run(self._process, ended_normally=succeeded)
        finally:
            Current.process, self._namespace.only = kernel, None
            kernel.observers[:] = [
                each for each in kernel.observers if not type(each).__module__.startswith(_OF_ONE_RUN)
            ]
            for name in _STATE_OF_ONE_RUN:
                kernel.global_state.pop(name, None)
            self.run = session.run if session else None
            self.is_finished = bool(session and session.exited_cleanly)
        if self.is_finished and self._selector.forced:
            os.environ.pop("DETRAIN_RESUME", None)  # Or running the cell once more would go back to that checkpoint.

    def stopped(self) -> Stopped | None:
        """Call this at the end of a cell that failed or was stopped."""
        if self.run is None:
            return None
        self._start.note_stop()
        return Stopped(self.code, self._start, self.run, monotonic() - self._began)


def _hold_interrupts(session: Session) -> None:
    """In a cell with `await`, ipykernel's handler only cancels the next wait, which a training loop never comes to."""
    session.signals.holds_interrupt = True
    theirs: Any = signal.getsignal(signal.SIGINT)

    def interrupt(number: int, frame: FrameType | None) -> None:
        (signal.default_int_handler if session.is_training(frame) else theirs)(number, frame)

    if getattr(theirs, "__module__", "").startswith("ipykernel."):
        signal.signal(signal.SIGINT, interrupt)
        session.process.patcher.on_undo(lambda: signal.signal(signal.SIGINT, theirs))


def _label(cell: Cell) -> str:
    """Return the line by which `status` tells this cell's runs from others'."""
    statements = cell.statements(min(cell.trained), min(cell.trained) + 1)
    return ast.unparse(statements[-1]).partition("\n")[0][:_LONGEST_LABEL]


def _defines(cell: Cell) -> bool:
    return any(isinstance(node, ast.FunctionDef) for statement in cell.statements() for node in ast.walk(statement))
