"""Which run is this? What the script was given and what it read, and the first thing in which two runs differ."""

from __future__ import annotations

import ast
import builtins
import contextlib
import io
import os
import re
import shlex
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import FrameType
from typing import TYPE_CHECKING, Any

import xxhash

from rewriter.runtime.outputs.calls import StandIn
from rewriter.runtime.patcher import Patcher
from rewriter.runtime.project import read_bytes

if TYPE_CHECKING:
    from rewriter.runtime.process import Process
    from rewriter.runtime.relaunch import Launch

_ARRAY_INDEX = ("SLURM_ARRAY_TASK_ID", "JOB_COMPLETION_INDEX", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX",
                "SGE_TASK_ID", "AWS_BATCH_JOB_ARRAY_INDEX")  # fmt: skip
# What differs between two starts of one job, and credentials, which are rotated.
_VOLATILE = re.compile(
    r"(SLURM|PBS|LSB|SGE|TORCHELASTIC|OMPI|PMIX?|KUBERNETES|SSH|NCCL|GLOO|SUBMITIT|_?DETRAIN|MASTER|POD|XDG)_.*"
    r"|(.*_)?(RANK|HOST|HOSTNAME|PORT|ADDR|JOB_?ID|NODE_?NAME|VISIBLE_DEVICES|API_KEY|ACCESS_KEY|TOKEN|SECRET|PASSWORD)"
    r"|CKPT_DIR|ENABLE_TRACE|TMPDIR|TE?MP|(OLD)?PWD|TERM|DISPLAY|COLUMNS|LINES|SHLVL|_|(OMP|MKL|OPENBLAS)_NUM_THREADS"
)
_NOT_VOLATILE = re.compile(
    r"(?!LOCAL_|GROUP_|NODE_|ROLE_|GLOBAL_|WORLD_|MPI_|PMIX?_|OMPI_|HOROVOD_).+_RANK"
)  # LORA_RANK
_SMALL_FILE = 1 << 20
_MOST_FILES = 100
_SETTINGS_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".txt", ".csv", ".py")


def is_volatile(variable: str) -> bool:
    return bool(_VOLATILE.fullmatch(variable)) and not _NOT_VOLATILE.fullmatch(variable)


def digest(data: bytes | str | None) -> str | None:
    if data is None:
        return None
    return xxhash.xxh3_64_hexdigest(data if isinstance(data, bytes) else data.encode(errors="surrogateescape"))


