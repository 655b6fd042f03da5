"""Reinforcement learning, where an agent from a library or a configuration file holds the update."""

import ast

from rewriter.source.flow import bindings
from rewriter.source.signs.rule import Context, Sign, rule
from rewriter.source.words import chain, last_name, split, vocabulary

_AGENTS = vocabulary("agent agents alg algo algorithm learner policy")
_OPTIONS = vocabulary("args cfg config configs dict info infos kwargs log logs metrics options params state stats")
_CONVERSIONS = vocabulary("clip cpu detach flatten item numpy squeeze tolist")
_LEARNS = vocabulary("improve learn optimize replay train update")
_UPDATES = vocabulary("actor critic model network networks parameters params policy q step weights")


@rule("agent-update", is_fallback=True)
def agent_update(context: Context) -> Sign | None:
    """Where the method can be followed, what it does decides, and its name counts only if nothing else trains."""
    match context.event.node:
        case ast.Call(ast.Attribute(receiver, method), arguments, keywords):
            verb, *rest = method.split("_")
            if verb not in _LEARNS or not _UPDATES.issuperset(rest):
                return None
            given = [*arguments, *(keyword.value for keyword in keywords)]
            if method == "train" and (context.is_own or all(map(_is_mode, given))):
                return None
            if any(isinstance(one, ast.Dict) for one in given) and not _acts(receiver, context):
                return None
            said = split(last_name(receiver))
            if (said & _AGENTS and not said & _OPTIONS) or _acts(receiver, context):
                return Sign(receiver, is_weak=context.is_own, is_whole=False)
    return None


def _is_mode(argument: ast.expr) -> bool:
    is_switch = isinstance(argument, ast.Constant) and isinstance(argument.value, bool)
    return is_switch or bool(split(last_name(argument)) & {"mode", "train", "training"})


def _acts(receiver: ast.expr, context: Context) -> bool:
    """Tell whether one of its methods chooses what is passed to an environment's `step`."""
    for event in context.scope.events:
        match event.node:
            case ast.Call(ast.Attribute(_, "step"), [action]):
                action = _bare(action)
                given = bindings(action.id, context.scope, None) if isinstance(action, ast.Name) else []
                for choice in (action, *(_bare(one.value) for one in given)):
                    match choice:
                        case ast.Call(ast.Attribute(chooser)) if chain(chooser) == chain(receiver):
                            return True
    return False


def _bare(node: ast.expr) -> ast.expr:
    """Return `choice` for `int(choice)`, `choice[0]` or `choice.cpu().numpy()`."""
    match node:
        case ast.Call(ast.Name("int" | "float"), [inner]) | ast.Subscript(inner):
            return _bare(inner)
        case ast.Call(ast.Attribute(inner, method)) if method in _CONVERSIONS:
            return _bare(inner)
    return node
