import json

import harness
import pytest
from diagnosing import LOOP, NUMPY, TENSORFLOW, TORCH, assert_refused, command, contents, line_of, plain, write


def loops_of(folder):
    body = json.loads((folder / ".detrain/trace/loops.json").read_text())
    assert (body["version"], body["script"]) == (1, str(folder / "train.py"))
    return [(loop["role"], loop["kind"], loop["line"]) for loop in body["loops"]]


def slices_of(path):
    """Check the file against the Trace Event Format, and give each slice the names of those around it."""
    events = json.loads(path.read_text())["traceEvents"]
    named = {event["tid"] for event in events if event["ph"] == "M" and event["name"] == "thread_name"}
    slices, open_slices = [event for event in events if event["ph"] != "M"], {}
    for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
        assert event["ph"] == "X" and event["tid"] in named and event["pid"] == 1 and event["name"]
        assert type(event["ts"]) is type(event["dur"]) is int and event["ts"] >= 0 and event["dur"] >= 0
        stack = open_slices.setdefault(event["tid"], [])
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        assert not stack or event["ts"] + event["dur"] <= stack[-1]["ts"] + stack[-1]["dur"], "slices overlap"
        event["inside"] = [outer["name"] for outer in stack]
        stack.append(event)
    return slices


def row(outcome, title):
    return next(line for line in outcome.stdout.splitlines() if line.startswith(title))


@pytest.mark.slow
def test_pytorch(tmp_path):
    folder = plain(tmp_path, TORCH)
    script = write(folder, {"last.pt": "the user's model"}) / "train.py"
    options = ["--steps", "6", "--ops", "--opaque", "torch.nn.Dropout", "--call", "torch.nn.functional.cross_entropy"]
    outcome = command(folder, "trace", *options, "train.py")
    assert outcome.status == 0, outcome.stderr
    assert loops_of(folder) == [
        ("epoch", "for", line_of(script, "for epoch")),
        ("step", "for", line_of(script, "for x")),
    ]
    assert "DataLoader over TensorDataset, 4 batches of 8, shuffled" in row(outcome, "loader")
    assert row(outcome, "update").split()[1:] == [f"train.py:{line_of(script, 'optimizer.step')}", "12", "SGD.step"]
    assert (folder / "last.pt").read_text() == "the user's model"

    slices = slices_of(folder / ".detrain/trace/trace.json")
    first = {event["name"]: event for event in reversed(slices)}
    assert sum(event["name"].startswith("step ") for event in slices) == 6
    assert first["aten.addmm"]["inside"] == ["Net", "Block", "Linear"]
    assert "Dropout" in first and not any("Dropout" in event["inside"] for event in slices)
    assert first["Block"]["args"]["defaults"] == {"gain": "1.0"}
    assert first["SGD()"]["args"]["arguments"]["defaults"].startswith("{lr: 0.1")
    loss = first["torch.nn.functional.cross_entropy"]["args"]
    assert loss["site"] == f"{script}:{line_of(script, 'loss =')}"
    assert loss["arguments"] == {"input": "float32[8, 3]", "target": "int64[8]"}
    assert (loss["defaults"]["reduction"], loss["result"], len(loss["digest"])) == ("'mean'", "float32[]", 16)


@pytest.mark.slow
def test_tensorflow(tmp_path):
    folder = plain(tmp_path, TENSORFLOW)
    script = folder / "train.py"
    outcome = command(folder, "trace", "--steps", "5", "--ops", "train.py")
    assert outcome.status == 0, outcome.stderr
    assert [loop[2] for loop in loops_of(folder)] == [line_of(script, "for epoch"), line_of(script, "for batch")]
    assert "tf.data.Dataset, 4 batches" in row(outcome, "loader")
    assert row(outcome, "update").split()[1:3] == [f"train.py:{line_of(script, 'apply_gradients')}", "5"]
    products = [event for event in slices_of(folder / ".detrain/trace/trace.json") if event["name"] == "MatMul"]
    assert (products[0]["inside"], products[0]["args"]["result"]) == (["Sequential", "Dense"], "float32[8, 8]")
    assert sorted(path.name for path in folder.iterdir()) == [".detrain", "train.py"]


