"""Environment variables: which of them tell one experiment from another, and which are state."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from rewriter import credentials
from rewriter.outputs import calls
from rewriter.patching.patcher import Patcher
from rewriter.process import Process
from rewriter.script import stack
from rewriter.script.project import Project

_RELAYS = ("os", "collections.abc")
# What launchers, shells and we set anew for each start of a job. A common word is no prefix: `MASTER_SEED` is a user's.
_OF_THE_LAUNCH = re.compile(
    r"SLURM_(JOB_?ID|ARRAY_JOB_ID|PROCID|LOCALID|GTIDS|NPROCS|NNODES|NODEID|NODELIST|RESTART_COUNT|TMPDIR|CLUSTER_NAME"
    r"|(JOB|STEP|NTASKS|TASK|CPUS|GPUS|MEM_PER|SUBMIT|LAUNCH|SRUN|PTY)\w*)|SLURMD_NODENAME"
    r"|PBS_(JOBID|JOBNAME|NODEFILE|NODENUM|O_\w+)|LSB_(JOBID|JOBNAME|HOSTS|MCPU_HOSTS)|SGE_(O_\w+|ROOT)"
    r"|AWS_BATCH_JOB_\w+|SSH_(AUTH_SOCK|CLIENT|CONNECTION|TTY)|POD_(NAME|NAMESPACE|IP|UID)|PMI_(RANK|FD|KVSNAME)"
    r"|(TORCHELASTIC|OMPI|PMIX|KUBERNETES|NCCL|GLOO|SUBMITIT|_?DETRAIN|XDG)_\w+"
    r"|(MPI|HOROVOD|HOROVOD_LOCAL)_RANK|MASTER_(ADDR|PORT)|HOSTNAME|NODE_?NAME"
    r"|(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|(OMP|MKL|OPENBLAS)_NUM_THREADS"
    r"|CKPT_DIR|ENABLE_TRACE|TMPDIR|(OLD)?PWD|SHLVL|_"
)
OF_THE_ACCOUNT = frozenset({"HOME", "USER", "USERNAME", "LOGNAME", "SHELL", "PATH", "VIRTUAL_ENV", "CONDA_PREFIX"})
"""What differs from one machine's login to another's."""
OF_THE_RANKS = re.compile(r"(\w+_)?(WORLD_SIZE|LOCAL_SIZE|RANK)|PMI_SIZE|NNODES|N(UM_)?PROC\w*|(NUM_|N)GPUS?")
"""What is bound to differ when the number of ranks does."""
# These are a launcher's only beside another variable. `RANK` alone may be an adapter's, and `JOB_ID` a sweep's index.
_BESIDE = {"RANK": "WORLD_SIZE", "JOB_ID": "SGE_ROOT"}
_BESIDE |= {f"{scope}_RANK": "WORLD_SIZE" for scope in ("LOCAL", "GROUP", "NODE", "ROLE", "GLOBAL", "WORLD")}
# And these only with a value of the right shape. `TEMP` may be a temperature.
_SHAPED = re.compile(
    r"(\w*_)?PORT=[1-9]\d{3,4}|(\w*_)?(HOST|HOSTNAME|ADDR)=(localhost|(?=.*[A-Za-z])(?=.*[\d.-])[\w.:-]+|\d+(\.\d+){3}(:\d+)?)"
    r"|TE?MP=(/|[A-Z]:\\).*|(LOCAL|GROUP|NODE|ROLE|GLOBAL|WORLD)_RANK=(0|-1)"
    r"|DISPLAY=.*:\d.*|(COLUMNS|LINES)=\d{2,3}|TERM=(xterm|screen|tmux|vt\d|dumb|linux|rxvt|alacritty|foot|unknown).*"
)


def comparable(name: str, environment: Mapping[str, str]) -> str | None:
    """Return the part of a variable's value that may tell experiments apart, or None if it is unset or has none.

    A name that ends in `*` stands for all variables with that prefix.
    """
    if name.endswith("*"):
        found = (
            (each, comparable(each, environment))
            for each in environment
            if each.startswith(name[:-1]) and "*" not in each
        )
        return repr(sorted(pair for pair in found if pair[1] is not None))
    value = environment.get(name)
    if (
        value is None
        or name in OF_THE_ACCOUNT
        or _OF_THE_LAUNCH.fullmatch(name)
        or _BESIDE.get(name, "") in environment
    ):
        return None
    if _SHAPED.fullmatch(f"{name}={value}") or credentials.is_credential(name, value):
        return None
    return credentials.without_keys(value)


class VariablesRead:
    """The variables that the project's own code looks at, between `watch` and `stop`."""

    def __init__(self, project: Project, environment: Mapping[str, str]) -> None:
        self._project, self._present = project, environment.keys()
        self._by_site: dict[object, set[str]] = {None: {"PYTHONHASHSEED"}}
        self._is_copied = False
        self._patcher = Patcher()

    def watch(self) -> None:
        self._patcher.wrap(type(os.environ), "__getitem__", self._getitem)
        self._patcher.wrap(type(os.environ), "__iter__", self._iter)

    def stop(self) -> None:
        self._patcher.undo()
        self._by_site, self._is_copied = {None: self.names()}, False

    def adopt(self, names: Iterable[str]) -> None:
        self._by_site[None].update(names)

    def names(self) -> set[str]:
        """Return their names. A copy of the whole environment reads all, so there only those in the source count."""
        most = max(10, 0.9 * len(self._present))
        single = (names for site, names in self._by_site.items() if site is None or len(names & self._present) <= most)
        trees = filter(None, map(self._project.tree, list(self._project.sources) if self._is_copied else ()))
        return {name for names in (*single, *map(_keys_in, trees)) for name in names}

    def _getitem(self, original: Callable[..., Any], environment: Any, name: Any) -> Any:
        if isinstance(name, str) and (frame := self._caller("get", "getenv", "pop", "expandvars", "__contains__")):
            self._by_site.setdefault((frame.f_code, frame.f_lasti), set()).add(name)
        return original(environment, name)

    def _iter(self, original: Callable[..., Any], environment: Any) -> Any:
        self._is_copied |= self._caller("copy", "__iter__", "__or__", "__ror__") is not None
        return original(environment)

    def _caller(self, *relays: str) -> FrameType | None:
        """Return the project's frame that asks, directly or through the standard library's functions of these names."""
        for frame in stack.frames(stack.above(3)):
            if self._project.owns_frame(frame):
                return frame
            if frame.f_code.co_name not in relays:
                break
        return None


