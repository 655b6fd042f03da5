"""Console programs: what pip writes into `bin/` for an entry point such as `train = "project.cli:main"`."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from rewriter import debug
from rewriter.workspace.paths import in_environment, real

_STUB = re.compile(rb"#!.*?^from ([\w.]+) import (\w+)\r?$.*^ *sys\.exit\(\2[\w.]*\(\)\)\s*", re.DOTALL | re.MULTILINE)
_LONGEST = 2000


class Program(NamedTuple):
    package: str
    """The top-level package or module whose function it calls."""
    home: Path | None
    """The folder that holds that package, if it is the user's own, as after `pip install -e .`."""


def program_at(path: Path) -> Program | None:
    """Return what a console program runs, or None for any other file. Nothing is imported."""
    if path.suffix == ".py" or path.parent.name not in ("bin", "Scripts") or not os.path.isfile(path):
        return None
    match = None
    with debug.suppress(OSError):
        match = os.path.getsize(path) < _LONGEST and _STUB.fullmatch(path.read_bytes())
    if not match:
        return None
    package = match[1].decode().partition(".")[0]
    spec = None if package in sys.stdlib_module_names else find_spec(package)
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    place = next((real(Path(each)) for each in places if each and os.path.exists(each)), None)
    return Program(package, place.parent if place and not in_environment(place) else None)
