"""What the user asked us to run: a script, a module, or a command that starts Python by itself."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rewriter import debug
from rewriter.errors import DetrainError
from rewriter.workspace.paths import real
from rewriter.workspace.programs import program_at


@dataclass(frozen=True)
class Target:
    """The command to run, and what is known of the script behind it."""

    command: list[str]
    entry: Path | None
    """The file that will be `__main__`, unless a launcher decides that."""
    args: list[str]
    module: str | None = None

    @classmethod
    def of_script(cls, script: str, args: Sequence[str]) -> "Target":
        found = None if os.path.isfile(script) and os.sep not in script else shutil.which(script)
        if found and program_at(program := real(Path(found))):
            return cls([found, *args], program, list(args))
        if not os.path.exists(script) and found:
            raise DetrainError(f"{script} is a program and not a Python script; put `--` before it")
        entry = Path(os.path.abspath(script))
        return cls([*_python(), script, *args], entry / "__main__.py" if entry.is_dir() else entry, list(args))

    @classmethod
    def of_module(cls, name: str, args: Sequence[str]) -> "Target":
        entry = locate_module(name)
        if entry is None:
            raise DetrainError(f"there is no module {name} to run; check its name, and the working folder")
        return cls([*_python(), "-m", name, *args], entry, list(args), name)

    @staticmethod
    def is_program(name: str) -> bool:
        return shutil.which(name) is not None


def _python() -> list[str]:
    """Return this interpreter with the options that it was given, but for those that would shut out `sitecustomize`."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # as multiprocessing does
    return [sys.executable, *(flag for flag in flags if flag not in ("-I", "-E", "-S"))]


def locate_module(name: str) -> Path | None:
    """Return the file that `python -m name` runs. Nothing is imported: its packages may hold loops to rewrite."""
    top, *rest = name.split(".")
    if not top:
        return None
    before = sys.path[:]
    sys.path[:0] = [] if getattr(sys.flags, "safe_path", False) else [os.getcwd()]
    try:
        spec = importlib.util.find_spec(top)
        folders = list(spec.submodule_search_locations or ()) if spec else []
    except (ImportError, ValueError):
        debug.swallowed()
        return None
    finally:
        sys.path[:] = before
    if spec and not folders:
        return Path(spec.origin) if not rest and spec.origin and spec.origin.endswith(".py") else None
    for folder in folders:
        for path in (Path(folder, *rest, "__main__.py"), *[Path(f"{Path(folder, *rest)}.py")] * bool(rest)):
            if path.is_file():
                return path
    return None
