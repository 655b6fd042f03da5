"""Which edits are harmless? Each script runs in this process up to `save()`, where its code is described."""

import sys
import textwrap
from types import SimpleNamespace

import pytest

from rewriter import credentials
from rewriter.identity.edits import Code, syntax
from rewriter.patching.patcher import Patcher
from rewriter.process import source_cache
from rewriter.script.project import Project


class Saved(BaseException):
    pass


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """All cases share one, so an answer that is found by too little of its question gives a wrong verdict."""
    return source_cache.SourceCache(Project(tmp_path_factory.mktemp("cache"), "train.py"), trust=False)


@pytest.fixture
def resumes(tmp_path, monkeypatch, cache):
    """Return a function that tells whether a script may be resumed after an edit.

    In the script, `loop(items)` stands for our wrapper, and `OLD` for the text that the edit replaces.
    """

    def judge(script, old, new, *, ranks=1, workers=False, lib=None):
        texts = {"train.py": "watch()\n" + textwrap.dedent(script), "own_lib.py": textwrap.dedent(lib or "")}
        assert any("OLD" in text for text in texts.values())

        def write(filling):
            for name, text in texts.items():
                margin = next((line.partition("OLD")[0] for line in text.splitlines() if "OLD" in line), "")
                (tmp_path / name).write_text(text.replace("OLD", filling.replace("\n", "\n" + " " * len(margin))))

        def loop(items):
            level = session.active[-1] if session.active else session.top
            level.entered += 1
            frame = sys._getframe(1)
            own = SimpleNamespace(frame=frame, line=frame.f_lineno, count=0, entered=0, was_left=False)
            session.active.append(own)
            for item in items:
                yield item
                own.count, own.entered = own.count + 1, 0
            session.active.pop()

        def save():
            identity.update(code=code.files({}), executed=code.executed(None, forced=False))
            raise Saved

        def make_code():
            project = Project(tmp_path, str(tmp_path / "train.py"))
            process = SimpleNamespace(project=project, root=tmp_path, ranks=ranks, session=session, patcher=patcher)
            process.source_cache = cache
            return Code(process, credentials.SlowHashes())

        session, identity, patcher = SimpleNamespace(top=SimpleNamespace(entered=0), active=[]), {}, Patcher()
        session.is_first_pass = lambda: all(level.entered == 1 for level in (session.top, *session.active[:-1]))
        monkeypatch.setattr(source_cache, "_FROM_BYTES", 0)
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setattr("rewriter.identity.edits.code._WORKER_STARTERS", ["sys"] * workers)
        write(old)
        code, path = make_code(), tmp_path / "train.py"
        names = {"__name__": "__main__", "watch": code.watch, "loop": loop, "save": save}
        try:
            with pytest.raises(Saved):
                exec(compile(path.read_text(), str(path), "exec"), names | {"elsewhere": lambda *_: None})
        finally:
            patcher.undo()
            sys.modules.pop("own_lib", None)
        write(new)
        assert make_code().edited(identity) and syntax.parse(path.read_bytes())
        return make_code().changed(identity) is None

    return judge


STEP = """
    import collections, itertools, logging, sys, time
    import numpy as np
    log = logging.getLogger("train")
    it, counts, losses = itertools.count(), collections.defaultdict(int), [1.0]
    w = np.zeros(2)
    notes, table = open("train.log", "w"), open("table.csv", "w")
    class Model:
        def __init__(self):
            self.calls = 0
        @property
        def noisy(self):
            self.calls += 1
        def std(self):
            self.calls += 1
    def evaluate(model):
        model.calls += 1
        return 0.5
    model = Model()
    for step in loop(range(9)):
        w += 1
        OLD
        if step == 3:
            save()
"""
READS = [
    'print("step", step)',
    'print(step, file=notes)\nnotes.write(f"{step}")\nnotes.flush()',
    'print(f"step {step + 1:>4} of many: {w[0]:.3f} {losses[-1]} {w.shape[0]}", file=sys.stderr, flush=True)',
    'print("%d %s" % (step, w.mean().item()), "{:.2f}".format(np.linalg.norm(w)), model.calls)',
    "print(sum(losses) / len(losses), round(float(w.sum()), 3), max(step, 1), time.time())",
    'if step % 10 == 0 and w[0] > 1:\n    log.info("at %d", step)\nelse:\n    logging.debug("on")',
]
EFFECTS = [
    "print(next(it))",
    "print(w.__iadd__(1))",
    "print(evaluate(model))",
    "print(step := 0)",
    "print(model.noisy)",
    "print(model.std())",
    "print(counts[step])",
    "print(*it)",
    "print(np.sum(it))",
    "print(model.double())",
    "print('%(a)s' % counts)",
    "print(step, file=table)",
    "print(sum(it))",
    "print(7 in it)",
    "print([x for x in it])",
    "print(np.random.rand())",
    "print(losses.pop())",
    "print(np.abs(w, w), w.sum(out=w))",
    'print("{0.noisy}".format(model))',
    'print(f"{step:{next(it)}}")',
    "print(model.unheard_of)",
    "print(step, file=model)",
    'log.info("%s", evaluate(model))',
    'model.info("on")',
    "if evaluate(model):\n    print(step)",
    "if step > 1:\n    print(step)\n    w += 1",
]


