"""Giving Python the rewritten code for a script and its modules, under their own file names and line numbers."""

import ast
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from rewriter import debug
from rewriter.launch import tracebacks
from rewriter.launch.config import LaunchConfig, digest
from rewriter.patching.patcher import Patcher
from rewriter.script import calls
from rewriter.source.header import prelude_length, start_call
from rewriter.source.modules import Library
from rewriter.source.plan import parse_place, survey
from rewriter.source.sites import Site, rewrite_tree, wrapped_sites
from rewriter.workspace.project import find_root
from rewriter.workspace.settings import load_settings

_INSTALLED = f"__import__('sys').modules[{__name__!r}].Loader.installed"


def plan(config: LaunchConfig, entry: Path) -> bool:
    """Look for the script's loops, and note them in `config`. Return whether it is to be rewritten."""
    library, root = Library(), find_root(entry)
    functions = [*config.functions, *load_settings(root).loop]
    found = survey(entry, root=root, library=library, functions=functions)
    places = [parse_place(text) for text in config.loops]
    # Under a launcher, a loop that the user named belongs to whichever script holds it or has modules beside it.
    if places := [place for place in places if config.only or _may_reach(entry, place[0], library)]:
        found = survey(entry, root=root, loops=places, library=library, functions=functions)
    return config.adopt(found, library)


def _may_reach(entry: Path, path: Path, library: Library) -> bool:
    return path == entry or not any(_is_main_guard(node) for node in ast.walk(library.read(path).node))


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value == "__main__"


class Loader:
    """Python reads a script by itself, past every import hook, unless a path hook claims it as it would a zip file.

    So we claim it. `runpy` then asks a source loader for the code, as it does for `-m` and for the second import of
    the script in a spawned worker, and one patch of that loader serves them all.
    """

    installed: "Loader"

    def __init__(self, config: LaunchConfig) -> None:
        self._config = config
        self._names = {os.path.basename(path) for path in config.files}
        self._code: CodeType | None = None
        self._patcher, self._is_observed = Patcher(), False

    def install(self) -> None:
        Loader.installed = self
        self._patcher.wrap(SourceFileLoader, "get_code", self._get_code)
        self._patcher.insert(sys.path_hooks, self._claim)

    def attach_observer(self) -> None:
        from rewriter.process import current

        # A script that imports itself by name runs its header twice.
        if (process := current()) and self._config.observer and not self._is_observed:
            self._is_observed, (module, options) = True, self._config.observer
            importlib.import_module(module).attach(process, options)

    def _claim(self, path: str) -> "_ScriptFinder":
        if os.path.realpath(path) != self._config.entry:
            raise ImportError("not the script", path=path)
        return _ScriptFinder(path)

    def _get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str | None) -> Any:
        path = os.fspath(loader.path)
        is_candidate = os.path.basename(path) in self._names or os.path.islink(path)
        if not is_candidate or (real := os.path.realpath(path)) not in self._config.files:
            return original(loader, name)
        code = self._compile(path, real)
        if real != self._config.entry:
            return code
        self._code = code
        return compile(f"{_INSTALLED}.enter(globals())", __file__, "exec")

    def _compile(self, path: str, real: str) -> CodeType:
        config, data = self._config, Path(path).read_bytes()
        tree = compile(data, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module) and config.entry
        if digest(data) != config.files[real][0]:
            debug.log(f"{real} was edited since the launch, so its loops are looked for again")
            plan(config, Path(config.entry))
        rewrite_tree(tree, [Site(*site) for site in config.files.get(real, ("", []))[1]])
        place, header = prelude_length(tree), [calls.IMPORT]
        if real == config.entry:
            starts = [node for node in tree.body if calls.is_start(node)]
            given = {word.arg: getattr(word.value, "value", None) for node in starts for word in _keywords(node)}
            seed = given.get("seed") if config.seed is None else config.seed
            saves = bool(wrapped_sites(tree)) or any(sites for _, sites in config.files.values())
            functions = [] if config.seed_only else [*(given.get("loop") or "").split(), *config.functions]
            saves |= not config.seed_only and bool(functions or load_settings(find_root(Path(real))).loop)
            header += [start_call(seed, config.every or given.get("every"), saves, functions)]
            header += [f"{_INSTALLED}.attach_observer()"] if config.observer else []
            if starts:
                place = tree.body.index(starts[0])
                del tree.body[place]
        line = tree.body[min(place, len(tree.body) - 1)].lineno if tree.body else 1
        tree.body[place:place] = ast.increment_lineno(ast.parse("; ".join(header)), line - 1).body
        return compile(tree, path, "exec", dont_inherit=True)

    def enter(self, namespace: dict[str, Any]) -> None:
        """Run the script, once all that `runpy` did differently from `python SCRIPT` has been put right."""
        code, path, is_main = self._code, namespace["__file__"], namespace["__name__"] == "__main__"
        assert code is not None
        was_claimed = isinstance(sys.path_importer_cache.get(path), _ScriptFinder) and path in sys.path
        if was_claimed:
            del sys.path_importer_cache[path]
            sys.path.remove(path)
            namespace.update(__spec__=None, __cached__=None, __package__=None if is_main else "")
            if is_main and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
                sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        try:
            exec(code, namespace)
        except SystemExit:
            raise
        except BaseException:
            if is_main:
                tracebacks.hide_our_frames(with_runpy=was_claimed)
            raise


def _keywords(start: ast.stmt) -> list[ast.keyword]:
    return [node for node in ast.walk(start) if isinstance(node, ast.keyword)]


class _ScriptFinder:
    """Answers `runpy`'s search for `__main__` inside the script, which it takes for an archive."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        return spec_from_file_location(name, self._path, loader=SourceFileLoader(name, self._path))
