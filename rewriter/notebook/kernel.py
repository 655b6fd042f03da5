"""Hooks into IPython: seeds the kernel, sees each cell before it runs, and opens a run for those that train."""

from __future__ import annotations

import ast
import linecache
import os
import sys
import threading
import warnings
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, ClassVar

from rewriter import debug, messages
from rewriter.determinism import pools, seeding
from rewriter.engine import library_loops
from rewriter.engine.selection import new_seed
from rewriter.errors import DetrainError
from rewriter.notebook import finding, magics, scripts
from rewriter.notebook.cells import Cell, Notebook
from rewriter.notebook.names import Namespace
from rewriter.notebook.reach import Globals
from rewriter.notebook.scripts import ScriptRun
from rewriter.notebook.training import Stopped, Training
from rewriter.outputs import objects
from rewriter.patching.patcher import Patcher
from rewriter.process import Current, Process
from rewriter.process.scanning import scan_cell
from rewriter.state.builtin.code import ProjectModule
from rewriter.store import Run, location
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import Settings, load_settings

Runner = Callable[[list[ast.stmt], bool], Awaitable[bool]]
"""Runs some of a cell's statements, given whether they are its last, and returns whether one raised."""


class Kernel:
    """What `%load_ext rewriter` installs."""

    loaded: ClassVar[Kernel | None] = None

    def __init__(self, shell: Any, notebook: Notebook, settings: Settings) -> None:
        self._shell, self._notebook, self._patcher, self._files = shell, notebook, Patcher(), finding.Files()
        self._finished: dict[str, Run] = {}
        self._after: list[str] = []
        """The names of those that have finished since the kernel was last seeded."""
        self._stopped: Stopped | None = None
        self._is_training, self._has_failed = False, False
        self._recall_cells()
        self._make_process(settings, None)
        self._patcher.wrap(shell, "run_ast_nodes", self._run_cell)
        self._patcher.wrap(shell, "safe_execfile", self._run_file)
        self._patcher.wrap(shell, "showtraceback", scripts.show_traceback)
        self._patcher.at_exit(self.close)

    def _recall_cells(self) -> None:
        """Cells that ran before us may have defined functions. Only IPython's compiler knows their file names."""
        for filename in list(getattr(self._shell.compile, "_filename_map", ())):
            with debug.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                source = "".join(linecache.getlines(filename))
                self._notebook.add(cell := Cell(filename, source, ast.parse(source)))
                cell.succeeded = True

    # The seeded process

    def _make_process(self, settings: Settings, seed: int | None) -> None:
        notebook = self._notebook
        process = self.process = Current.process = Process(settings, notebook.root, notebook)
        process.cells += (each.source.encode(errors="replace") for cell in notebook.cells for each in cell.family())
        self._namespace = Namespace(process.handlers.excluded_names, self._shell.user_ns_hidden)
        ordinary: Any = process.handlers._registered[ModuleType]
        process.handlers.register(
            ModuleType, lambda each: self._namespace if each is notebook.module else ordinary(each)
        )
        process.handlers.register(Globals, ProjectModule(process.handlers.excluded_names))
        objects.register(process, None)
        process.library_loops.is_routing = True  # Or the first run would patch the trainers, and undo that at its end.
        seeding.install(process, new_seed(process) if seed is None else seed)
        pools.install(process)
        library_loops.install(process)

    def step_aside(self) -> Callable[[], None]:
        """Make room for a script's own process. Return the function that comes back, with the RNGs as they are now."""
        process, self._stopped = self.process, None
        states = process.read_global_state()
        process.close()

        def come_back() -> None:
            self._make_process(process.settings, process.seed)
            self.process.write_global_state(states)

        return come_back

    def _seed_again(self) -> None:
        """The cell with `%load_ext` is run again, as by "Run all", so later cells must draw as they first did."""
        process, self._after = self.process, []
        process.write_global_state({"entropy": ((process.seed,), {}), "pools": (0, [])})
        for each in list(process.global_state.values()):
            if each.reseed:
                each.reseed(process.seed)

    def close(self) -> None:
        """Undo everything. Unless the last cell failed, the cells that have finished will train anew next time."""
        if ScriptRun.current:
            ScriptRun.current.close()
        Kernel.loaded = None
        self._patcher.undo()
        self.process.close()
        for run in () if self._has_failed else self._finished.values():
            with debug.suppress(OSError, DetrainError, RuntimeError):
                location.open_home(self.process.root, self.process.settings)
                if run.folder.is_dir() and run.acquire():
                    run.update(kernel=None)
                run.release()
        location.close_all()

    # Cells

    async def _run_cell(self, original: Any, nodes: list[ast.stmt], filename: str, *args: Any, **options: Any) -> Any:
        """Stands in for IPython's function that runs a cell's statements, and returns whether one raised."""
        __tracebackhide__ = True

        async def run(part: list[ast.stmt], is_last: bool) -> bool:
            shows = is_last or options.get("interactivity") == "all"
            return bool(await original(part, filename, *args, **options | ({} if shows else {"interactivity": "none"})))

        cell = None
        try:
            cell, plan = self._read(nodes, filename)
            has_raised = await (self._train(cell, plan, run, options) if cell and plan else run(nodes, True))
        except (DetrainError, messages.Stop, KeyboardInterrupt) as error:
            if isinstance(error, DetrainError):
                error = messages.stop(error)
            self._shell.showtraceback((type(error), error, None), exception_only=True)
            if result := options.get("result"):
                result.error_in_exec = error
            has_raised = True
        if cell:
            cell.succeeded = not has_raised
        self._has_failed = has_raised
        return has_raised

    def _read(self, nodes: list[ast.stmt], filename: str) -> tuple[Cell | None, finding.Plan | None]:
        """Take note of a cell. Return its plan too, if it is to have a run."""
        notebook, process = self._notebook, self.process
        try:
            cell = Cell(filename, "".join(linecache.getlines(filename)), ast.Module(nodes, []))
            magics.expand(cell, self._shell)
            if self._is_training or ScriptRun.current or not nodes:  # Some code has called `run_cell`.
                return cell, None
            notebook.add(cell)
            for each in cell.family():
                scan_cell(process, each.source.encode(errors="replace"))
            if any(_loads_us(each) for each in nodes):
                self._seed_again()
            plan = finding.plan(notebook, self._files, process.settings.loop)
        except Exception as error:
            process.warn("not-saved", f"this cell is not being saved, since reading it raised {messages.told(error)}")
            return None, None
        if cell.trained and threading.current_thread() is not threading.main_thread():
            plan = finding.Plan(obstacles=["this cell is not being saved: it runs in a thread"])
        process._warned.clear()  # A warning is given once for each cell.
        for obstacle in plan.obstacles:
            process.warn("not-saved", obstacle)
        return cell, plan if plan.cells or plan.modules else None

    async def _train(self, cell: Cell, plan: finding.Plan, run: Runner, options: dict[str, Any]) -> bool:
        """The run spans the cell from its first statement that is no preamble, to the last that trains."""
        body, stop = cell.tree.body, max(cell.trained) + 1
        start = next(index for index in range(stop) if index in cell.trained or not _is_preamble(cell.flat[index]))
        if await run(body[:start], False):
            return True
        if Kernel.loaded is not self:
            return await run(body[start:], True)
        seeds = list(filter(_seeds, cell.statements(0, start)))
        training = Training(self.process, self._notebook, self._namespace, cell.statements(start, stop), seeds)
        id_ = getattr(getattr(options.get("result"), "info", None), "cell_id", None)
        has_raised, self._is_training = True, True
        try:
            try:
                tree = self._open(training, plan, id_) or cell.tree
                has_raised = await run(tree.body[start:stop], stop == len(body))
            finally:
                self._is_training = False
                training.close(not has_raised)
            if training.is_finished and training.run:
                self._finished[name := training.run.folder.name] = training.run
                self._after += [name] * (name not in self._after)
            has_raised = has_raised or await run(body[stop:], True)
        finally:
            if has_raised or not training.is_finished:
                with debug.suppress(Exception):
                    self._stopped = training.stopped() or self._stopped
        return has_raised

    def _open(self, training: Training, plan: finding.Plan, id_: str | None) -> ast.Module | None:
        """A failure of ours must not keep the cell from training."""
        try:
            tree = training.open(plan, self._shell.compile.flags, id_, list(self._after), self._stopped)
        except DetrainError:
            raise
        except Exception as error:
            training.close(succeeded=False)
            self.process.warn("not-saved", f"this cell is not being saved: its start raised {messages.told(error)}")
            tree = None
        self._stopped = None
        return tree

    # Scripts

    def _run_file(self, original: Any, filename: Any, *namespaces: Any, **options: Any) -> Any:
        """Stands in for the function through which `%run` runs a file."""
        if self._is_training or ScriptRun.current or threading.current_thread() is not threading.main_thread():
            return original(filename, *namespaces, **options)
        with Patcher() as patcher:
            with debug.suppress(DetrainError, OSError):  # IPython tells what is wrong with the file.
                scripts.rewrite(self.process, patcher, self._shell, os.fspath(filename))
            try:
                return original(filename, *namespaces, **options)
            finally:
                if run := ScriptRun.current:
                    run.close()