@pytest.mark.parametrize("statement", READS)
def test_a_print_that_only_reads_may_come_and_go(resumes, statement):
    assert resumes(STEP, "pass", statement)
    assert resumes(STEP, statement, 'print("other words")')


@pytest.mark.parametrize("statement", EFFECTS)
def test_a_print_that_may_act_is_code(resumes, statement):
    assert not resumes(STEP, 'print("step", step)', statement)


def test_the_words_around_an_effect_may_change_but_not_whether_or_when_it_runs(resumes):
    old = 'print("score", evaluate(model), next(it))'
    assert resumes(STEP, old, 'log.info(f"Score: {evaluate(model):.2f} at {step}, {next(it)}")')
    assert not resumes(STEP, old, "print(next(it), evaluate(model))")
    assert not resumes(STEP, old, "print(step and evaluate(model), next(it))")
    assert not resumes(STEP, old, "pass")


@pytest.mark.parametrize(
    "prelude",
    [
        "def print(*words): seen.append(words)",
        "print = lambda *words: seen.append(words)",
        "import builtins; elsewhere(lambda: setattr(builtins, 'print', seen.append))",
        "from math import *",
        "import contextlib, io; contextlib.redirect_stdout(io.StringIO())",
    ],
)
def test_a_print_that_may_be_another_or_overheard_is_code(resumes, prelude):
    script = f"seen = []\n{prelude}\nfor step in loop(range(3)):\n    OLD\n    save()"
    assert not resumes(script, "print('a')", "print('b')")


@pytest.mark.parametrize(
    "script",
    [
        """
        class Meter:
            shown = 0
            def __repr__(self):
                self.shown += 1
                return ""
        x = Meter()
        for step in loop(range(3)):
            OLD
            save()
        """,
        """
        def update(x):
            OLD
        for step in loop(range(3)):
            try:
                update(step)
            except ZeroDivisionError:
                continue
            save()
        """,
    ],
)
def test_where_showing_a_value_may_act_or_raise_only_the_words_may_change(resumes, script):
    assert resumes(script, "print('a', x)", "print(f'b: ', x, 'c')")
    assert not resumes(script, "print('a', x)", "print('a', x, x)")


def test_a_print_does_not_add_a_cell_to_a_closure(resumes):
    script = """
        def make():
            a, b = 0, 0
            def update():
                nonlocal b
                b += 1
                OLD
            return update
        update = make()
        for step in loop(range(3)):
            update()
            save()
    """
    assert resumes(script, "print('x')", "print(b, step)")
    assert not resumes(script, "print('x')", "print(a)")


