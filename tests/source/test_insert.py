import ast
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewriter.errors import DetrainError
from rewriter.script import calls
from rewriter.script.remove import strip
from rewriter.script.text import Source
from rewriter.script.wrapping import kind_of
from rewriter.source.header import start_call
from rewriter.source.insert import instrument
from rewriter.source.plan import plan_rewrite
from rewriter.source.sites import Site, rewrite_tree, wrappables, wrapped_sites

PAIRS = sorted((Path(__file__).parents[2] / "fixtures" / "rewrites").glob("*.before.py"))
LOOP = b"for x in data:\n    pass\n"


def wrap_all(data, start="_detrain.start(__name__)"):
    nodes = wrappables(Source(data).tree)
    sites = [Site(kind_of(node), node.lineno, index) for index, node in enumerate(nodes)]
    return instrument(data, sites, start=start)


@pytest.mark.parametrize("before", PAIRS, ids=lambda path: path.name)
def test_pairs(before):
    sites = plan_rewrite(before, root=before.parent)[before.resolve()]
    after = before.with_name(before.name.replace("before", "after")).read_bytes()
    assert instrument(before.read_bytes(), sites, start=start_call()) == after
    assert strip(after) == before.read_bytes()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("for x in 1, 2: pass", "for x in _detrain.loop(((1, 2))): pass"),
        ("for x in (1), (2): pass", "for x in _detrain.loop((((1), (2)))): pass"),
        ("for x in *a, *b: pass", "for x in _detrain.loop(((*a, *b))): pass"),
        ("for x in (1, 2): pass", "for x in _detrain.loop((1, 2)): pass"),
        ("for x in ((1, 2)): pass", "for x in (_detrain.loop((1, 2))): pass"),
        ("for x in[1]: pass", "for x in _detrain.loop( [1]): pass"),
        ("for x in(1),2: pass", "for x in _detrain.loop( (((1),2))): pass"),
        ("for x in (y for y in z): pass", "for x in _detrain.loop((y for y in z)): pass"),
        ("while(x): pass", "while(_detrain.loop_while(x)): pass"),
        ("while a: break", "while _detrain.loop_while(a): _detrain.loop_exit(); break"),
        ("while a:\n\tb; break", "while _detrain.loop_while(a):\n\tb; _detrain.loop_exit(); break"),
        ("while a:\n  break  # c", "while _detrain.loop_while(a):\n  _detrain.loop_exit()\n  break  # c"),
        ("while a: \\\n  break", "while _detrain.loop_while(a): \\\n  _detrain.loop_exit(); break"),
        ("for x in a: break", "for x in _detrain.loop(a): break"),
        ("for x in a: break\nelse: b", "for x in _detrain.loop(a): _detrain.loop_exit(); break\nelse: b"),
        ("def f():\n for x in a: return", "def f():\n for x in _detrain.loop(a): _detrain.loop_exit(); return"),
        ("while a:\n def f(): return", "while _detrain.loop_while(a):\n def f(): return"),
        ("while x := y: pass", "while _detrain.loop_while(x := y): pass"),
        ("while (a  # why\n  and b): pass", "while (_detrain.loop_while(a  # why\n  and b)): pass"),
        ("while (\n  a\n  and b\n): pass", "while (\n  _detrain.loop_while(a\n  and b)\n): pass"),
        ("while a and \\\n  b: pass", "while _detrain.loop_while(a and \\\n  b): pass"),
        ("for x in 1, \\\n  2: pass", "for x in _detrain.loop(((1, \\\n  2))): pass"),
        ("é = 'ü'; m.fit(é)", "é = 'ü'; _detrain.fit(m.fit)(é)"),
        ("(T()\n .train())", "(_detrain.fit(_detrain.fit(T)()\n .train)())"),
        ("def f():\n  for x in (yield): pass", "def f():\n  for x in (_detrain.loop(((yield)))): pass"),
    ],
)
def test_shapes_of_loop(before, after):
    result = wrap_all(before.encode(), start=None)
    assert result.decode().partition("\n")[2] == after
    assert strip(result) == before.encode()