class Identity:
    def __init__(self, process: Process, launch: Launch) -> None:
        self._process, self._project, self._launch = process, process.project, launch
        settings = process.settings
        self.given = {
            "script": self._project.relative(self._project.script),
            "args": launch.arguments,
            "name": settings.run,
            "ranks": process.ranks,
            "asked_seed": settings.seed,
            "array_index": next(filter(None, map(launch.environment.get, _ARRAY_INDEX)), None),
        }
        self._variables = {"PYTHONHASHSEED"}
        self._files: dict[str, str | None] = {}
        self._written: set[str] = set()
        self._code: dict[str, list[str | None]] = {}
        self._patcher = Patcher()
        self._in_set_up = True

    def watch(self) -> None:
        """Note what the project's code reads until the first loop, and its modules for as long as it runs."""
        self._project.note_source(self._project.script)
        self._process.patcher.wrap(SourceFileLoader, "get_code", self._get_code)
        self._patcher.wrap(type(os.environ), "__getitem__", self._getitem)
        # Libraries keep references to `open`, and others patch it after us, so these stay and only fall silent.
        watched = StandIn("io", "open", io.open, self._open)
        if builtins.open is io.open:
            self._process.patcher.set(builtins, "open", watched)
        self._process.patcher.set(io, "open", watched)

    def read_so_far(self) -> dict[str, Any]:
        return {"variables": sorted(self._variables), "files": dict(self._files)}

    def adopt(self, read: dict[str, Any]) -> None:
        """Count what the parent process read before it started this rank."""
        self._variables.update(read["variables"])
        self._files.update(read["files"])

    def end_set_up(self) -> None:
        self._in_set_up = False
        self._patcher.undo()
        present = self._launch.environment.keys()
        if len(present & self._variables) > max(10, 0.9 * len(present)):  # It was copied whole, not consulted.
            self._variables = {"PYTHONHASHSEED"}

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        if self._project.owns(loader.path):
            self._project.note_source(loader.path)
        return original(loader, name)

    def _getitem(self, original: Callable[..., Any], environment: Any, name: Any) -> Any:
        frame: FrameType | None = sys._getframe(2)
        while (
            frame and frame.f_code.co_name in ("get", "getenv", "__contains__") and not self._project.owns_frame(frame)
        ):
            frame = frame.f_back
        if frame and isinstance(name, str) and self._project.owns_frame(frame):
            self._variables.add(name)
        return original(environment, name)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if self._in_set_up and isinstance(file, (str, os.PathLike)) and len(self._files) < _MOST_FILES:
            with contextlib.suppress(OSError, TypeError, ValueError):
                self._note_file(os.path.abspath(file), mode, sys._getframe(2))
        return original(file, mode, *args, **kwargs)

    def _note_file(self, path: str, mode: str, caller: FrameType) -> None:
        name = self._project.relative(path)
        if not set(mode).isdisjoint("wax+"):
            self._written.add(name)
            return
        if name in self._written or name in self._files or path.startswith(("/proc/", "/sys/", "/dev/")):
            return
        direct = self._project.owns_frame(caller)
        if not direct and not self._project.owns(path) and not any(os.path.basename(path) in a for a in sys.argv[1:]):
            return
        is_settings = path.endswith(_SETTINGS_SUFFIXES[: None if direct else -1]) or (direct and "b" not in mode)
        is_source = path == self._project.script or path in self._project.sources
        hidden = any(part.startswith(".") for part in name.split("/")[:-1])
        if (
            is_settings
            and not is_source
            and not hidden
            and os.path.isfile(path)
            and os.path.getsize(path) <= _SMALL_FILE
        ):
            self._files[name] = digest(read_bytes(path))

    def details(self) -> dict[str, Any]:
        """Return what was read so far, for the run's record. Values from the environment are only hashed."""
        for module in self._project.modules().values():
            self._project.note_source(vars(module).get("__file__") or "")
        for filename, source in list(self._project.sources.items()):
            name = self._project.relative(filename)
            if name not in self._code:
                self._code[name] = [digest(source), syntax_digest(source)]
        counted = (name for name in sorted(self._variables) if not is_volatile(name))
        variables = {name: digest(self._launch.environment.get(name)) for name in counted}
        return {"code": dict(self._code), "environment": variables, "files": self._files}

    def other_command(self, record: dict[str, Any]) -> str | None:
        """Say how a run of the same script was started otherwise."""
        if record.get("name") != self.given["name"]:
            return "DETRAIN_RUN changed"
        if record.get("array_index") != self.given["array_index"]:
            return "the job array's index changed"
        if not self.given["name"] and record.get("args") != self.given["args"]:
            return f"the arguments changed (they were: {shlex.join(record.get('args', [])) or 'none'})"
        return None

    def change(self, record: dict[str, Any]) -> str | None:
        """Say how a run of the same command differs, as far as can be told before set-up."""
        if not self.has_same_ranks(record):
            return f"the number of ranks changed from {record.get('ranks')} to {self.given['ranks']}"
        if record.get("asked_seed") != self.given["asked_seed"] and record.get("seed") != self.given["asked_seed"]:
            return f"the seed changed from {record.get('seed')} to {self.given['asked_seed']}"
        details = record.get("identity", {})
        for name, value in {} if self.given["name"] else details.get("environment", {}).items():
            if digest(self._launch.environment.get(name)) != value:
                return f"the variable {name} changed"
        for name, (whole, syntax) in details.get("code", {}).items():
            source = self._read(name)
            if source is None or (digest(source) != whole and syntax_digest(source) != syntax):
                return f"the code of {name} changed"
        return None

    def has_same_ranks(self, record: dict[str, Any]) -> bool:
        """A script that starts its other ranks itself is alone at first. Their number is checked when it does."""
        return self.given["ranks"] in (record.get("ranks"), record.get("ranks_at_start"))

    def has_same_files(self, record: dict[str, Any]) -> bool:
        """This is only a hint, since the script may itself have written to a file after reading it."""
        return all(
            digest(self._read(name)) == value for name, value in record.get("identity", {}).get("files", {}).items()
        )

    def changed_file(self, record: dict[str, Any]) -> str | None:
        """After set-up, say which file it found otherwise than it first did."""
        before = record.get("identity", {}).get("files", {})
        return next(
            (f"{name} changed" for name, value in self._files.items() if before.get(name, value) != value), None
        )

    def _read(self, name: str) -> bytes | None:
        try:
            return read_bytes(os.path.join(self._process.root, name))
        except OSError:
            return None


def syntax_digest(source: bytes) -> str | None:
    """Hash what a module says, apart from comments, layout, docstrings and our own calls."""
    try:
        waiting: list[Any] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError):
        return digest(source)
    words = []
    while waiting:
        node = waiting.pop()
        while isinstance(node, ast.Call) and _is_ours(node.func) and node.args:
            node = node.args[0]
        if isinstance(node, ast.AST):
            words.append(type(node).__name__)
            # Empty fields are left out because releases of Python add new ones.
            fields = [
                (name, value) for name, value in ast.iter_fields(node) if value not in (None, []) and name != "kind"
            ]
            words += (name for name, _ in fields)
            waiting += (value for _, value in fields)
        elif isinstance(node, list):
            kept = [item for item in node if not _says_nothing(item)]
            words.append(str(len(kept)))
            waiting += kept
        else:
            words.append(ascii(node))
    return digest(" ".join(words))


def _is_ours(function: ast.expr) -> bool:
    return (
        isinstance(function, ast.Attribute) and isinstance(function.value, ast.Name) and function.value.id == "_detrain"
    )


def _says_nothing(statement: object) -> bool:
    if isinstance(statement, ast.Import):
        return [alias.asname for alias in statement.names] == ["_detrain"]
    value = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(value, ast.Constant) or (
        isinstance(value, ast.Call) and ast.unparse(value.func) == "_detrain.start"
    )
