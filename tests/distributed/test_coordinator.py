"""Several ranks with no framework, so that each job takes well under a second."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import project, reference, train
from launchers import ENGINES, ranks

from rewriter import store

PLAIN = f"{ENGINES}/plain"
THREE = ranks(3)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(instrumented(tmp_path_factory.mktemp("whole")), command=THREE)


@pytest.fixture
def folder(tmp_path):
    return instrumented(tmp_path)


def instrumented(folder):
    return project(folder, PLAIN, "--loop", f"{folder / 'train.py'}:26")


def with_peers(folder, script, line):
    home = project(folder / "own", script, "--loop", f"{folder / 'own' / 'train.py'}:{line}")
    (home / "peers.py").write_bytes((folder / "peers.py").read_bytes())
    return home


def runs(folder):
    return store.list_runs(folder / ".detrain")


def saved_steps(checkpoint):
    return [checkpoint.describe(rank)[-1].meta["step"] for rank in range(checkpoint.ranks)]


def stopped(folder, step, **options):
    """Send SIGTERM to rank 1 alone, and return the step that was saved."""
    outcome = train(folder, command=THREE, FAULT=f"1 {step} SIGTERM", **options)
    assert outcome.status != 0 and not outcome.warnings, outcome.stderr
    assert saved_steps(runs(folder)[0].checkpoints()[0]) == [len(outcome.steps)] * 3
    return len(outcome.steps)


def assert_goes_on(folder, whole, step, **options):
    outcome = train(folder, command=THREE, **options)
    assert (outcome.status, outcome.steps, outcome.result) == (0, whole.steps[step:], whole.result), outcome.stderr
    return outcome


@pytest.mark.parametrize(("step", "every"), [(1, None), (6, None), (9, 5), (10, 5), (24, None)])
def test_sigterm_to_one_rank_saves_all_at_the_same_step(folder, whole, step, every):
    saved = stopped(folder, step, every=every, PACE=0.003)
    assert step <= saved <= -(-(step + 1) // 6) * 6  # At worst the end of an epoch that some rank did not prepare.
    assert_goes_on(folder, whole, saved, every=every)


def test_sigterm_to_every_rank_redoes_no_step(folder, whole):
    first = train(folder, command=THREE, stop_at=whole.steps[7], how="term-all")
    assert first.stderr.count("on a signal to stop") == 1
    assert_goes_on(folder, whole, len(first.steps))


def test_timed_saves_fall_on_the_same_step_although_the_ranks_keep_different_paces(folder, whole):
    train(folder, command=THREE, every="0.05s", PACE=0.01, FAULT="2 22 SIGKILL", DETRAIN_KEEP=9)
    checkpoints = runs(folder)[0].checkpoints()
    assert len(checkpoints) >= 2
    assert all(len(set(saved_steps(checkpoint))) == 1 for checkpoint in checkpoints)
    assert_goes_on(folder, whole, checkpoints[0].meta["step"])


@pytest.mark.parametrize("rank", [0, 2])
def test_the_others_do_not_wait_for_a_rank_that_was_killed(folder, whole, rank):
    assert train(folder, command=THREE, FAULT=f"{rank} 14 SIGKILL", PACE=0.01, timeout=20).status != 0
    assert_goes_on(folder, whole, runs(folder)[0].checkpoints()[0].meta["step"])


def test_a_checkpoint_that_lacks_a_rank_is_never_used(folder, whole):
    stopped(folder, 12)
    newest, before = runs(folder)[0].checkpoints()[:2]
    manifest = newest.path.with_name(store.names.manifest(newest.number, 2))
    manifest.rename(manifest.with_name(store.names.manifest(newest.number, 2, "pending")))
    assert_goes_on(folder, whole, before.meta["step"])


def test_another_number_of_ranks_is_told_and_loses_nothing(folder, whole):
    saved = stopped(folder, 8)
    other = train(folder, command=ranks(2))
    assert other.stderr.count("the number of ranks changed from 3 to 2") == 1 and len(other.steps) == 24
    named = train(folder, command=ranks(2), DETRAIN_RESUME=runs(folder)[1].folder)
    assert named.status != 0 and "has 3 ranks, not 2" in named.stderr and "Traceback" not in named.stderr
    assert_goes_on(folder, whole, saved)


SLOW_TO_SPEAK = """
import os, runpy, time
from rewriter import messages
from rewriter.engine import selection

say = messages.say
messages.say = lambda text: (time.sleep(0.5 * (os.environ["RANK"] == "0")), say(text))
if os.environ["BUG"]:
    selection.RunSelector._create = lambda self: 1 / 0
runpy.run_path("train.py", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("resume", "bug", "cause"), [("missing-run", "", "missing-run"), (None, "yes", "ZeroDivisionError")]
)
def test_a_rank_that_cannot_start_says_why_before_the_others_end_and_have_it_stopped(folder, resume, bug, cause):
    (folder / "slow.py").write_text(SLOW_TO_SPEAK)
    outcome = train(folder, command=(*THREE[:-1], "slow.py"), DETRAIN_RESUME=resume, BUG=bug, PYTHONHASHSEED=42)
    assert outcome.status != 0 and cause in outcome.stderr.splitlines()[0], outcome.stderr


def test_when_one_rank_cannot_resume_all_start_anew(folder):
    stopped(folder, 8)
    outcome = train(folder, command=THREE, FAULT="2 set-up data")
    assert "on rank 2, the contents of" in outcome.stderr
    assert (outcome.status, len(outcome.steps)) == (0, 24)
    assert [run.record["state"] for run in runs(folder)] == ["finished", "unfinished"]