LOOP = "for step in loop(range(4)):\n    if step == 2: save()\n"
IN_LOOP = "def f():\n    OLD\nfor step in loop(range(4)):\n    if step == 3: f()\n    if step == 2: save()\n"
FUNCTION = "def f(n=4):\n" + textwrap.indent(LOOP.replace("4", "n"), "    ") + "    OLD\n"
EPOCHS = "for epoch in loop(range(3)):\n    for step in loop(range(3)):\n        if epoch == {}: save()\n    OLD\n"
METHOD = "class Data:\n    def {}(self, *_):\n        OLD\ndata = Data()\n"
TRAINER = """
class Trainer:
    def train(self):
        self.model.train() if False else None
        for step in loop(range(4)):
            save()
        OLD
Trainer().train()
"""
HAS_NOT_RUN = {
    "after the loop": LOOP + "OLD",
    "after the call": FUNCTION.replace("OLD", "pass") + "if __name__ == '__main__':\n    f()\n    OLD",
    "in the function": FUNCTION + "f()",
    "in the function that a library calls": FUNCTION + "list(map(f, [4]))",
    "in one of two branches": FUNCTION + "if False:\n    f()\nelse:\n    f()",
    "in a trainer": TRAINER,
    "in finally": "try:\n" + textwrap.indent(LOOP, "    ") + "finally:\n    OLD",
    "called after the loop": "def f():\n    OLD\n" + LOOP + "f()",
    "called later in the loop": IN_LOOP,
    "a method": METHOD.format("score") + LOOP + "data.score()",
    "a local function": "def main():\n    def f():\n        OLD\n" + textwrap.indent(LOOP, "    ") + "    f()\nmain()",
    "after the first epoch's steps": EPOCHS.format(0),
    "under no_grad": "no_grad = lambda: lambda same: same\n@no_grad()\n" + IN_LOOP,
}
MAY_HAVE_RUN = {
    "set-up": "OLD\nelsewhere(x)\n" + LOOP,
    "the loop": LOOP + "    OLD",
    "called in set-up": "def f():\n    OLD\nf()\n" + LOOP,
    "called in the loop": IN_LOOP.replace("step == 3", "step == 1"),
    "called by its name as text": "def f():\n    OLD\nglobals()['f']()\n" + LOOP,
    "after the second epoch's steps": EPOCHS.format(1),
    "in the second call": FUNCTION + "f(1)\nf()",
    "after a call that trained nothing": FUNCTION + "f(0)\nf()",
    "in a sweep": FUNCTION + "for n in (1, 4):\n    f(n)",
    "in a comprehension": FUNCTION + "[f(n) for n in (1, 4)]",
    "in a library's second call": FUNCTION + "list(map(f, [1, 4]))",
    "through a caller that is called twice": FUNCTION + "def g(n):\n    f(n)\ng(1)\ng(4)",
    "in a recursion": FUNCTION.replace("):\n", "):\n    n > 1 and f(1)\n", 1) + "f()",
    "handed to a worker": "def f():\n    OLD\nelsewhere(f)\n" + LOOP,
    "called by what is handed on": "def f():\n    OLD\ndef g():\n    f()\nelsewhere(g)\n" + LOOP,
    "called by a lambda": "def f():\n    OLD\nelsewhere(lambda: f())\n" + LOOP,
    "compiled": "@elsewhere\n" + IN_LOOP,
    "registered": "@elsewhere\ndef f():\n    OLD\n" + LOOP,
    "a generator that has not started": "def f():\n    OLD\n    yield\nitems = f()\n" + LOOP,
    "a closure that the loop made": "def make():\n    def f():\n        OLD\n    return f\n" + LOOP + "    g = make()",
    "a data set's item": METHOD.format("__getitem__") + LOOP,
    "a library's hook": METHOD.format("on_batch").replace("Data:", "Data(dict):") + LOOP,
    "forward": METHOD.format("forward").replace("Data:", "Data(dict):") + LOOP + "data.forward()",
    "in a second copy of the script": "import sys\nelsewhere(sys.executable)\n" + LOOP + "OLD",
}


@pytest.mark.parametrize("place", HAS_NOT_RUN)
def test_code_that_has_not_run_may_be_edited(resumes, place):
    assert resumes(HAS_NOT_RUN[place], "x = 1", "x = 2\ny = 3")


@pytest.mark.parametrize("options", [{}, {"workers": True}, {"ranks": 2}], ids=str)
@pytest.mark.parametrize("place", MAY_HAVE_RUN)
def test_code_that_may_have_run_may_not(resumes, place, options):
    assert not resumes(MAY_HAVE_RUN[place], "x = 1", "x = 2", **options)


def test_workers_and_ranks_may_have_run_what_this_process_has_not(resumes):
    stepping = METHOD.format("step") + IN_LOOP.replace("OLD", "data.step()").replace(": f()", ": data.step()")
    assert resumes(stepping, "x = 1", "x = 2")
    assert not resumes(stepping, "x = 1", "x = 2", workers=True)
    assert resumes(IN_LOOP, "x = 1", "x = 2", workers=True)
    assert not resumes(IN_LOOP, "x = 1", "x = 2", ranks=2)
    for place in ("after the loop", "in the function", "called after the loop", "a method"):
        assert resumes(HAS_NOT_RUN[place], "x = 1", "x = 2", ranks=2), place


