"""What earlier starts of the script worked out from its project's source. For 50,000 lines that takes seconds.

An answer is found by the bytes of the sources and by all else that it depends on, never by a name or a time. So it is
the one that this process would have come to. Each script has one file of bounded size, which may be deleted.
"""

from __future__ import annotations

import functools
import itertools
import marshal
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import xxhash

from rewriter import credentials, debug
from rewriter.errors import DetrainError
from rewriter.script.project import Project, read_bytes
from rewriter.store import code_cache
from rewriter.workspace.project import DEFAULT_FOLDER, checkpoint_folder

T = TypeVar("T", list[str], "dict[str, Any] | None")

_FROM_BYTES = 8000
"""Less source than this is analysed about as quickly as a file is written."""
_MOST_FILES = 8192
_MOST_ANSWERS = 32
_ANALYSIS = tuple(f"rewriter.{name}" for name in ("credentials", "identity.edits", "script.calls", "script.nodes"))
"""Our own code that the answers depend on."""


class SourceCache:
    def __init__(self, project: Project, *, trust: bool) -> None:
        self._project, self._trust = project, trust
        self._folder = project.root / DEFAULT_FOLDER / "cache"
        with debug.suppress(DetrainError):  # Whoever opens a run reports a bad `CKPT_DIR`.
            self._folder = checkpoint_folder(project.root) / "cache"
        self._hashes = credentials.SlowHashes()
        self._with_keys: set[bytes] = set()
        self._is_changed = False

    def has_keys(self, source: bytes) -> bool:
        """Tell whether a file seems to hold a secret. A quick hash of such a file would confirm a guess at it."""
        name, files = xxhash.xxh3_128_digest(source), self._kept["files"]
        if name in files:
            files[name] = files.pop(name)
        elif name in self._with_keys or credentials.without_keys_in_source(source) != source:
            self._with_keys.add(name)
            return True
        else:
            files[name], self._is_changed = None, True
        return False

    def digest(self, source: bytes, make: Callable[[bytes], str]) -> str:
        """Return the digest of a file's syntax, which `make` gives."""
        if self.has_keys(source):
            return make(source)
        name, files = xxhash.xxh3_128_digest(source), self._kept["files"]
        if files[name] is None:
            files[name], self._is_changed = make(source), True
        return str(files[name])

    def answer(self, sources: Mapping[str, bytes], question: object, make: Callable[[], T]) -> T:
        """Return what `make` does, which depends only on `sources` and on the plain values in `question`.

        It is stored as it is, so it may hold no quick hash of a file that `has_keys`.
        """
        if not self._is_worth_it(sources):
            return make()
        hashes = [(name, self._hash(source)) for name, source in sources.items()]
        key, answers = xxhash.xxh3_128_digest(ascii((hashes, question)).encode()), self._kept["answers"]
        if key in answers:
            debug.log("the analysis of the project's code is taken from the cache")
            answers[key] = answers.pop(key)
        else:
            answers[key], self._is_changed = marshal.dumps(make()), True
        return marshal.loads(answers[key])  # type: ignore[no-any-return]

    def write(self) -> None:
        """Keep what is new, and what was used last."""
        if self._is_changed and self._is_worth_it(self._project.sources):
            kept, self._is_changed = self._kept, False
            for part, most in (("files", _MOST_FILES), ("answers", _MOST_ANSWERS)):
                kept[part] = dict(itertools.islice(kept[part].items(), max(0, len(kept[part]) - most), None))
            code_cache.store(self._folder, self._key, (kept,))

    def _is_worth_it(self, sources: Mapping[str, bytes]) -> bool:
        return sum(map(len, list(sources.values()))) >= _FROM_BYTES

    def _hash(self, source: bytes) -> str:
        quick = xxhash.xxh3_128_hexdigest(source)
        return self._hashes.salted(self._kept["salt"], quick) if self.has_keys(source) else quick

    @property
    def _key(self) -> tuple[str, str]:
        return "sources", self._project.relative(self._project.script)

    @functools.cached_property
    def _kept(self) -> dict[str, Any]:
        """`files` has the sources with no secret, by hash, each with its digest. The last used come last."""
        analysis = _analysis()
        found = code_cache.load(self._folder, self._key, trust=self._trust)
        kept: dict[str, Any] = found[0] if found else {}
        if kept.get("analysis") != analysis:
            kept = {"analysis": analysis, "salt": os.urandom(12).hex(), "files": {}, "answers": {}}
        return kept


def _analysis() -> bytes:
    """Hash our own code, which may change under one version's name, as in a checkout."""
    digest = xxhash.xxh3_128()
    for name in sorted(name for name in list(sys.modules) if name.startswith(_ANALYSIS)):
        with debug.suppress(OSError):
            digest.update(read_bytes(sys.modules[name].__file__ or ""))
    return digest.digest()
