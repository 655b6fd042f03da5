"""Where a value goes next in the project's code: to the readers of a variable, into a function, or back out of one."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from rewriter.script.syntax import Function, ProjectSyntax, ancestors, last_name, module_of, parent, place_of, scope_of


def _is_read(node: ast.AST) -> bool:
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        above = parent(node)
        return isinstance(node.ctx, ast.Load) or (isinstance(above, ast.AugAssign) and above.target is node)
    return isinstance(node, ast.Call)


def field_readers(syntax: ProjectSyntax, name: str) -> list[ast.AST]:
    """Return the expressions that read an attribute or a string key of this name, whatever object has it."""
    nodes = (node for node in syntax.named(name) if _is_read(node) and not isinstance(node, ast.Name))
    return [node for node in nodes if getattr(parent(node), "func", None) is not node]


def variable_readers(syntax: ProjectSyntax, name: str, target: ast.AST) -> Iterator[ast.AST]:
    """Yield the expressions that may read what was assigned to the variable or parameter `target`."""
    module = module_of(target)
    home = module.binder(name, scope_of(target))
    for node in module.named[name]:
        is_same = isinstance(node, ast.Name) and _is_read(node) and module.binder(name, scope_of(node)) is home
        if is_same and _may_see(node, target, module.named[name]):
            yield node
    if home is not module.tree:
        return
    for node in syntax.named(name):
        if isinstance(node, ast.Attribute) and _is_read(node) and module_of(node) is not module:
            yield node
        elif isinstance(node, ast.Name) and _is_read(node) and (other := module_of(node)) is not module:
            imports = (each for each in (*other.named[name], *other.named["*"]) if isinstance(each, ast.alias))
            if any(imports) and other.binder(name, scope_of(node)) is other.tree:
                yield node
        elif isinstance(node, ast.alias) and node.asname:
            yield from (each for each in module_of(node).named[node.asname] if _is_read(each))


def _may_see(reader: ast.AST, target: ast.AST, namesakes: list[ast.AST]) -> bool:
    """False where the reader comes first, or another assignment surely comes between the two."""
    if scope_of(reader) is not scope_of(target):
        return True
    around = set(ancestors(reader))
    if place_of(reader) < place_of(target):
        return any(isinstance(each, (ast.For, ast.While)) and each in around for each in ancestors(target))
    for node in namesakes:
        is_between = place_of(target) < place_of(node) < place_of(reader)
        if is_between and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            statement = parent(node)
            if isinstance(statement, ast.For) and not around.isdisjoint(statement.body):
                return False
            if isinstance(statement, ast.Assign) and statement not in around:
                block = getattr(parent(statement), "body", [])
                if statement in block and not around.isdisjoint(block):
                    return False
    return True


def parameters(syntax: ProjectSyntax, call: ast.Call, argument: ast.AST) -> Iterator[ast.AST]:
    """Yield what receives an argument in the project's functions and data classes that bear the called name."""
    names = [last_name(call.func)]
    if names == ["__init__"]:
        names = [last_name(base) for each in ancestors(call) if isinstance(each, ast.ClassDef) for base in each.bases]
    for name in names:  # It grows by the bases of a class that has no `__init__`.
        for definition in syntax.named(name):
            if isinstance(definition, Function):
                yield from _receivers(definition, call, argument)
            elif isinstance(definition, ast.ClassDef):
                methods = (each for each in definition.body if isinstance(each, Function))
                if maker := next((each for each in methods if each.name == "__init__"), None):
                    yield from _receivers(maker, call, argument)
                else:
                    yield from _fields(definition, call, argument)
                    names += [base for base in map(last_name, definition.bases) if base and base not in names]


def _fields(cls: ast.ClassDef, call: ast.Call, argument: ast.AST) -> list[ast.expr]:
    fields: list[ast.expr] = [each.target for each in cls.body if isinstance(each, ast.AnnAssign)]
    if isinstance(argument, ast.keyword):
        return [field for field in fields if last_name(field) == argument.arg]
    return [field for field, given in zip(fields, call.args, strict=False) if given is argument]


def _receivers(function: Function, call: ast.Call, argument: ast.AST) -> list[ast.arg]:
    signature = function.args
    ordered = [*signature.posonlyargs, *signature.args]
    if isinstance(argument, ast.keyword):
        return [each for each in (*ordered, *signature.kwonlyargs) if each.arg == argument.arg]
    if isinstance(parent(function), ast.ClassDef) and "staticmethod" not in map(last_name, function.decorator_list):
        ordered = ordered[1:]
    found = [each for each, given in zip(ordered, call.args, strict=False) if given is argument]
    return found or ([signature.vararg] if signature.vararg else [])


def default_of(signature: ast.arguments, value: ast.AST) -> list[ast.arg]:
    ordered = [*signature.posonlyargs, *signature.args]
    pairs = [*zip(ordered[::-1], signature.defaults[::-1], strict=False)]
    pairs += zip(signature.kwonlyargs, signature.kw_defaults, strict=True)  # type: ignore[arg-type]
    return [parameter for parameter, default in pairs if default is value]


def results(syntax: ProjectSyntax, function: Function) -> Iterator[ast.AST]:
    """Yield the calls of a function, or the readers of a property."""
    for node in syntax.named(function.name):
        if isinstance(node, (ast.Name, ast.Attribute)) and _is_read(node):
            yield parent(node) if getattr(parent(node), "func", None) is node else node