@pytest.mark.slow
def test_keras_fit_is_the_step_loop(tmp_path):
    folder = plain(tmp_path, "fixtures/scripts/diagnose/keras_folds.py")
    script = folder / "train.py"
    outcome = command(folder, "trace", "--steps", "8", "train.py")
    assert loops_of(folder) == [
        ("epoch", "for", line_of(script, "for fold")),
        ("step", "call", line_of(script, ".fit(")),
    ]
    assert row(outcome, "update").split()[2:] == ["8", "SGD.apply"]


def test_two_traces_have_the_same_digests(tmp_path):
    folder, digests = plain(tmp_path, NUMPY), []
    for name in ("one.json", "two.json"):
        assert command(folder, "trace", "--call", "numpy.random.permutation", "--output", name, "train.py").status == 0
        digests.append([event["args"]["digest"] for event in slices_of(folder / name) if event["cat"] == "call"])
    assert digests[0] == digests[1] and len(set(digests[0])) == 2
    assert [loop[2] for loop in loops_of(folder)][1:] == [line_of(folder / "train.py", "for batch")]


def test_what_the_source_hides_is_instrumented_and_run_from_the_trace(tmp_path):
    rules = "def sgd(box, lr, grad):\n    box.weight -= lr * grad\n"
    script = """\
        import importlib, random, types, report
        rule = getattr(importlib.import_module("".join(["ru", "les"])), "s" + "gd")
        box = types.SimpleNamespace(weight=0.0)
        for step in range(12):
            rule(box, 0.1, random.random())
            report.step(box.weight)
        report.result(box.weight)
        """
    folder = write(tmp_path, {"train.py": script, "rules.py": rules})
    assert command(folder, "instrument", "train.py").status == 2
    assert command(folder, "trace", "train.py").status == 0
    whole = command(folder, "run", "--from-trace", "train.py")
    assert command(folder, "instrument", "train.py", "--from-trace").status == 0
    harness.train(folder, every=1, stop_at=whole.steps[6])
    resumed = harness.train(folder, every=1)
    assert resumed.resumed and resumed.result == whole.result


def test_enable_trace_reports_on_standard_error_and_opens_no_run(tmp_path):
    folder = harness.project(tmp_path, LOOP.replace("range(8)", "range(10**9)"))
    outcome = harness.train(folder, ENABLE_TRACE=1)
    assert (outcome.status, outcome.stdout) == (0, "")
    assert f"train.py:{line_of(folder / 'train.py', 'w -= lr')}" in outcome.stderr
    assert loops_of(folder) == [("step", "for", line_of(folder / "train.py", "for step"))]
    assert not (folder / ".detrain/runs").exists()


def test_a_script_that_never_trains_is_stopped_in_time(tmp_path):
    folder = plain(tmp_path, "import time\nwhile True:\n    time.sleep(0.01)\n")
    outcome = command(folder, "trace", "--seconds", "0.5", "--call", "nowhere.nothing", "train.py")
    assert outcome.status == 0 and "no update of any weights was seen" in outcome.stdout
    assert "stopped after 0.5 s" in outcome.stderr and "never defined or imported nowhere.nothing" in outcome.stderr


def test_a_failure_is_shown_with_what_was_seen_before_it(tmp_path):
    folder = plain(tmp_path, LOOP + "raise OSError('the disk is on fire')\n")
    outcome = command(folder, "trace", "train.py")
    assert_refused(outcome, "the disk is on fire")
    assert "step loop" in outcome.stdout and "rewriter" not in outcome.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--call", "dropout", "train.py"], "not a dotted name"),
        (["--steps", "0", "train.py"], "above 0"),
        (["--output", "train.py", "train.py"], "name a .json file"),
        (["--", "sh", "job.sh"], "takes no launcher"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, words, message):
    before = contents(plain(tmp_path, LOOP))
    assert_refused(command(tmp_path, "trace", *words), message)
    assert contents(tmp_path) == before