def _loads_us(statement: ast.stmt) -> bool:
    magic = magics.magic_of(statement)
    return magic[:1] == ["load_ext"] and magic[1].split()[:1] == ["rewriter"]


def _seeds(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and "seed" in ast.unparse(call.func).lower()


def _is_preamble(statements: list[ast.stmt]) -> bool:
    """Imports, magics and seeding come before the run, so that it begins alike whatever came before the cell."""
    kinds = ast.Import | ast.ImportFrom
    return all(isinstance(each, kinds) or magics.magic_of(each) or _seeds(each) for each in statements)


def load(shell: Any) -> None:
    from IPython.core.error import UsageError

    module = shell.user_module
    if ScriptRun.current:
        ScriptRun.current.close()
    if Kernel.loaded:
        return
    try:
        if sys.modules.get("__main__") is not module or shell.user_ns is not vars(module):
            raise DetrainError("an embedded shell cannot be followed", "use Jupyter or `ipython`")
        if Current.process:
            raise DetrainError(
                "an imported script has opened a run", "restart the kernel, and load the extension first"
            )
        notebook = Notebook(shell.user_module)
        settings = load_settings(notebook.root)
    except DetrainError as error:
        raise UsageError(f"detrain: {error}") from None
    Current.disabled = settings.disable
    if not settings.disable:
        debug.configure()
        Kernel.loaded = Kernel(shell, notebook, settings)
        messages.say(f"seed {Kernel.loaded.process.seed}; from the next cell on, training is saved")


def unload() -> None:
    if Kernel.loaded:
        Kernel.loaded.close()


def start_script(main: FrameType, *, seed: int | str | None, every: str | None, saves: bool, loop: str | None) -> bool:
    """Do the work of `start` for a script that IPython runs. Return False if it is none, or is to get no run here."""
    shell = getattr(sys.modules["IPython"], "get_ipython", lambda: None)()
    if shell is None or threading.current_thread() is not threading.main_thread():
        return False
    is_whole_session = "__file__" in main.f_globals and len(shell.user_ns.get("In", ())) < 2  # `ipython train.py`
    if main.f_globals is shell.user_ns and not is_whole_session:
        if not (Current.process or Current.disabled):
            shell.extension_manager.load_extension("rewriter")
        if "__file__" in main.f_globals and Kernel.loaded:
            text = "`%run -i` shares the notebook's variables, so the script is not being saved; leave out the -i"
            Kernel.loaded.process.warn("not-saved", text)
        return True
    if ScriptRun.current and not ScriptRun.current.is_running():
        ScriptRun.current.close()
    kernel, script = Kernel.loaded, os.path.abspath(main.f_globals.get("__file__") or main.f_code.co_filename)
    if Current.process is not (kernel and kernel.process):
        return False
    try:
        root = find_root(Path(script))
        settings = load_settings(root, seed=seed, every=every, loop=loop)
        Current.disabled = settings.disable
        if settings.disable or settings.trace:
            return settings.disable
        come_back = kernel.step_aside() if kernel else lambda: None
        ScriptRun(shell, Process(settings, root, script), main, saves, come_back)
    except DetrainError as error:
        raise messages.stop(error) from None
    return True