def _keys_in(tree: ast.Module) -> Iterator[str]:
    """Find the texts like `LR` that may be looked up in a copy of the environment, and prefixes like `APP_`.

    What is asked of the environment itself is seen when it happens, and what is stored or set is not looked up.
    """
    apart: set[ast.AST | None] = set()
    for node in ast.walk(tree):  # Parents come first.
        match node:
            case ast.Call(ast.Attribute(_, "startswith"), [ast.Constant(str(key))]) if key.isupper() or key[-1:] == "_":
                yield from [f"{key.upper()}*"] if key.strip("_") else []
            case (
                ast.Subscript(ast.Attribute(_, "environ") | ast.Name("environ"), part)
                | ast.Subscript(_, part, ast.Store())
                | ast.Call(ast.Attribute(ast.Attribute(_, "environ") | ast.Name("environ")), [part, *_])
                | ast.Call(ast.Attribute(_, "getenv") | ast.Name("getenv"), [part, *_])
                | ast.Compare(part, _, [ast.Attribute(_, "environ") | ast.Name("environ")])
            ):
                apart.add(part)
            case ast.Dict(keys) if None in keys:
                apart.update(keys)
            case ast.Constant(str(key)) if key.isupper() and key.isidentifier() and node not in apart:
                yield key


def follow(process: Process) -> None:
    """Save the variables that the project's code sets from now on. Call this at the first loop.

    What set-up has set, it will set again. What libraries set is left out: ports, ranks and the addresses of services,
    which a new process makes anew. So is whatever holds a credential.
    """
    names: set[str] = set()

    def change(original: Callable[..., None], environment: Any, name: Any, *value: Any) -> None:
        original(environment, name, *value)
        frame = calls.caller(past=_RELAYS)
        if frame and isinstance(name, str) and process.project.owns_frame(frame):
            names.add(name)

    def read() -> dict[str, str | None]:
        values = {name: os.environ.get(name) for name in sorted(names)}
        return {name: value for name, value in values.items() if value == comparable(name, os.environ)}

    def write(values: dict[str, str | None]) -> None:
        names.update(values)
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    for method in ("__setitem__", "__delitem__"):
        process.patcher.wrap(type(os.environ), method, change)
    process.add_global_state("environment", read, write)
