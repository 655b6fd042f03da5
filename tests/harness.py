"""Run instrumented scripts in real processes, kill them at chosen steps, and compare what they computed."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from worlds import our_paths

from rewriter.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
PYTHON = (sys.executable, "train.py")


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def _tagged(self, tag):
        return [line.split()[1] for line in self.stdout.splitlines() if line.startswith(f"@{tag} ")]

    @property
    def steps(self):
        return self._tagged("step")

    @property
    def result(self):
        return self._tagged("result")

    @property
    def warnings(self):
        return [line for line in self.stderr.splitlines() if "detrain: warning" in line]

    @property
    def resumed(self):
        return "detrain: resuming" in self.stderr


def environment(**extra):
    """The variables for a script. A value of None unsets one."""
    ours = ("DETRAIN_", "CKPT_DIR", "PYTHONHASHSEED", "ENABLE_TRACE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {"PYTHONPATH": str(ROOT / "fixtures" / "lib"), "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
    env |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **extra}
    return {name: str(value) for name, value in env.items() if value is not None}


def project(folder, script, *flags, instrument=True):
    """Put a script (a path in the repository, a folder with train.py, or source text) in `folder` and instrument it."""
    folder.mkdir(parents=True, exist_ok=True)
    if "\n" in str(script):
        (folder / "train.py").write_text(textwrap.dedent(script))
    elif (ROOT / script).is_dir():
        shutil.copytree(ROOT / script, folder, dirs_exist_ok=True)
    else:
        shutil.copyfile(ROOT / script, folder / "train.py")
    if "--seed-only" in flags:  # As a user would who has chosen to save nothing.
        (folder / "pyproject.toml").write_text('[tool.detrain-rewrite]\nsilence = ["not-saved"]\n')
    if instrument:
        assert main(["instrument", str(folder / "train.py"), *flags]) == 0
    return folder


def train(folder, *args, every=5, stop_at=None, how="kill", command=PYTHON, timeout=240, **env):
    """Run the script once. It dies after the step whose digest is `stop_at`.

    `how` is kill (the whole process group), kill-one, term, term-all, int or crash. `every` is a number of steps, an
    interval, or None for the default.
    """
    interval = f"{every}steps" if isinstance(every, int) else every
    env = environment(**{"DETRAIN_EVERY": interval, "REPORT_STOP_AT": stop_at, "REPORT_STOP_BY": how, **env})
    # Files, not pipes: workers that outlive the script would hold a pipe open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        process = subprocess.Popen([*command, *args], cwd=folder, env=env, start_new_session=True, **pipes)
        try:
            status = process.wait(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        err.seek(0)
        return Outcome(status, out.read(), err.read())


def runs(folder):
    return sorted((folder / ".detrain" / "runs").iterdir())


def reference(folder, *args, warns=False, **options):
    """Run the script to its end, and check that its steps can be told apart."""
    whole = train(folder, *args, **options)
    assert whole.status == 0, whole.stderr
    assert whole.result, "the script reports no result"
    assert len(set(whole.steps)) == len(whole.steps), "two steps report the same values"
    assert warns or not whole.warnings, whole.warnings
    return whole


def assert_resumes(tmp_path, script, kills, *, every=1, how="kill", redo=None, seeded=False, warns=False, **options):
    """Stop the script during each of the steps `kills` (from 1), and check that it goes on to the same bits.

    At most `redo` steps may be done twice: by default the interval, and another for a write that the kill cut short.
    With `seeded`, the numbers must also be those of the script as it was. Returns the reference and the resumed runs,
    whose folders are `tmp_path / "whole"` and `tmp_path / "broken"`.
    """
    flags = options.pop("flags", ())
    whole = reference(project(tmp_path / "whole", script, *flags), every=every, warns=warns, **options)
    if seeded:
        plain = train(project(tmp_path / "plain", script, instrument=False), **options)
        assert (plain.steps, plain.result) == (whole.steps, whole.result), "instrumenting changed the numbers"
    if redo is None:
        redo = 0 if how.startswith("term") else 2 * every
    folder, reached, runs = project(tmp_path / "broken", script, *flags), 0, []
    for kill in (*kills, None):
        run = train(folder, every=every, stop_at=kill and whole.steps[kill - 1], how=how, **options)
        runs.append(run)
        assert (run.status == 0) == (kill is None), run.stderr
        assert warns or not run.warnings, run.warnings
        stored = (file.read_bytes() for file in (folder / ".detrain").rglob("*.safetensors"))
        assert not set().union(*map(our_paths, stored)), "a checkpoint names our code; add a row to stable_ids.py"
        strange = [index for index, digest in enumerate(run.steps, 1) if digest not in whole.steps]
        assert not strange, f"after step {reached}, the run differs at its step {strange[0]}\n{run.stderr}"
        places = [whole.steps.index(digest) for digest in run.steps]
        new = [place for place in places if place >= reached]
        assert new == list(range(reached, reached + len(new))), f"steps were skipped: {places}\n{run.stderr}"
        assert len(places) - len(new) <= redo, f"{len(places) - len(new)} steps were redone\n{run.stderr}"
        assert run.resumed or reached <= redo, run.stderr
        reached += len(new)
    assert reached == len(whole.steps)
    assert runs[-1].result == whole.result, "every step matched, but the result differs"
    return whole, runs
