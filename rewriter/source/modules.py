"""Finding and reading the project's own modules, without importing any."""

import ast
import functools
import os
import sys
from pathlib import Path

from rewriter.errors import DetrainError
from rewriter.script import calls
from rewriter.script.nodes import walk
from rewriter.script.text import Source, read_bytes
from rewriter.source.scopes import Imported, Scope, index_module
from rewriter.source.sites import Site, wrapped_sites
from rewriter.source.words import chain, last_name, vocabulary
from rewriter.workspace.paths import in_environment, shown
from rewriter.workspace.programs import program_at

# A checkout of one of these is still the library, and not the user's code.
_LIBRARIES = vocabulary(
    "accelerate flax jax keras lightning lightning_fabric numpy optax pytorch_lightning rewriter scipy sklearn "
    "tensorflow torch transformers"
)
_DYNAMIC_IMPORTS = ("import_module", "__import__")


class Library:
    """The files read so far. Scripts of one project share it, so that each file is parsed once."""

    def __init__(self) -> None:
        self._read: dict[Path, Scope | DetrainError] = {}
        self.wrapped: dict[Path, list[Site]] = {}
        self.added_lines: dict[Path, list[int]] = {}  # those that instrumenting put in, in order

    def read(self, path: Path) -> Scope:
        """Index a file as if our calls were not in it, with the line numbers that it has now."""
        if path not in self._read:
            try:
                self._read[path] = self._index(path)
            except DetrainError as error:
                self._read[path] = error
        found = self._read[path]
        if isinstance(found, DetrainError):
            raise found
        return found

    def _index(self, path: Path) -> Scope:
        source = Source(read_bytes(path, shown(path)), shown(path))
        source.check_depth()
        if calls.ALIAS in source.text and calls.has_calls(source.tree):
            self.wrapped[path] = wrapped_sites(source.tree)
            self.added_lines[path] = _added_lines(source.tree)
            calls.unwrap_tree(source.tree)
        return index_module(source.tree, path)


def _added_lines(tree: ast.Module) -> list[int]:
    header = [node.lineno for node in tree.body if calls.is_inserted(node)]
    statements = [node for node in walk(tree) if isinstance(node, ast.stmt)]
    ours = {node.lineno for node in statements if calls.is_inserted(node)}
    ours -= {node.lineno for node in statements if not calls.is_inserted(node)}
    return sorted(ours.union(range(header[0], header[-1] + 1) if header else ()))


