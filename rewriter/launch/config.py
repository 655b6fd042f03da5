"""What `run`, `verify` and `trace` tell the processes that they start. It travels as JSON in one variable."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import xxhash

if TYPE_CHECKING:
    from rewriter.source.modules import Library
    from rewriter.source.plan import Survey

VARIABLE = "DETRAIN_LAUNCH"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass
class LaunchConfig:
    only: str | None = None
    """The one script to rewrite. With None, it is any of the user's in which a training loop is found."""
    loops: list[str] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    """The loops that are named as `package.module:Class.method`."""
    seed: int | str | None = None
    every: str | None = None
    seed_only: bool = False
    scratch: str | None = None
    """Where every process notes the files that it changes, so that they can be put back."""
    observer: tuple[str, dict[str, Any]] | None = None
    """A module and its options. Right after `start`, the script calls that module's `attach(process, options)`."""
    entry: str | None = None
    files: dict[str, tuple[str, list[tuple[Any, ...]]]] = field(default_factory=dict)
    """For `entry`, each file's digest and sites, so that workers and a restart need not look for the loops again."""

    @classmethod
    def received(cls) -> LaunchConfig | None:
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """Return the environment in which Python processes are launched with these settings."""
        path = [_BOOT, *([base["PYTHONPATH"]] if base.get("PYTHONPATH") else [])]
        return {**base, VARIABLE: self.encoded(), "PYTHONPATH": os.pathsep.join(path)}

    def adopt(self, survey: Survey, library: Library) -> bool:
        """Take the sites from a survey. Return whether the script is to be rewritten."""
        sites = {survey.entry: []} if self.seed_only else survey.sites()
        self.entry = str(survey.entry)
        self.files = {
            str(path): (digest(path.read_bytes()), [(site.kind, site.line, site.index) for site in found])
            for path, found in sites.items()
        }
        is_instrumented = survey.entry in library.wrapped
        return survey.has_training or is_instrumented or (self.seed_only and self.only is not None)


def digest(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)
