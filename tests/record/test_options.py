import json
import subprocess
import sys

import harness
import pytest
from diagnosing import LOOP, RUN, TENSORFLOW, TORCH, plain

from rewriter.errors import DetrainError
from rewriter.record.profiling import ProfileSchedule, parse_schedule

# TensorBoard's own readers, which check every checksum. Its marker module keeps it from loading TensorFlow.
READER = """
import json, sys, types
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
found = {tag: [[one.step, one.value] for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
for tag in events.Tags()["tensors"]:
    found[tag] = [[one.step, one.tensor_proto.string_val[0].decode()] for one in events.Tensors(tag)]
print(json.dumps(found))
"""
WRITES = """
import rewriter.runtime as detrain
import random, report
board = detrain.tensorboard_writer()
board.add_text("settings", "lr é 0.1", 0)
w, lr = 0.0, 0.1
for epoch in range(4):
    board.add_scalar("begun", epoch, epoch)
    for batch in range(3):
        grad = w - random.random()
        w -= lr * grad
        detrain.tensorboard_writer().add_scalars("mine", {"w": w, "huge": 1e300})
        report.step(w)
    score = w * 2
    board.add_scalar("score", score, epoch * 1000)
board.close()
report.result(w)
"""


def logs_of(folder):
    (logs,) = folder.glob(".detrain/runs/*/logs")
    return logs


def board_of(folder):
    return json.loads(
        subprocess.run([sys.executable, "-c", READER, logs_of(folder)], check=True, capture_output=True).stdout
    )


def without_times(board):
    return {tag: points for tag, points in board.items() if not tag.startswith("detrain/")}


def test_the_curves_of_a_resumed_run_are_those_of_an_unbroken_one(tmp_path):
    whole, _ = harness.assert_resumes(tmp_path, WRITES, kills=(4, 8, 11), every=2, DETRAIN_TENSORBOARD=1)
    unbroken, broken = board_of(tmp_path / "whole"), board_of(tmp_path / "broken")
    assert without_times(broken) == without_times(unbroken)
    assert [step for step, _ in broken["detrain/step_seconds"]] == list(range(1, 13))
    assert [step for step, _ in broken["detrain/checkpoint_pause_seconds"]][:5] == [2, 4, 6, 8, 10]
    assert unbroken["detrain/checkpoint_write_seconds"][0][0] == 2
    assert broken["loop/w"] == broken["mine/w"] and broken["mine/huge"][0] == [1, float("inf")]
    assert broken["loop/epoch"] == [[1, 0], [4, 1], [7, 2], [10, 3]]
    assert broken["settings"] == [[0, "lr é 0.1"]] and [step for step, _ in broken["score"]] == [0, 1000, 2000, 3000]
    assert harness.train(harness.project(tmp_path / "off", WRITES)).result == whole.result


def test_both_are_off_by_default(tmp_path):
    harness.reference(harness.project(tmp_path, LOOP))
    assert not list(tmp_path.glob(".detrain/runs/*/logs"))


def with_and_without(tmp_path, script, schedule, *stops):
    """Run with both options on, stopped at these steps and resumed, and compare with a run that has both off."""
    whole = harness.reference(plain(tmp_path / "off", script), command=RUN)
    folder = plain(tmp_path / "on", script)
    options = {"command": RUN, "every": 3, "DETRAIN_TENSORBOARD": 1, "DETRAIN_PROFILE": schedule, "how": "term"}
    runs = [harness.train(folder, stop_at=stop and whole.steps[stop - 1], **options) for stop in (*stops, None)]
    assert not any(run.warnings for run in runs)
    assert ([step for run in runs for step in run.steps], runs[-1].result) == (whole.steps, whole.result)
    assert [step for step, _ in board_of(folder)["loop/loss"]] == list(range(1, 13))
    return logs_of(folder)


@pytest.mark.slow
def test_pytorch(tmp_path):
    logs, steps = with_and_without(tmp_path, TORCH, "wait=1,warmup=1,active=2,repeat=1", 7), {}
    for path in logs.glob("*.pt.trace.json"):
        names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
        assert names.count("aten::addmm") == 4, "two layers, in each of two steps"
        steps[path.name] = sorted(name for name in names if name.startswith("ProfilerStep"))
    assert steps == {
        "rank0.step3.pt.trace.json": ["ProfilerStep#3", "ProfilerStep#4"],
        "rank0.step10.pt.trace.json": ["ProfilerStep#10", "ProfilerStep#11"],
    }


@pytest.mark.slow
def test_tensorflow(tmp_path):
    profiles = sorted(with_and_without(tmp_path, TENSORFLOW, "wait=0,active=2").glob("plugins/profile/*/*.xplane.pb"))
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    found = []
    for path in profiles:
        planes = xplane_pb2.XSpace.FromString(path.read_bytes()).planes
        events = [(plane, event) for plane in planes for line in plane.lines for event in line.events]
        stats = [(plane.stat_metadata[stat.metadata_id].name, stat) for plane, event in events for stat in event.stats]
        found.append(sorted(stat.int64_value or stat.uint64_value for name, stat in stats if name == "step_num"))
    assert found == [[2, 3]]


@pytest.mark.parametrize(
    ("text", "phases"),
    [
        ("1", ".-###......"),
        ("wait=0 warmup=0 active=2 repeat=2", "####......."),
        ("wait=2,active=1,repeat=0", "..-#..-#..-"),
    ],
)
def test_the_schedule(text, phases):
    signs = {"wait": ".", "warmup": "-", "active": "#"}
    assert "".join(signs[parse_schedule(text).phase(done)] for done in range(11)) == phases


def test_a_bad_schedule_is_refused():
    assert parse_schedule("off") is None and parse_schedule("on") == ProfileSchedule()
    for text in ("soon", "active=0", "wait=-1", "skip=2"):
        with pytest.raises(DetrainError, match="is not a schedule"):
            parse_schedule(text)


def test_a_profile_of_a_script_with_no_framework_warns_once(tmp_path):
    outcome = harness.train(harness.project(tmp_path, LOOP), DETRAIN_PROFILE=1)
    (warning,) = outcome.warnings
    assert outcome.status == 0 and "neither PyTorch nor TensorFlow" in warning