class Modules:
    """What one script can import from inside `boundary`."""

    def __init__(self, entry: Path, boundary: Path, library: Library) -> None:
        self.library, self._boundary = library, boundary
        self.entry = library.read(entry)
        self.unread: dict[Path, str] = {}
        self._located: dict[tuple[Path, str, int], Path | None] = {}
        listed = [Path(os.path.realpath(part)) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
        # The folders above stand in for `python -m`, `pip install -e .` and most edits of sys.path.
        above = [folder for folder in entry.parents if folder.is_relative_to(boundary)]
        folders = [entry.parent, *listed, *self._added_folders(above), *above, *(folder / "src" for folder in above)]
        if (program := program_at(entry)) and program.home:
            folders = [program.home, *listed, boundary]
        self._search = [folder for folder in dict.fromkeys(folders) if folder.is_dir()]

    def locate(self, module: str, level: int, importer: Path) -> Path | None:
        """Return the file of a module, or the folder of a package."""
        key = (importer.parent, module, level)
        if key not in self._located:
            top = module.partition(".")[0]
            if level:
                folders = list(importer.parents[level - 1 : level])
            elif top in _LIBRARIES:
                folders = []
            elif top in sys.stdlib_module_names:
                folders = self._search[:1]
            else:
                folders = [*self._search, importer.parent]
            found = [path for folder in folders if (path := self.inside(folder, module))]
            # As in Python, a plain folder (of data, often) counts only if there is no real module of the name.
            real = [path for path in found if path.is_file() or (path / "__init__.py").is_file()]
            self._located[key] = next(
                iter(real or [path for path in found if any(path.glob("*.py")) or any(path.glob("*/*.py"))]), None
            )
        return self._located[key]

    def inside(self, folder: Path, module: str) -> Path | None:
        stem = folder.joinpath(*module.split("."))
        file = Path(f"{stem}.py")
        is_package = os.path.isfile(stem / "__init__.py")
        path = file if module and not is_package and os.path.isfile(file) else stem
        if path is stem and not os.path.isdir(stem):
            return None
        path = Path(os.path.realpath(path))
        ours = path.is_relative_to(self._boundary) or path.is_relative_to(self.entry.path.parent)
        return path if ours and not in_environment(path, self._boundary) else None

    def load(self, path: Path) -> Scope | None:
        """Return a module's scope. One that cannot be read may never be imported, so it is noted and not fatal."""
        if path.suffix != ".py":
            path = Path(os.path.realpath(path / "__init__.py"))
            if not path.is_file():
                return None
        try:
            return self.library.read(path)
        except DetrainError as error:
            self.unread[path] = str(error)
            return None

    def run_by(self, imported: Imported, importer: Path) -> list[Scope]:
        """Return the modules whose top level an import runs."""
        parts = [*filter(None, imported.module.split(".")), *([imported.name] if imported.name else [])]
        names = [".".join(parts[:end]) for end in range(0 if imported.level else 1, len(parts) + 1)]
        paths = [self.locate(name, imported.level, importer) for name in names]
        return [scope for path in paths if path and (scope := self.load(path))]

    @functools.cached_property
    def imported(self) -> list[Scope]:
        """Every module that the script may come to import."""
        found, seen = [self.entry], {self.entry}
        for module in found:
            scopes = module.descendants()
            more = [other for scope in scopes for one in scope.imports for other in self.run_by(one, module.path)]
            for scope in scopes:
                for event in scope.events:
                    if isinstance(event.node, ast.Call) and last_name(event.node.func) in _DYNAMIC_IMPORTS:
                        more += self._loaded_by_name(event.node, module.path)
            for other in more:
                if other not in seen:
                    seen.add(other)
                    found.append(other)
        return found

    @functools.cached_property
    def libraries(self) -> frozenset[str]:
        """The top-level names of all that is imported."""
        scopes = [scope for module in self.imported for scope in module.descendants()]
        return frozenset(one.module.partition(".")[0] for scope in scopes for one in scope.imports if not one.level)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The names and attributes that these modules use or import."""
        nodes = (node for module in self.imported for node in walk(module.node))
        return frozenset(getattr(node, field, None) or "" for node in nodes for field in ("id", "attr", "name"))

    def _loaded_by_name(self, call: ast.Call, importer: Path) -> list[Scope]:
        """A registry that imports by name may load any module of the package that it names, or of its own."""
        prefixes = [part.strip(".") for part in _strings(call) if part.strip(".").replace(".", "_").isidentifier()]
        places = [path for prefix in prefixes if (path := self.locate(prefix, 0, importer))]
        if not places and importer.name == "__init__.py":
            places = [importer.parent]
        files = [file for place in places for file in (sorted(place.glob("*.py")) if place.is_dir() else [place])]
        paths = [self.inside(file.parent, file.stem) for file in files]
        return [scope for path in paths if path and (scope := self.load(path))]

    def _added_folders(self, above: list[Path]) -> list[Path]:
        """Guess at `sys.path.append(...)` from the strings in it."""
        edits = [
            event.node
            for event in self.entry.events
            if isinstance(event.node, ast.Call) and chain(event.node.func)[:2] == ["sys", "path"]
        ]
        tails = [os.path.join("", *(part.lstrip("/") for part in _strings(edit))) for edit in edits]
        return [Path(os.path.realpath(base / tail)) for tail in tails if "\0" not in tail for base in above]


def _strings(node: ast.AST) -> list[str]:
    found = [part for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return [str(part.value) for part in sorted(found, key=lambda part: (part.lineno, part.col_offset))]