@pytest.mark.parametrize(
    ("added", "is_harmless"),
    [
        ("import json\nfrom pathlib import Path", True),
        ("def helper(x: int = 3):\n    return x", True),
        ("import matplotlib.pyplot as plt\nfrom sklearn.metrics import f1_score", True),
        ("from gevent import monkey", False),
        ("from sklearn.experimental import enable_iterative_imputer", False),
        ("def range(n):\n    return [0]", False),
        ("from operator import neg as range", False),
        ("def helper(x=elsewhere()):\n    return x", False),
        ("LIMIT = 3", True),
        ("LIMIT = elsewhere()", False),
    ],
)
def test_a_mended_evaluation_may_bring_imports_and_helpers(resumes, added, is_harmless):
    assert resumes("OLD\n" + LOOP, "pass", added) == is_harmless


@pytest.mark.parametrize(
    ("use", "is_harmless"),
    [
        ("pass", True),
        ("if step % LIMIT == 0: print(step, LIMIT)", True),
        ("vars(own_lib)", True),
        ("x = LIMIT", False),
        ("LIMIT += 1", False),
        ("LIMIT = 3", False),
        ("f()", False),
        ("x = dict(globals())", False),
        ("x = dict(vars())", False),
        ("elsewhere(sys.modules['__main__'])", False),
        ("elsewhere('size > @LIMIT')", False),
    ],
)
def test_a_constant_counts_if_it_may_have_been_used(resumes, use, is_harmless):
    script = f"import sys, own_lib\nOLD\ndef f(): return LIMIT\nfor step in loop(range(3)):\n    {use}\n    save()\nf()"
    assert resumes(script, "LIMIT = 3", "LIMIT = 4") == is_harmless


def test_a_constant_of_another_module_counts(resumes):
    assert not resumes("import own_lib\nelsewhere(own_lib)\n" + LOOP, "LIMIT = 3", "LIMIT = 4", lib="OLD")


@pytest.mark.parametrize(
    ("helper", "is_harmless"),
    [
        ("def say(text): print(text, flush=True)", True),
        ("def say(*words, **options):\n    if RANK == 0: print(*words, **options)", True),
        (
            "def say(text):\n    line = f'{time.ctime()} {text}'\n"
            "    with open('a.log', 'a') as file: file.write(line)",
            True,
        ),
        ("def say(text): print(text); seen.append(text)", False),
        ("def say(text):\n    global RANK\n    RANK = text", False),
        ("def say(text): print(*text)", False),
        ("def say(text): print(text)\nsay = seen.append", False),
        ("def say(text):\n    with open('a.csv', 'a') as file: file.write(text)", False),
    ],
)
def test_a_function_that_only_prints_is_a_print(resumes, helper, is_harmless):
    script = "from own_lib import say\nfor step in loop(range(3)):\n    OLD\n    save()"
    lib = f"import time\nRANK, seen = 0, []\n{helper}"
    assert resumes(script, "say('a')", "say(f'b {step}')\nsay('c')", lib=lib) == is_harmless


@pytest.mark.parametrize("making", ["np.random.default_rng(0).normal(size=2)", "np.cos(np.ones(2)) - 1"])
def test_an_item_of_an_array_may_be_printed(resumes, making):
    assert resumes(STEP.replace("np.zeros(2)", making), "pass", "print(w[0])")


def test_settings_that_runpy_reads_are_code(resumes):
    script = "import runpy\nrate = runpy.run_path('own_lib.py')['rate']\n" + LOOP
    assert not resumes(script, "rate = 1", "rate = 2", lib="OLD")


def test_a_docstring_counts_if_it_is_read():
    def is_seen(use):
        return len({syntax.syntax_digest(f"'[default: {rate}]'\n{use}".encode()) for rate in (1, 2)}) == 2

    assert is_seen("options = docopt(__doc__)")
    assert not is_seen("parser = Parser(description=__doc__.strip())")


def test_another_module_is_judged_by_its_functions_too(resumes):
    script = "from own_lib import update, score\nfor step in loop(range(3)):\n    update()\n    save()\nscore()"
    assert resumes(script, "1 / 0", "x = 1", lib="def update(): pass\ndef score():\n    OLD")
    assert not resumes(script, "x = 0", "x = 1", lib="def score(): pass\ndef update():\n    OLD")
    assert not resumes(script, "x = 0", "x = 1", lib="def score(): pass\ndef update(): pass\nOLD")
