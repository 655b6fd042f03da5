import json
import math
import sys
from importlib.machinery import SourceFileLoader

import pytest
from diagnosing import line_of, write

from rewriter.diagnose import Tracer
from rewriter.errors import DetrainError

SHAPES = """
def area(width, height=2):
    return width * height

class Box:
    def volume(self, depth):
        return area(3) * depth

    @classmethod
    def make(cls):
        return cls()

    @staticmethod
    def unit(size=1):
        return size

class Crate(Box):
    pass
"""


def traced(tmp_path, script, tracer, *args, **files):
    write(tmp_path, {"train.py": script, "shapes.py": SHAPES, **{f"{name}.py": text for name, text in files.items()}})
    return tracer.run(tmp_path / "train.py", *args)


def process_state():
    return sys.argv[:], sys.path[:], sys.modules["__main__"], dict(vars(SourceFileLoader)), math.sqrt, json.dumps


def test_it_runs_a_script_with_arguments_and_globals(tmp_path):
    before = process_state()
    script = "import sys\ntotal = base + int(sys.argv[1])\nname = __name__\nsys.exit(0)\n"
    names, trace = traced(tmp_path, script, Tracer(), ["2"], {"base": 40})
    assert (names["total"], names["name"], trace.calls) == (42, "__main__", [])
    assert process_state() == before


def test_a_call_has_its_site_arguments_defaults_time_and_result(tmp_path):
    script = "from shapes import Box, area\narea(5)\narea(width=5, height=2)\nBox().volume(4)\n"
    _, trace = traced(tmp_path, script, Tracer(["shapes.area", "shapes.Box.volume"]))
    first, second, volume, inner = trace.calls
    assert (first.name, first.file, first.line) == ("shapes.area", str(tmp_path / "train.py"), 2)
    assert (first.arguments, first.defaults, first.result) == ({"width": "5"}, {"height": "2"}, "10")
    assert (second.arguments, second.defaults) == ({"width": "5", "height": "2"}, {})
    assert first.digest == second.digest != inner.digest
    assert inner.parent is volume and inner.file == str(tmp_path / "shapes.py")
    assert volume.start <= inner.start < inner.start + inner.seconds <= volume.start + volume.seconds


def test_class_and_static_methods_stay_what_they_are(tmp_path):
    script = "from shapes import Box, Crate\nmade = type(Crate.make()).__name__\nunits = Box.unit(), Crate().unit(3)\n"
    names, trace = traced(tmp_path, script, Tracer(["shapes.Box.make", "shapes.Box.unit"]))
    assert (names["made"], names["units"]) == ("Crate", (1, 3))
    assert [call.arguments for call in trace.calls] == [{"cls": "Crate"}, {}, {"size": "3"}]
    assert isinstance(vars(names["Box"])["make"], classmethod) and not hasattr(names["Box"].unit, "__wrapped__")


def test_the_scripts_own_definitions_can_be_watched(tmp_path):
    script = "class Net:\n    def forward(self, x):\n        return x + 1\nNet().forward(1)\n"
    _, trace = traced(tmp_path, script, Tracer(["train.Net.forward", "__main__.Net", "train.Missing.forward"]))
    assert [call.name for call in trace.calls] == ["__main__.Net", "train.Net.forward"]
    assert trace.never_found == ["train.Missing.forward"]


def test_callbacks_replace_arguments_and_results(tmp_path):
    def before(call):
        call.args[0] *= 10
        call.kwargs["height"] = 3

    def after(call):
        call.result = None if call.result > 50 else call.result + 1

    tracer = Tracer().watch("shapes.area", before=before, after=after)
    names, _ = traced(tmp_path, "from shapes import area\nresults = area(1), area(2)\n", tracer)
    assert names["results"] == (31, None)


def test_names_imported_before_and_during_the_trace_are_patched_and_put_back(tmp_path, monkeypatch):
    early = type(sys)("early")
    early.root = math.sqrt
    monkeypatch.setitem(sys.modules, "early", early)
    script = "import early\nfrom math import sqrt as late\nkept = [late]\nearly.root(4), late(9)\n"
    names, trace = traced(tmp_path, script, Tracer([math.sqrt]))
    assert [call.result for call in trace.calls] == ["2.0", "3.0"]
    assert early.root is names["late"] is math.sqrt and not hasattr(math.sqrt, "__wrapped__")
    assert names["kept"][0](16) == 4 and len(trace.calls) == 2


@pytest.mark.parametrize("failure", ["math.sqrt(-1)", "raise KeyboardInterrupt", "raise SystemExit(3)"])
def test_every_patch_is_undone_after_an_exception(tmp_path, failure):
    before, tracer = process_state(), Tracer(["math.sqrt", "json.dumps", "json.JSONEncoder.encode"])
    with pytest.raises((ValueError, KeyboardInterrupt, SystemExit)):
        traced(tmp_path, f"import math, shapes\nmath.sqrt(1)\n{failure}\n", tracer)
    assert process_state() == before and "shapes" not in sys.modules
    assert not hasattr(json.JSONEncoder.encode, "__wrapped__")
    assert [call.error for call in tracer.trace.calls] == ([None, "ValueError"] if "sqrt" in failure else [None])


def test_it_watches_a_block_of_the_callers_own():
    with Tracer([json.dumps]) as tracer:
        json.dumps([1])
        with pytest.raises(DetrainError, match="open already"):
            Tracer().__enter__()
        json.dumps([2])
    json.dumps([3])
    assert [(call.file, call.result) for call in tracer.trace.calls] == [(__file__, "'[1]'"), (__file__, "'[2]'")]


@pytest.mark.parametrize(
    ("name", "message"),
    [("area", "not a dotted name"), ("math.pi", "cannot be called"), ("builtins.str.upper", "built in")],
)
def test_what_cannot_be_watched_is_refused_and_nothing_stays_patched(tmp_path, name, message):
    before = process_state()
    with pytest.raises(DetrainError, match=message):
        traced(tmp_path, "pass\n", Tracer(["math.sqrt", name]))
    assert process_state() == before


def test_loops_are_found_behind_a_registry(tmp_path):
    learners = """\
        TABLE = {}
        class Layer:
            weight = 1.0
            def learn(self, lr, grad):
                self.weight = self.weight - lr * grad
        def one_pass(layers):
            done = 0
            while done < 3:
                done += 1
                for layer in layers:
                    layer.learn(0.1, 1.0)
        TABLE["".join(["s", "gd"])] = one_pass
        """
    script = """\
        import learners
        layers = [learners.Layer() for _ in range(4)]
        for warm in range(100):
            pass
        for epoch in range(1000):
            learners.TABLE["sgd"](layers)
        """
    names, trace = traced(tmp_path, script, Tracer(steps=7), learners=learners)
    assert [(loop.role, loop.kind, loop.line, len(loop.spans)) for loop in trace.loops] == [
        ("epoch", "for", line_of(tmp_path / "train.py", "for epoch"), 3),
        ("step", "while", line_of(tmp_path / "learners.py", "while done"), 7),
    ]
    assert [(one.line, one.count) for one in trace.updates] == [(line_of(tmp_path / "learners.py", "lr * grad"), 28)]
    assert names["epoch"] == 2