def test_a_link_that_one_rank_rejected_is_used_by_none(folder, whole):
    stopped(folder, 8)
    run = runs(folder)[0]
    run.update(rejected=[run.checkpoints()[0].describe(2)[-1].id])
    assert_goes_on(folder, whole, 6)


def test_a_job_is_finished_only_when_every_rank_is(folder, whole):
    assert train(folder, command=THREE, FAULT="2 end raise").status != 0
    assert runs(folder)[0].record["state"] == "unfinished"
    assert_goes_on(folder, whole, 24)
    assert runs(folder)[0].record["state"] == "finished"
    assert not assert_goes_on(folder, whole, 0).resumed


def test_two_launches_of_one_command_never_mix(folder, whole):
    saved = stopped(folder, 8)
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda _: train(folder, command=THREE, PACE=0.05), range(2)))
    assert sorted(len(outcome.steps) for outcome in both) == [24 - saved, 24]
    assert [outcome.result for outcome in both] == [whole.result] * 2
    assert [run.record["state"] for run in runs(folder)] == ["finished"] * 2


def test_a_random_seed_is_drawn_once_for_the_job(folder):
    step = stopped(folder, 8, DETRAIN_SEED="random")
    rest = train(folder, command=THREE, DETRAIN_SEED="random")
    again = train(folder, command=THREE, DETRAIN_SEED=runs(folder)[0].record["seed"])
    assert (rest.steps, rest.result) == (again.steps[step:], again.result)


LONE = """
    import os, random, subprocess, sys
    import report
    weight = 0.0
    for step in range(6):
        weight -= 0.1 * random.random()
        report.step(weight)
    if "NEST" in os.environ and not sys.argv[1:] and os.environ["RANK"] == "0":
        subprocess.run([sys.executable, __file__, "inner"], check=True, timeout=20)
    report.result(weight)
"""


@pytest.fixture
def lone(tmp_path):
    return project(tmp_path, LONE, "--loop", f"{tmp_path / 'train.py'}:5")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_meets_nobody_warns_and_trains_on(lone, rank):
    rank_info = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "DETRAIN_RANK_TIMEOUT": "0.2"}
    outcome = train(lone, **rank_info)
    assert outcome.status == 0 and not runs(lone)
    assert len(outcome.warnings) == 1 and "did not find one another" in outcome.warnings[0]
    assert not list((lone / ".detrain").glob("ranks-*"))


def test_a_program_that_a_rank_starts_is_not_that_rank(lone):
    outcome = train(lone, command=ranks(2), NEST=1)
    assert outcome.status == 0 and not outcome.warnings, outcome.stderr
    assert sorted(run.record["ranks"] for run in runs(lone)) == [1, 2]


def test_a_bad_timeout_is_told_in_one_line(lone):
    outcome = train(lone, RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", DETRAIN_RANK_TIMEOUT="soon")
    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1) and "number of seconds" in outcome.stderr


UNEVEN = """
    import random, time
    import report
    from peers import RANK, total
    weight = 0.0
    for epoch in range(12):
        for batch in range(3 + 2 * RANK):
            weight -= 0.1 * random.random()
            time.sleep(0.005)
            report.step(weight)
        weight = total(weight) / 2
    report.result(weight)
"""


def test_ranks_with_uneven_inner_loops_save_between_epochs(folder):
    home = with_peers(folder, UNEVEN, line=7)
    options = {"command": ranks(2), "every": 4}
    whole = reference(home, warns=True, **options)
    assert "do not run the same iterations" in whole.warnings[0]
    train(home, stop_at=whole.steps[28], **options)
    rest = train(home, **options)
    assert rest.result == whole.result and 0 < len(rest.steps) <= 18
    assert rest.steps == whole.steps[-len(rest.steps) :]


FRAGILE = """
    import os, random
    import report
    import rewriter.runtime
    from peers import RANK, total
    class Counter:
        value = 0
    def load(counter, value):
        if RANK == 1 and value == 8:
            raise ValueError("this state cannot be written")
        counter.value = value
    rewriter.runtime.register(Counter, lambda counter: counter.value, load)
    counter, weight = Counter(), 0.0
    for epoch in range(3):
        for batch in range(5):
            weight -= 0.1 * total(random.random())
            counter.value += 1
            report.step(weight)
    report.result(weight, counter.value)
"""


def test_when_one_rank_fails_in_the_middle_of_a_restore_all_stop_and_then_fall_back(folder):
    home = with_peers(folder, FRAGILE, line=15)
    options = {"command": ranks(2), "every": 4}
    whole = reference(home, **options)
    train(home, stop_at=whole.steps[8], how="crash", **options)
    failed = train(home, **options)
    assert failed.status != 0 and not failed.steps and "on rank 1, the saved state" in failed.stderr
    rest = train(home, **options)
    assert (rest.steps, rest.result) == (whole.steps[5:], whole.result)


UNPREPARED = """
    import os, random, signal, time
    import report
    import rewriter.runtime
    from peers import RANK, total
    class Heavy:
        pass
    rewriter.runtime.register(Heavy, lambda _: time.sleep(0.1 * RANK), lambda *_: None)
    heavy, weight = Heavy(), 0.0
    for epoch in range(11):  # Every rank prepares the first few.
        total(0)
        if epoch == 9 and RANK == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
        for batch in range(5):
            weight -= 0.1 * total(random.random())
            report.step(weight)
"""


def test_an_epoch_that_one_rank_found_too_short_to_prepare_is_saved_by_all_at_its_end(folder):
    home = with_peers(folder, UNPREPARED, line=15)
    outcome = train(home, command=ranks(2), every=None)
    assert not outcome.warnings and len(outcome.steps) == 50, outcome.stderr
    assert saved_steps(runs(home)[0].checkpoints()[0]) == [50, 50]
