import pytest
from harness import assert_resumes

pytestmark = pytest.mark.slow

SCRIPT = """
import random
import datasets, numpy as np, report

table, w = datasets.Dataset.from_dict({"v": list(range(8))}), np.zeros(1)
for epoch in range(2):
    stream = table.to_iterable_dataset(1).map(lambda row: {"v": row["v"] + random.random()})
    for row in stream.shuffle(epoch, buffer_size=3, max_buffer_input_shards=1):
        grad = w - row["v"] + NOISE
        w -= 0.1 * grad
        report.step(w)
    table = table.select(range(1, len(table)))
report.result(w, list(table["v"]))
"""


def test_a_stream_is_replayed_and_a_table_from_the_loop_is_saved(tmp_path):
    assert_resumes(tmp_path, SCRIPT.replace("NOISE", "np.random.rand()"), (13,), HF_HOME=tmp_path / "home")


def test_a_buffer_that_a_replay_fills_otherwise_is_noticed(tmp_path):
    script = SCRIPT.replace("NOISE", "random.random()")
    _, runs = assert_resumes(tmp_path, script, (11,), every=6, how="term", redo=8, warns=True, HF_HOME=tmp_path / "hf")
    assert "[fallback]" in runs[-1].warnings[0]
