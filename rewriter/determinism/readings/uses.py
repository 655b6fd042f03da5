"""Follow a reading through the project's source, and note what it is used for."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rewriter.script import flow
from rewriter.script.syntax import Function, ProjectSyntax, ancestors, dotted, last_name, parent, scope_of, text_of

_MOST_VISITS = 3000

# What libraries' functions and keywords do with a value, going by their names. Any other leaves a number true.
_SHOWS = re.compile(
    r"(.*\.)?(p?print|debug|info|warn(ing)?|error|exception|critical|set_description|(stdout|stderr|tqdm)\.write)"
)
_SEEDS = re.compile(r"(?i)seed|random_?state|rng|^random$|pcg64|philox|mt19937|sfc64")
_TAKES_PATH = re.compile(
    r"(.*\.)?(path\.join|osp\.join|joinpath|\w*Path|makedirs|mkdir|chdir|open|mk[ds]temp|\w*(FileHandler|Writer|writer))"
)
_NAMES_PATH = re.compile(r"(?i)(dir|directory|folder|path|file|filename)$")
_REACHES_OUT = re.compile(
    r"(?i)hmac|jwt|(^|[._])sign(ature)?($|_)|requests|httpx|urlopen|\.request$|\.post$|headers|auth|sharedmemory"
)
_STRICT_ABOUT_CLASSES = re.compile(r"(?i)yaml|toml|omegaconf|save")
_NAMES_SECRET = re.compile(r"(?i)token|secret|passw|key$|nonce|salt")
_SPELLS = re.compile(r"str|repr|format|strftime|isoformat|ctime|asctime|hex|hexdigest|join|dumps|.*encode|decode")
_SCRAMBLES = re.compile(r"hash|md5|sha\d+|blake2.|crc32|adler32|from_bytes|unpack|frombuffer|modf")
_CONVERTS = re.compile(
    r"u?int\d*|float\d*|round|floor|ceil|trunc|abs|min|max|localtime|gmtime|mktime|(utc)?fromtimestamp"
    r"|tensor|array|Timestamp|UUID"
)
_PARSES = ("int", "float", "strptime", "fromisoformat")
_PASSES_ON = ("field", "copy", "deepcopy", "list", "tuple", "loop", "loop_while")
_HAVE_DEFAULTS = ("get", "getattr", "getenv", "pop")
_COLLECTS = ("append", "appendleft", "add", "insert", "extend", "put")
_LOOKS_LIKE_PATH = re.compile(r"\S*[/\\]\S*|\S*\.[A-Za-z]\w{0,11}")
_LIVE_ADDRESS = re.compile(r"(https?|tcp|file|grpc|wss?)://|/proc\b")


class Form(enum.IntEnum):
    """What has become of a reading, on its way through the code."""

    RAW = enum.auto()
    NUMBER = enum.auto()
    """Converted, but still a time."""
    SCRAMBLED = enum.auto()
    TEXT = enum.auto()
    HELD = enum.auto()
    """A dictionary that has it. The entry itself is followed by its key."""


@dataclass(frozen=True)
class _Value:
    form: Form
    moved: bool = False
    """It comes from the raw reading plus or minus something, as a deadline does."""
    shifted: bool = False
    """Something was added or taken away, before or after a conversion."""
    in_path: bool = False
    holds_raw: bool = False

    @property
    def is_time(self) -> bool:
        return self.form <= Form.NUMBER

    def turned(self, form: Form) -> _Value:
        """Text stays text unless it is parsed, and what is scrambled is never a time again."""
        holds_raw = self.holds_raw or (self.form, form) == (Form.RAW, Form.HELD)
        return replace(self, form=max(self.form, form), holds_raw=holds_raw)


@dataclass
class Uses:
    """All that a reading was found to be used for."""

    seed: bool = False
    path: bool = False
    path_like: bool = False
    """It is part of a text with a slash or an extension."""
    label: bool = False
    """It may become a name or a seed out of our sight: it is scrambled, or kept or given to a library as a text."""
    timer: bool = False
    shown_timer: bool = False
    """It is subtracted, but only to print the difference."""
    sent: bool = False
    """It is signed, sent, part of a network address, or called a secret."""
    given: bool = False
    """A library or a comparison gets it as it is."""
    given_as_text: bool = False
    fits_two_values: bool = True
    """A value from `timers.both` would serve each use rightly, and meet no library that refuses a subclass."""


def is_shown(node: ast.AST) -> bool:
    """Tell whether an expression is part of what is printed or logged."""
    return any(isinstance(each, ast.Call) and _SHOWS.fullmatch(dotted(each.func)) for each in ancestors(node))


def follow(syntax: ProjectSyntax, starts: Iterable[ast.AST], callers: list[ast.Call], is_text: bool) -> Uses:
    """Follow a reading from the expressions in `starts`. A function on the stack returns only to its `callers`."""
    walk = _Walk(syntax, callers)
    walk.go(starts, _Value(Form.TEXT if is_text else Form.RAW))
    while walk.waiting and len(walk.seen) < _MOST_VISITS:
        walk.step(*walk.waiting.pop(0))
    return walk.uses


class _Walk:
    def __init__(self, syntax: ProjectSyntax, callers: list[ast.Call]) -> None:
        self.syntax, self.callers, self.uses = syntax, callers, Uses()
        self.waiting: list[tuple[ast.AST, _Value]] = []
        self.seen: set[tuple[ast.AST, _Value]] = set()

    def go(self, nodes: Iterable[ast.AST], value: _Value | None) -> None:
        """These expressions have the value."""
        for node in nodes:
            if value and (node, value) not in self.seen:
                self.seen.add((node, value))
                self.waiting.append((node, value))

    def step(self, node: ast.AST, value: _Value) -> None:
        above = parent(node)
        match above:
            case ast.Assign(targets=targets):
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target=target, value=operand):
                if result := self._operate(above, node, target if node is operand else operand, value):
                    self._assign(target, result)
            case ast.AnnAssign(target=target) | ast.For(target=target) | ast.comprehension(target=target):
                self._assign(target, value)
            case ast.NamedExpr(target=target):
                self._assign(target, value)
                self.go([above], value)
            case ast.arguments():
                for parameter in flow.default_of(above, node):
                    self._assign(parameter, value)
            case ast.Return() | ast.Yield() if isinstance(function := scope_of(above), Function):
                self.go(self._results(function), value)
            case ast.BinOp(left=left, right=right):
                if result := self._operate(above, node, right if node is left else left, value):
                    self.go([above], result)
            case ast.Compare():
                self._compare(above, node, value)
            case ast.FormattedValue():
                self.go([parent(above)], self._compose(parent(above), value))
            case ast.Call(func=function) if function is node:
                self.go([above], value)
            case ast.Call():
                self._pass(above, node, value)
            case ast.keyword() if isinstance(call := parent(above), ast.Call):
                self._pass(call, above, value)
            case ast.Dict(keys=keys, values=values) if node in values:
                self._keep(text_of(keys[values.index(node)]), value)
                self.go([above], value.turned(Form.HELD))
            case ast.Tuple() | ast.List():
                self._pack(above, node, value)
            case ast.Attribute() | ast.UnaryOp():
                if value.form is not Form.HELD or last_name(above) in ("encode", "items"):
                    self.go(
                        [above],
                        value.turned(Form.TEXT if _SPELLS.fullmatch(last_name(above)) else Form.NUMBER),
                    )
            case ast.Subscript(value=holder) if holder is node and value.form is not Form.HELD:
                self.go([above], value)
            case ast.IfExp(test=test) if test is not node:
                self.go([above], value)
            case ast.BoolOp() | ast.Starred() | ast.Lambda() | ast.ListComp() | ast.GeneratorExp() | ast.Await():
                self.go([above], value)

    def _results(self, function: Function) -> Iterable[ast.AST]:
        on_stack = [call for call in self.callers if last_name(call.func) == function.name]
        return on_stack or flow.results(self.syntax, function)

    def _pack(self, items: ast.Tuple | ast.List, node: ast.AST, value: _Value) -> None:
        """Keep an item apart from its neighbours where the sequence is taken apart again."""
        above, holders = parent(items), [items]
        if isinstance(above, ast.Return) and isinstance(function := scope_of(above), Function):
            holders = list(self._results(function))  # type: ignore[arg-type]
        for holder in holders:
            statement = parent(holder)
            targets = getattr(statement.targets[0], "elts", ()) if isinstance(statement, ast.Assign) else ()
            if len(targets) == len(items.elts):
                self._assign(targets[items.elts.index(node)], value)  # type: ignore[arg-type]
            else:
                self.go([holder], value)

    def _assign(self, target: ast.AST, value: _Value) -> None:
        name = target.arg if isinstance(target, ast.arg) else last_name(target)
        if name and isinstance(target, (ast.Attribute, ast.Subscript)) and last_name(target.value) != "self":
            self.uses.fits_two_values &= value.form is not Form.RAW  # Settings objects refuse subclasses.
        if isinstance(target, (ast.Tuple, ast.List)):
            for each in target.elts:
                self._assign(each, value)
        elif isinstance(target, ast.Subscript):
            self.uses.given |= last_name(target.value) == "environ"
            self._keep(name, value)
            self._assign(target.value, value.turned(Form.HELD) if name else value)
        elif isinstance(target, ast.Attribute) or (name and isinstance(scope_of(target), ast.ClassDef)):
            self._keep(name, value)
        elif name:
            self.go(flow.variable_readers(self.syntax, name, target), self._called(name, value))

    def _keep(self, name: str, value: _Value) -> None:
        """The value becomes an attribute, or an entry under a string key."""
        if value.form in (Form.TEXT, Form.SCRAMBLED):
            self._name("path" if _NAMES_PATH.search(name) else "label", value)
        if name:
            self.go(flow.field_readers(self.syntax, name), self._called(name, value))

    def _called(self, name: str, value: _Value) -> _Value:
        self.uses.sent |= bool(_NAMES_SECRET.search(name))
        if not name.lower().endswith("seed"):
            return value
        self._name("seed", value)
        return value.turned(Form.SCRAMBLED) if value.form is Form.NUMBER else value

    def _name(self, use: str, value: _Value) -> None:
        if value.form is not Form.HELD and not (use == "label" and value.shifted):  # That is an expiry, spelled out.
            setattr(self.uses, use, True)
            self.uses.fits_two_values &= not value.moved

    def _measure(self, node: ast.AST, value: _Value) -> None:
        self.uses.fits_two_values &= value.form is Form.RAW or value.moved
        setattr(self.uses, "shown_timer" if is_shown(node) else "timer", True)

    def _compose(self, text: ast.AST, value: _Value) -> _Value | None:
        """The value is put into a longer text. Return that, unless it is an address."""
        literal = "_".join(filter(None, map(text_of, _pieces(text))))
        if _LIVE_ADDRESS.search(literal):
            self.uses.sent = True
            return None
        if _LOOKS_LIKE_PATH.fullmatch(literal) and not is_shown(text):
            self._name("path_like", value)
            value = replace(value, in_path=True)
        return value.turned(Form.TEXT)

    def _operate(
        self, operation: ast.BinOp | ast.AugAssign, node: ast.AST, other: ast.AST, value: _Value
    ) -> _Value | None:
        """Return the result, if it still has the reading in it."""
        operator = operation.op
        if value.form is Form.TEXT and isinstance(operator, ast.Div):
            self._name("path", value)
            return None
        if isinstance(operator, ast.Sub) and value.is_time and not _is_amount(other):
            if _is_fraction(operation):
                return value.turned(Form.SCRAMBLED)
            self._measure(node, value)
            return None
        if value.form is Form.TEXT or text_of(other) or isinstance(other, ast.JoinedStr):
            return self._compose(operation, value)
        if isinstance(operator, (ast.Add, ast.Sub)):
            return replace(value.turned(Form.NUMBER), moved=value.moved or value.form is Form.RAW, shifted=True)
        if isinstance(operator, (ast.Mult, ast.Div, ast.FloorDiv)):
            return value.turned(Form.NUMBER)
        if not is_shown(operation):
            self._name("label", value)
        return value.turned(Form.SCRAMBLED)

    def _compare(self, comparison: ast.Compare, node: ast.AST, value: _Value) -> None:
        others = [each for each in (comparison.left, *comparison.comparators) if each is not node]
        if value.is_time and not isinstance(comparison.ops[0], (ast.Is, ast.IsNot)):
            self.uses.given = True
            if isinstance(comparison.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE)) and not all(map(_is_amount, others)):
                self._measure(node, value)

    def _pass(self, call: ast.Call, argument: ast.AST, value: _Value) -> None:
        callee, name = dotted(call.func), last_name(call.func)
        keyword = argument.arg or "" if isinstance(argument, ast.keyword) else ""
        if _SHOWS.fullmatch(callee):
            return
        if _REACHES_OUT.search(callee) or _REACHES_OUT.search(keyword):
            self.uses.sent = True
        if _STRICT_ABOUT_CLASSES.search(callee) and (value.form is Form.RAW or value.holds_raw):
            self.uses.fits_two_values = False
        receivers = list(flow.parameters(self.syntax, call, argument))
        for receiver in receivers:
            self._assign(receiver, value)
        if _TAKES_PATH.fullmatch(callee):
            self._name("path", value)
        elif name == "format" and isinstance(call.func, ast.Attribute):
            self.go([call], self._compose(call, value))
        elif _SPELLS.fullmatch(name):
            self.go([call], value.turned(Form.TEXT))
        elif _SCRAMBLES.fullmatch(name):
            self.go([call], value.turned(Form.SCRAMBLED))
        elif name in _PARSES and value.form is Form.TEXT:
            self.go([call], replace(value, form=Form.NUMBER))
        elif _CONVERTS.fullmatch(name):
            self.go([call], value.turned(Form.NUMBER))
        elif name in _PASSES_ON or (name in _HAVE_DEFAULTS and argument in call.args[1:]):
            self.go([call], value)
        elif name in _COLLECTS and isinstance(call.func, ast.Attribute):
            self._assign(call.func.value, value)
        elif keyword == "default" and name in ("add_argument", "option"):
            self._keep(_option(call), value)
        elif not receivers:
            self._give(call, keyword, value)

    def _give(self, call: ast.Call, keyword: str, value: _Value) -> None:
        """The value goes into a library."""
        if _SEEDS.search(keyword or last_name(call.func)) or dotted(call.func).endswith("random.key"):
            self._name("seed", value)
            self.uses.fits_two_values &= value.form is not Form.RAW  # RNGs are strict about a seed's class.
        elif _NAMES_PATH.search(keyword):
            self._name("path", value)
        elif value.form is not Form.HELD:
            self._keep(keyword, value)
            self.uses.given_as_text |= value.form is Form.TEXT and not value.in_path
            self.uses.given |= value.is_time
            if value.moved and value.form is Form.NUMBER:
                self._measure(call, value)
            if last_name(call.func) == "dict":
                self.go([call], value.turned(Form.HELD))


def _pieces(text: ast.AST) -> list[ast.AST]:
    if isinstance(text, ast.BinOp):
        return [*_pieces(text.left), *_pieces(text.right)]
    if isinstance(text, ast.Call) and isinstance(text.func, ast.Attribute) and text.func.attr == "format":
        return [text.func.value]
    return [*text.values] if isinstance(text, ast.JoinedStr) else [text]


def _is_amount(node: ast.AST) -> bool:
    """A literal number or a `timedelta`, which cannot be another reading."""
    if isinstance(node, ast.Call):
        return last_name(node.func).lower().endswith("delta")
    return not any(isinstance(each, (ast.Name, ast.Call)) for each in ast.walk(node))


def _is_fraction(operation: ast.AST) -> bool:
    """`t - int(t)`."""
    match operation:
        case ast.BinOp(left=ast.Name(id=left), right=ast.Call(args=[ast.Name(id=right)])):
            return left == right
    return False


def _option(call: ast.Call) -> str:
    """Return the attribute in which a command-line option ends up."""
    names = [text_of(each.value) for each in call.keywords if each.arg == "dest"]
    names += sorted(map(text_of, call.args), key=lambda flag: not flag.startswith("--"))
    return names[0].lstrip("-").replace("-", "_") if names else ""
