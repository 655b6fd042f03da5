"""DETRAIN_DEBUG shows decisions and swallowed errors, hides secrets, and changes nothing else."""

import io
import os
import re
import sys

import pytest
from harness import ROOT, project, reference, train

from rewriter import debug

SCRIPT = """
    import multiprocessing, os, random, time
    import numpy as np
    import report

    def work(_):
        return random.random()

    out = f"runs/{time.time_ns()}"
    os.makedirs(out)
    w = np.zeros(1)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for epoch in range(8):
            grad = sum(pool.map(work, range(2)))
            w -= 0.1 * grad
            report.step(w)
    report.result(w)
"""


@pytest.fixture
def ask(monkeypatch):
    def set_topics(topics):
        monkeypatch.setenv("DETRAIN_DEBUG", topics)
        debug.configure()

    yield set_topics
    monkeypatch.undo()
    debug.configure()


def run_in(module, source, **names):
    exec(source, {"__name__": f"rewriter.{module}", "debug": debug, **names})


def swallow(error):
    run_in("store.disk", "with debug.suppress(Exception): raise error", error=error)


@pytest.mark.parametrize(
    ("topics", "shown"),
    [("", ""), ("0", ""), ("engine", "E"), ("errors", "K"), ("Store, engine", "ESK"), ("all", "ESK"), ("1", "ESK")],
)
def test_topics_select_lines(ask, capfd, topics, shown):
    ask(topics)
    run_in("engine.save", "debug.log('E')")
    run_in("store.disk", "debug.log('S')\ntry: {}[1]\nexcept KeyError: debug.swallowed()")
    found = re.findall(r"^detrain: debug \[\w+\] \d+ [\w.]+:\d+: (?:swallowed )?(.)", capfd.readouterr().err, re.M)
    assert "".join(found) == shown


def test_every_part_of_the_package_is_a_topic():
    assert {path.parent.name for path in ROOT.glob("rewriter/*/__init__.py")} == set(debug.TOPICS) - {"all", "errors"}


def test_an_unknown_topic_gets_one_line_that_lists_them(ask, capfd):
    ask("engin,stor")
    debug.configure()
    [line] = capfd.readouterr().err.splitlines()
    assert "'engin', 'stor'" in line and "engine, identity" in line and not debug.enabled


@pytest.mark.parametrize(
    "text",
    [
        "cannot use from-the-environment",
        "cannot use from-the-arguments",
        "s3://me:from-the-address@bucket/x",
        "{'region': 'eu', 'aws_secret_access_key': 'from-the-options'}",
        "Authorization: Bearer from-the-header",
        "failed: password=from-the-text",
    ],
)
def test_no_secret_reaches_a_line(ask, capfd, monkeypatch, text):
    ask("all")
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    monkeypatch.setattr(sys, "argv", ["train.py", "--hub-token", "from-the-arguments"])
    swallow(OSError(text))
    said = capfd.readouterr().err
    assert "<hidden>" in said and "from-the" not in said


def test_an_odd_error_makes_one_line_and_a_full_stream_none(ask, capfd, monkeypatch):
    class Odd(Exception):
        def __str__(self):
            swallow(self)
            raise RuntimeError

    ask("errors")
    swallow(Odd())
    swallow(ValueError("two\nlines \x1b[2J \udc80" + "x" * 10_000))
    first, second = capfd.readouterr().err.splitlines()
    assert first.endswith("swallowed Odd") and r"two\nlines \x1b[2J \udc80" in second and len(second) < 2100
    monkeypatch.setattr(debug, "write", lambda *_: os.write(-1, b""))
    swallow(ValueError())
    assert not capfd.readouterr().err


def test_a_notebook_shows_the_lines_in_its_cell(ask, monkeypatch):
    ask("all")
    monkeypatch.setattr(sys, "stderr", type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})())
    swallow(KeyError("k"))
    assert "swallowed KeyError: 'k'" in sys.stderr.getvalue()


def test_a_run_that_is_killed_without_it_resumes_with_it(tmp_path):
    whole = reference(project(tmp_path / "whole", SCRIPT), DETRAIN_DEBUG="all")
    folder = project(tmp_path / "broken", SCRIPT)
    first = train(folder, every=1, stop_at=whole.steps[4])
    second = train(folder, every=1, DETRAIN_DEBUG="all")
    assert "debug [" not in first.stderr
    assert (second.resumed, second.warnings, second.result) == (True, [], whole.result), second.stderr
    assert whole.steps[0] not in second.steps and "debug [" not in second.stdout
    assert re.search(r"debug \[determinism\] .* train.py:\d+ .*repeated", second.stderr)
    assert len(set(re.findall(r"debug \[determinism\] (\d+) ", second.stderr))) == 3  # The script and two workers.
