"""Tell the expressions that only read from those that may change something, from the project's source alone.

Types are unknown here, so a name is judged by all that the project binds to it, in any scope. An operation is a read
only if it is on a short list and the project does not redefine it. Anything else may have an effect.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Mapping

from rewriter.identity.edits.syntax import dotted, last_name

_BUILTINS = {"abs", "bool", "float", "format", "int", "len", "repr", "round", "str", "type"}
_AGGREGATES = {"list", "max", "min", "sorted", "sum"}
"""These use up an iterator."""
_METHODS = {
    *("abs", "all", "any", "argmax", "argmin", "max", "mean", "min", "norm", "round", "std", "sum", "var"),
    *("detach", "dim", "item", "numel", "numpy", "size", "tolist", "get_last_lr"),
    *("center", "ljust", "lower", "rjust", "strip", "upper"),
}
_CONVERSIONS = {"cpu", "double", "float"}
"""These change a module in place. One of the methods above after them shows that it is a tensor."""
_ATTRIBUTES = {"T", "__class__", "__name__", "device", "dtype", "grad", "ndim", "param_groups", "shape", "size"}
_ATTRIBUTES |= {"bias", "weight"}
_MATHS = re.compile(
    r"(math|numpy|torch)\.(abs|ceil|exp|floor|isfinite|isnan|log|log10|log2|max|mean|median|min|norm|round|sqrt|std|sum)"
    r"|numpy\.linalg\.norm"
)
_CLOCKS = re.compile(r"time\.(time|perf_counter|monotonic|strftime|ctime)|datetime\.datetime\.now")
_CONTAINER_MAKERS = re.compile(
    r"dict|list|sorted|tuple|collections\.deque|numpy\.random\.(rand|randn|normal|uniform)"
    r"|(numpy|torch)\.(arange|array|asarray|(empty|full|ones|zeros)(_like)?|linspace|rand|randn|tensor)"
)
_ARRAY_METHODS = {"astype", "integers", "normal", "randn", "reshape", "standard_normal", "tolist", "uniform"}
_DISPLAYS = (ast.Constant, ast.Dict, ast.DictComp, ast.JoinedStr, ast.List, ast.ListComp, ast.Tuple)
# What Python calls to show, test or compute with an object.
_HOOKS = re.compile(
    r"__(str|repr|format|len|bool|int|float|index|round|abs|neg|pos|invert|array\w*|torch_function|get|getattr|getattribute"
    r"|eq|ne|lt|le|gt|ge|r?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift))__|extra_repr"
)


class Reads:
    def __init__(self, trees: Mapping[str, ast.Module]) -> None:
        self._bound: dict[str, list[ast.expr | str | None]] = defaultdict(list)
        """For `name` and `.attribute`: each value, the full name of what was imported, or None if unknown."""
        self._computed: set[str] = set()
        """The attributes that may run the project's code: methods, properties and other descriptors."""
        self._has_unknown_names = False
        self._hooks: list[ast.FunctionDef] = []
        self._modules = {part for name in trees for part in name.removesuffix(".py").split("/")}
        for tree in trees.values():
            self._collect(tree)
        is_assigned = any(name.startswith(".") and _HOOKS.fullmatch(name[1:]) for name in self._bound)
        self.has_acting_hooks = is_assigned or not all(self._only_returns(hook.body) for hook in self._hooks)
        """Some class of the project's may act when it is shown or computed with, as by a `__repr__` that counts."""

    def _collect(self, tree: ast.Module) -> None:
        assigned: dict[ast.AST, ast.expr | None] = {}
        for node in ast.walk(tree):
            match node:
                case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                    pass
                case ast.Name() | ast.Attribute():
                    key = node.id if isinstance(node, ast.Name) else f".{node.attr}"
                    self._bound[key].append(assigned.get(node))
                case ast.Assign(targets, value):
                    for target in targets:
                        assigned[target] = value
                        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                            is_even = not any(isinstance(each, ast.Starred) for each in (*target.elts, *value.elts))
                            assigned.update(zip(target.elts, value.elts, strict=False) if is_even else ())
                case ast.AnnAssign(target, _, value) | ast.withitem(value, ast.expr() as target):
                    assigned[target] = value
                case ast.AugAssign(target):
                    assigned[target] = target
                case ast.arg(name) | ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                    self._bound[name].append(None)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self._define(node)
                case ast.Import(names):
                    for alias in names:
                        top = alias.name.partition(".")[0]
                        self._bound[alias.asname or top].append(alias.name if alias.asname else top)
                case ast.ImportFrom(module, names, level):
                    for alias in names:
                        self._bound[alias.asname or alias.name].append(f"{'.' * level}{module}.{alias.name}")
                        is_foreign = not level and str(module).rpartition(".")[2] not in self._modules
                        self._has_unknown_names |= alias.name == "*" and is_foreign
                case ast.Constant(str(text)) if text.startswith("--") or text == "print":
                    self._bound[f".{text.lstrip('-').replace('-', '_')}"].append(None)  # An option, or a `setattr`.

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self._bound[node.name].append(None)
        self._computed.add(node.name)
        if isinstance(node, ast.FunctionDef) and _HOOKS.fullmatch(node.name):
            self._hooks.append(node)
        for statement in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(statement, (ast.Assign, ast.AnnAssign)):
                for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                    self._bound[f".{last_name(target)}"].append(statement.value)
                    if statement.value and not isinstance(statement.value, (*_DISPLAYS, ast.UnaryOp)):
                        self._computed.add(last_name(target))

    def _only_returns(self, block: list[ast.stmt]) -> bool:
        for statement in block:
            match statement:
                case ast.Return(ast.expr() as value) | ast.Expr(value) | ast.Assign([ast.Name()], value):
                    if self.effects(value):
                        return False
                case ast.If(test, body, orelse):
                    if self.effects(test) or not self._only_returns(body + orelse):
                        return False
                case _:
                    return False
        return True

    def origin(self, node: ast.expr) -> str:
        """Return the full name of a built-in or of something imported, as `numpy.mean`. Empty if it may be another."""
        first, dot, rest = dotted(node).partition(".")
        bindings = self._bound.get(first)
        if bindings is None:
            return "" if self._has_unknown_names or dot or f".{first}" in self._bound else first
        imported = bindings[0]
        if not isinstance(imported, str) or any(each != imported for each in bindings):
            return ""
        is_ours = imported.partition(".")[0] in self._modules or (dot and f".{last_name(node)}" in self._bound)
        return "" if is_ours else imported + dot + rest

    def is_defined(self, attribute: str) -> bool:
        """Tell whether the project has a function, or sets an attribute, of this name."""
        return attribute in self._computed or f".{attribute}" in self._bound

    def is_one_function(self, name: str) -> bool:
        """Tell whether a function of the project's is all that its name stands for, in any module."""
        imports = [each for each in self._bound[name] if isinstance(each, str)]
        are_ours = all(each.split(".")[-1] == name and each.split(".")[-2:][0] in self._modules for each in imports)
        is_replaced = self._has_unknown_names or f".{name}" in self._bound
        return are_ours and not is_replaced and len(self._bound[name]) == len(imports) + 1

    def values(self, node: ast.expr) -> list[ast.expr | str | None]:
        """Return all that the project binds to a name or an attribute."""
        return self._bound.get(node.id if isinstance(node, ast.Name) else f".{last_name(node)}", [None])

    def effects(self, node: ast.expr, in_loop: bool = False) -> list[ast.expr]:
        """Return the parts of an expression that may do more than read, in the order in which they run."""
        operands = self._operands(node, in_loop)
        if operands is None:
            return [node]
        found = [effect for operand in operands for effect in self.effects(operand, in_loop)]
        is_conditional = isinstance(node, (ast.BoolOp, ast.Compare, ast.IfExp))
        return [node] if found and is_conditional else found

    def _operands(self, node: ast.expr, in_loop: bool) -> list[ast.expr] | None:
        """Return what a read is computed from, or None if this is no read."""
        match node:
            case ast.Compare(ops=tests) if any(isinstance(test, (ast.In, ast.NotIn)) for test in tests):
                return None
            case ast.BinOp(ast.Constant(str(text)), ast.Mod()) if "%(" in text:
                return None
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return None if None in keys else [part for pair in pairs for part in pair if part]
            case ast.Constant() | ast.Name() | ast.JoinedStr() | ast.FormattedValue() | ast.Tuple() | ast.List():
                pass
            case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp() | ast.Slice():
                pass
            case ast.Attribute(attr=name) if name not in self._computed:
                if name not in _ATTRIBUTES and f".{name}" not in self._bound:
                    return None  # It may be a library's property.
            case ast.Subscript(value) if self._is_container(value, set()):
                pass  # A `defaultdict` would gain a key, and a data set might draw an augmentation.
            case ast.Call():
                return self._arguments(node, in_loop)
            case _:
                return None
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]

    def _arguments(self, call: ast.Call, in_loop: bool) -> list[ast.expr] | None:
        function, given = call.func, [*call.args, *(keyword.value for keyword in call.keywords)]
        origin = self.origin(function)
        if any(keyword.arg in (None, "out", "key") for keyword in call.keywords):
            return None
        # A resumed set-up gets the first one's clock readings in order, so there one more reading is an effect.
        if origin in _BUILTINS or (in_loop and _CLOCKS.fullmatch(origin)):
            return given
        if origin in _AGGREGATES:
            is_pair = origin in ("min", "max") and len(call.args) > 1
            return given if is_pair or (given and self._is_container(given[0], set())) else None
        if _MATHS.fullmatch(origin):
            may_iterate = origin == "numpy.sum" or (origin.startswith("numpy") and self.is_defined("__getitem__"))
            if may_iterate and not (given and self._is_container(given[0], set())):
                return None
            return given if _are_literal(given[1:]) else None  # Another array may be the `out`.
        if not isinstance(function, ast.Attribute):
            return None
        if function.attr == "format" and isinstance(function.value, ast.Constant):
            return None if re.search(r"\{\w*[.\[]", str(function.value.value)) else given
        if function.attr in _METHODS and not self.is_defined(function.attr) and _are_literal(given):
            receiver = function.value
            while isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Attribute) and not receiver.args:
                if receiver.func.attr not in _CONVERSIONS or self.is_defined(receiver.func.attr):
                    break
                receiver = receiver.func.value
            return [receiver]
        return None

    def _is_container(self, node: ast.expr | str | None, assumed: set[str]) -> bool:
        """Tell whether this is certainly a plain list, tuple, dict, string or array."""
        match node:
            case ast.Attribute(attr="shape" | "param_groups") | ast.Subscript(ast.Attribute(attr="param_groups")):
                return True
            case ast.Name() | ast.Attribute():
                if dotted(node) in assumed:
                    return True
                assumed.add(dotted(node))
                return all(self._is_container(value, assumed) for value in self.values(node))
            case ast.BinOp(_, ast.Sub() | ast.MatMult() | ast.Pow()):
                return not self.is_defined("__getitem__") or self._is_container(node.left, assumed)
            case ast.Call(ast.Attribute(_, method)) if method in _ARRAY_METHODS and not self.is_defined(method):
                return True
            case ast.Subscript(value, ast.Slice()) | ast.BinOp(value):
                return self._is_container(value, assumed)
            case ast.Call(function):
                return last_name(function) == "get_last_lr" or bool(_CONTAINER_MAKERS.fullmatch(self.origin(function)))
        return isinstance(node, _DISPLAYS)


def _are_literal(arguments: list[ast.expr]) -> bool:
    return all(isinstance(each.operand if isinstance(each, ast.UnaryOp) else each, ast.Constant) for each in arguments)
