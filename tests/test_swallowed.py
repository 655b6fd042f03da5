"""No error is swallowed without a trace under DETRAIN_DEBUG."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "rewriter"
WITHOUT_DEBUG = {
    PACKAGE / "debug.py",
    PACKAGE / "launch/boot/sitecustomize.py",
}  # The second may be unable to import us.
# These tell of the error that is being handled without being given it.
REPORTS = {"swallowed", "format_exc", "print_exc", "exc_info"}


def tells(node, name):
    """Tell whether an expression or statement reports the error, or hands it on. Testing it does neither."""
    if isinstance(node, ast.Call):
        called = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if called in REPORTS:
            return True
        if called == "isinstance":
            return False
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Load)
    return any(tells(child, name) for child in ast.iter_child_nodes(node))


def always_leaves_a_trace(block, name):
    """Tell whether every way through a block raises, reports the error or hands it on."""
    for index, statement in enumerate(block):
        if isinstance(statement, ast.Raise):
            return True
        if isinstance(statement, ast.If):
            rest = block[index + 1 :]
            return all(always_leaves_a_trace([*branch, *rest], name) for branch in (statement.body, statement.orelse))
        if tells(statement, name):
            return True
        if isinstance(statement, (ast.Return, ast.Continue, ast.Break)):
            return False
    return False


def is_end_of_iteration(handler):
    return isinstance(handler.type, ast.Name) and handler.type.id in ("StopIteration", "StopAsyncIteration")


def silent_lines(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ExceptHandler(name=name, body=body):
                if not is_end_of_iteration(node) and not always_leaves_a_trace(body, name):
                    yield node.lineno
            case ast.Attribute(ast.Name("contextlib"), "suppress"):
                yield node.lineno
            case ast.ImportFrom("contextlib", names) if any(alias.name == "suppress" for alias in names):
                yield node.lineno


@pytest.mark.parametrize(
    ("body", "is_silent"),
    [
        ("pass", True),
        ("return None", True),
        ("if error.errno != 2: raise", True),
        ("if quiet: return\n raise", True),
        ("return isinstance(error, KeyError)", True),
        ("raise Other from None", False),
        ("debug.swallowed()\n return None", False),
        ("if error.errno != 2: raise\n debug.swallowed()", False),
        ("warn(f'cannot: {error}')", False),
        ("failure = error", False),
    ],
)
def test_the_check_tells_a_silent_handler(body, is_silent):
    assert bool(list(silent_lines(f"try: work()\nexcept Exception as error:\n {body}"))) == is_silent


def test_every_handler_raises_reports_or_records():
    files = sorted(set(PACKAGE.rglob("*.py")) - WITHOUT_DEBUG)
    silent = [f"{file.relative_to(PACKAGE)}:{line}" for file in files for line in silent_lines(file.read_bytes())]
    assert files
    assert not silent, "call debug.swallowed() here, or use debug.suppress:\n" + "\n".join(silent)
