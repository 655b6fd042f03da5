"""The cache of what is worked out from source saves time, and changes no verdict."""

import json

import pytest
import xxhash
from harness import project, runs, train

from rewriter.identity.edits.syntax import syntax_digest

SCRIPT = """
import numpy as np
import report
import stages

w = np.zeros(2)
for step in range(6):
    w -= 0.1 * (w - stages.used(step))
    if step == 3:
        w += stages.late()
    report.step(w)
report.result(w)
"""
STAGES = "def used(step):\n    return step + 1\n\ndef late():\n    return 5\n" + "".join(
    f"\ndef unused{number}(values):\n    return [value * {number} for value in values]\n" for number in range(150)
)
HIT = "taken from the cache"


@pytest.fixture
def folder(tmp_path):
    (project(tmp_path, SCRIPT) / "stages.py").write_text(STAGES)
    return tmp_path


def run(folder, **options):
    return train(folder, **{"every": 2, "DETRAIN_DEBUG": "process", "PYTHONDONTWRITEBYTECODE": 1, **options})


def code_of(run):
    identity = json.loads((run / "run.json").read_text())["record"]["identity"]
    return identity["code"], identity["executed"]


def entry_of(folder):
    (entry,) = (folder / ".detrain" / "cache").iterdir()
    return entry


def test_a_later_start_records_the_same_without_analysing(folder):
    first = run(folder)
    written = entry_of(folder).stat().st_mtime_ns
    assert HIT not in first.stderr and HIT in run(folder).stderr
    assert entry_of(folder).stat().st_mtime_ns == written
    for spoil in (lambda entry: entry.write_bytes(entry.read_bytes()[:-1]), lambda entry: entry.chmod(0o666)):
        spoil(entry_of(folder))
        assert HIT not in run(folder).stderr
    records = list(map(code_of, runs(folder)))
    assert records == [records[0]] * 4 and "stages.py" in records[0][1]["digests"]


@pytest.mark.parametrize(
    ("stop", "edit", "resumes"),
    [(2, ("step + 1", "step + 2"), False), (2, ("return 5", "return 6"), True), (4, ("return 5", "return 6"), False)],
)
def test_an_edit_is_judged_by_its_bytes_and_by_how_far_the_run_came(folder, stop, edit, resumes):
    whole = run(folder)
    run(folder, stop_at=whole.steps[stop - 1], how="term")
    (folder / "stages.py").write_text(STAGES.replace(*edit))
    edited = run(folder)
    assert edited.resumed == resumes
    assert edited.result == run(folder, DETRAIN_DISABLE=1).result != whole.result


def test_it_holds_no_quick_hash_of_a_file_with_a_secret(folder):
    source = f'password = "hunter2"\n{STAGES}'.encode()
    (folder / "stages.py").write_bytes(source)
    whole = run(folder)
    assert HIT in run(folder, stop_at=whole.steps[3], how="term").stderr
    assert all(each.startswith("scrypt:") for each in code_of(runs(folder)[-1])[0]["stages.py"])
    stored = entry_of(folder).read_bytes()
    assert not any(
        each in stored for each in (b"hunter2", xxhash.xxh3_128_digest(source), syntax_digest(source).encode())
    )
    (folder / "stages.py").write_bytes(source.replace(b"step + 1", b"step + 2"))
    assert not run(folder).resumed