AS_SAVED = {
    "crlf": LOOP.replace(b"\n", b"\r\n"),
    "cr": LOOP.replace(b"\n", b"\r"),
    "mixed": b"a = 1\r\nb = 2\rfor x in data:\n    pass\r\n",
    "bom": b"\xef\xbb\xbf" + LOOP,
    "bom and docstring": b'\xef\xbb\xbf"""Doc."""\r\n' + LOOP,
    "latin-1": b"# caf\xe9 coding: latin-1\nfor x in '\xe9', f('\xe9'): pass\n",
    "cookie on line 2": b"\n# coding: latin-1\nfor x in '\xe9': pass\n",
    "cp932 with two spellings": b"# coding: cp932\nfor x in '\x87\x90\x81\xe0\xfa\x4a', f(): pass\n",
    "tabs": b"if a:\n\tfor x in\tdata\t:\n\t\tpass\n",
    "form feeds": b"\x0c\n\x0cimport a\n\x0c" + LOOP,
    "line separator in a string": "a = '\u2028\x85'\n".encode() + LOOP,
    "no final newline": LOOP.rstrip(),
    "space in except": b"try:\n    pass\nexcept E :\n    pass\n" + LOOP,
    "backslash ends a comment": LOOP + b"# end \\\n",
    "shebang": b"#!/usr/bin/python\n# coding: utf-8\n" + LOOP,
    "future": b"'Doc'\nfrom __future__ import (\n    annotations,\n)\nfrom __future__ import division\n" + LOOP,
    "future and more on one line": b"from __future__ import annotations; import os\n" + LOOP,
    "docstring and more on one line": b"'Doc' ; f()  # note\n",
    "semicolon ends the docstring": b"'Doc';\n" + LOOP,
    "docstring in parentheses": b"(\n'Doc'\n)\n" + LOOP,
    "decorator first": b"@a\n\n@b\ndef f(): pass\n",
    "empty": b"",
    "only a newline": b"\n",
    "only a comment": b"# nothing",
    "only a docstring": b'"""Doc."""',
    "spaces at the end": b"'Doc'\n   ",
    "our words in a string": b"'''\nimport rewriter.runtime as _detrain\n_detrain.start(__name__)\n'''\n" + LOOP,
    "what libcst drops, beside our calls": b"\x0cm.fit()\nwhile a:\n try: b\n except f() : break\n# end \\\n",
    "what libcst cannot parse, away from them": b"(a): int = 1\n" + LOOP,
    "calls in a decorator and a default": b"@a(1)\ndef f(x=g()):\n  return[1].h()\n",
    "400 terms": b"for x in " + b"+".join([b"a"] * 400) + b", b: pass\n",
    "400 elifs": b"if a: pass\n" + b"elif a: pass\n" * 400 + LOOP,
}


@pytest.mark.parametrize("start", [None, "_detrain.start(__name__)"])
@pytest.mark.parametrize("data", AS_SAVED.values(), ids=AS_SAVED)
def test_only_insertions_and_an_exact_inverse(data, start):
    result = wrap_all(data, start)
    remaining = iter(result)
    assert result != data and all(byte in remaining for byte in data)
    tree = compile(result, "result", "exec", ast.PyCF_ONLY_AST)
    assert ast.get_docstring(tree) == ast.get_docstring(ast.parse(data))
    assert strip(result) == data


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_the_header_uses_the_files_line_ending(ending):
    assert b"\n" not in wrap_all(LOOP.replace(b"\n", ending)).replace(ending, b"")


