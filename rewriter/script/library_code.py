"""A function of an installed library that holds a training loop: finding it by name, and wrapping that loop.

Only `ast` is needed, and no file is changed. The new code has the library's file name and line numbers. It reaches
us through an expression, since a global variable of ours would show in the library's module.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import xxhash

from rewriter.errors import DetrainError
from rewriter.script.calls import ALIAS, runtime_function
from rewriter.script.nodes import children, walk
from rewriter.script.wrapping import subject_of, wrap_node

_ENGINE = "__import__('rewriter.engine.library_loops', None, None, ['calls'])"
_ROUNDS = re.compile(r"epoch|episode|generation|iteration|_iter|round|trial", re.IGNORECASE)
_BATCHES = re.compile(r"batch|loader|data|step|get_iterator", re.IGNORECASE)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

LoopNode = ast.For | ast.While


class NoLoop(DetrainError):
    """The function is not there, or has no loop that can be wrapped. The text completes a sentence about it."""


class Rewritten(NamedTuple):
    original: CodeType
    """What the source compiles to as it is. If the function runs anything else, the source is not the function's."""
    code: CodeType
    digest: str
    """Of the function's statements, whatever their layout and their place in the file."""


@dataclass
class LibraryFunction:
    """A function whose loop is wrapped in this process."""

    name: str
    file: str
    """Such as `package/module.py`, which is the same on every machine."""
    source: bytes
    code: CodeType
    digest: str
    is_users_choice: bool
    """It was named with `--loop`, so every call of it is training."""
    empty_pauses: int = 0
    """How often it has yielded before one iteration of its loop was done."""
    unsaved_since: dict[int, float] = field(default_factory=dict)
    """When each of its `while` loops that is running unsaved began, by line."""


def module_exists(name: str) -> bool:
    """Look for a module of a package that has been imported, and import nothing."""
    found, *rest = name.split(".")
    folders = getattr(sys.modules.get(found), "__path__", None)
    for part in rest:
        found += f".{part}"
        if found in sys.modules:
            folders = vars(sys.modules[found]).get("__path__")
        elif folders and (spec := PathFinder.find_spec(part, list(folders))):
            folders = vars(spec.submodule_search_locations).get("_path") if spec.origin is None else None
            folders = folders or spec.submodule_search_locations
        else:
            return False
    return True


def definitions(module: ModuleType, qualified_name: str) -> list[FunctionType]:
    """Return the function without its decorators. For a method, those that it overrides follow."""
    *path, last = qualified_name.split(".")
    owner: object = module
    for name in path:
        owner = getattr(owner, name, None)
    found = [vars(cls).get(last) for cls in owner.__mro__] if isinstance(owner, type) else [getattr(owner, last, None)]
    if not (found := [each for each in found if each is not None]):
        raise NoLoop("this release has no such function")
    bare = (inspect.unwrap(getattr(each, "__func__", each)) for each in found)
    if not (functions := [each for each in bare if type(each) is FunctionType]):
        raise NoLoop("it is not a function written in Python")
    return functions


def rewrite(source: bytes, code: CodeType, over: Collection[str] = ()) -> Rewritten:
    """Wrap the training loops of the function that `code` belongs to, given the text of its module."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has told of an odd escape already.
        tree = ast.parse(source, code.co_filename)
        node = next((each for each in walk(tree) if _defines(each, code)), None)
        if node is None:
            raise NoLoop("its source does not define it with a plain `def`")
        assert isinstance(node, ast.FunctionDef)
        if not (loops := training_loops(node, over)):
            raise NoLoop(f"it has no loop over {' or '.join(over)}" if over else "it has no loop")
        for loop in loops:  # A `while` loop can be closed at a `yield`, and entered anew at its next test.
            if isinstance(loop, ast.For) and any(isinstance(n, ast.Yield | ast.YieldFrom) for n in _own_nodes(loop)):
                raise NoLoop("it yields, so the loop to name is the one that takes its items")
        original, digest = _compiled(tree, code), _digest(node)
        for loop in loops:
            wrap_node(loop)
        _redirect(node)
        return Rewritten(original, _compiled(tree, code), digest)


def training_loops(function: ast.FunctionDef, over: Collection[str] = ()) -> list[LoopNode]:
    """Choose the loops whose header has one of the names in `over`.

    With none given, choose the largest loop that counts epochs or steps or runs over batches, and in it the largest
    over batches. If none looks so, choose the largest of all.
    """
    loops = [node for node in _own_nodes(function) if isinstance(node, LoopNode)]
    if over:
        return [loop for loop in loops if not _names(subject_of(loop)).isdisjoint(over)]
    if not loops:
        return []
    outer = max(loops, key=lambda loop: (_is_over(_ROUNDS, loop) or _is_over(_BATCHES, loop), _size(loop)))
    inner = [node for node in _own_nodes(outer) if isinstance(node, LoopNode) and _is_over(_BATCHES, node)]
    return [outer, *sorted(inner, key=_size)[-1:]]


def _is_over(words: re.Pattern[str], loop: LoopNode) -> bool:
    header = [subject_of(loop), *([loop.target] if isinstance(loop, ast.For) else [])]
    return any(words.search(name) for part in header for name in _names(part))


def _size(node: ast.AST) -> int:
    return len(walk(node))


def _names(node: ast.AST) -> set[str]:
    return {name for part in walk(node) if (name := getattr(part, "id", None) or getattr(part, "attr", None))}


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield what lies inside a node, but for the functions and classes that it defines."""
    for child in children(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from _own_nodes(child)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not (isinstance(node, ast.FunctionDef) and node.name == code.co_name):
        return False
    return min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno


def _digest(function: ast.FunctionDef) -> str:
    body = function.body[ast.get_docstring(function) is not None :]
    return xxhash.xxh3_64_hexdigest("\n".join(map(ast.unparse, body)).encode(errors="backslashreplace"))


def _redirect(function: ast.FunctionDef) -> None:
    """Send our calls to `engine/library_loops.py`, and have a generator tell it whenever it is about to pause."""
    for node in list(_own_nodes(function)):
        if isinstance(node, ast.Call) and runtime_function(node):
            assert isinstance(node.func, ast.Attribute) and getattr(node.func.value, "id", "") == ALIAS
            node.func.value = _call("calls", [], node)
        elif isinstance(node, ast.Yield):
            node.value = _call("pausing", [node.value or ast.copy_location(ast.Constant(None), node)], node)
        elif isinstance(node, ast.YieldFrom):
            node.value = _call("Delegation", [node.value], node)


def _call(name: str, arguments: list[ast.expr], place: ast.expr) -> ast.Call:
    call = ast.parse(f"{_ENGINE}.{name}()", mode="eval").body
    assert isinstance(call, ast.Call)
    for part in walk(call):
        ast.copy_location(part, place).end_lineno = place.lineno  # type: ignore[attr-defined]
        part.end_col_offset = place.col_offset  # type: ignore[attr-defined]
    call.args = arguments
    return call


def _compiled(tree: ast.Module, like: CodeType) -> CodeType:
    """The whole module is compiled, since its imports and classes have a bearing on the function's code."""
    codes = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    return next(code for code in codes if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno))