LINES = ["", "  ", "\x0c", "# note", "'doc'", "import a", "a; b", "for x in 1, 2: f(x)", "while(a): b", "m.fit()  # é"]
LINES += ["while a:\n if b:\r\n  # why\r  break", "while a: b; break ;"]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from(["\n", "\r\n", "\r"])), max_size=5),
    st.booleans(),
    st.booleans(),
)
def test_any_mix_of_lines_comes_back(lines, cut_last_ending, is_script):
    text = "".join(line + ending for line, ending in lines)
    data = (text.rstrip("\r\n") if cut_last_ending else text).encode()
    assert strip(wrap_all(data, start_call() if is_script else None)) == data


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ("for x in _detrain.loop(\n    f(a)\n): pass\n", "for x in f(a): pass\n"),
        ("for x in _detrain.loop(\n    f(a),\n): pass\n", "for x in f(a): pass\n"),
        ("while _detrain.loop_while(\n    a\n    and b,\n): pass\n", "while (\n    a\n    and b\n): pass\n"),
        ("for x in _detrain.loop(  # mine, yes\n    a\n): pass\n", "for x in (  # mine, yes\n    a\n): pass\n"),
        ("for x in _detrain.loop(y for y in z): pass\n", "for x in (y for y in z): pass\n"),
        ("for x in _detrain.loop(a or b)[1:]: pass\n", "for x in (a or b)[1:]: pass\n"),
        ("for x in tqdm(_detrain.loop(a)): pass\n", "for x in tqdm(a): pass\n"),
        ("import os\nfrom rewriter import runtime as _detrain\n\n_detrain.start(\n  __name__\n)\n", "import os\n"),
        (
            "import rewriter.runtime as _detrain\nimport os\n\n_detrain.start(__name__)  # mine\n",
            "import os\n\n# mine\n",
        ),
        ("if a:\n    _detrain.start(__name__)\nb\n", "if a:\n    pass\nb\n"),
        ("a; _detrain.start(__name__)\n", "a\n"),
        ("_detrain = Mine()\n_detrain.start()\n", "_detrain = Mine()\n_detrain.start()\n"),
    ],
)
def test_inverse_after_edits(edited, expected):
    assert strip(edited.encode()).decode() == expected


def test_inverse_does_not_break_other_uses_of_our_name():
    with pytest.raises(DetrainError, match=":2 uses _detrain"):
        strip(b"import rewriter.runtime as _detrain\n_detrain.register(Mine)\n")


def ruff(*args, data):
    command = [sys.executable, "-m", "ruff", *args, "--isolated", "--no-cache", "--stdin-filename", "train.py", "-"]
    return subprocess.run(command, input=data, capture_output=True, check=False)


@pytest.mark.parametrize("start", [None, "_detrain.start(__name__)"])
def test_a_linter_and_a_formatter_leave_the_header_alone(start):
    data = b'"""Doc."""\n\nimport os\n\nimport torch\n\nfor x in os.sep:\n    torch.x = x\n'
    result = wrap_all(data, start)
    assert ruff("check", "--select=E4,E7,F,I,RUF100", data=result).returncode == 0
    assert ruff("format", data=result).stdout == result


@pytest.mark.parametrize("before", PAIRS, ids=lambda path: path.name)
def test_inverse_after_harsh_reformatting(before):
    result = ruff("check", "--fix-only", "--select=I,UP,PLR0402", data=wrap_all(before.read_bytes())).stdout
    result = ruff("format", "--line-length=20", data=result).stdout
    assert b"detrain" not in strip(result)
    assert ast.dump(ast.parse(strip(result))) == ast.dump(ast.parse(before.read_bytes()))


def test_rewrite_tree_keeps_lines_and_agrees_with_the_text():
    before = PAIRS[-1]
    sites = plan_rewrite(before, root=before.parent)[before.resolve()]
    tree = rewrite_tree(ast.parse(before.read_bytes()), sites)
    compile(tree, "train.py", "exec")
    assert wrapped_sites(tree) == sites
    on_disk = ast.parse(instrument(before.read_bytes(), sites, start=None))
    assert ast.dump(rewrite_tree(on_disk, sites)).count("_detrain") == len(sites) + 1  # not wrapped twice
    on_disk.body = [node for node in on_disk.body if not calls.is_inserted(node)]
    assert ast.dump(on_disk) == ast.dump(tree)


def test_planning_and_stripping_do_not_load_libcst():
    code = "import sys, rewriter.source, rewriter.cli.restore; assert not {'libcst', 'rich'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
