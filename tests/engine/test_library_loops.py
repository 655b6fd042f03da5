"""A training loop inside an installed library, which is wrapped in memory. `forge` stands for such a library."""

import os
import sys
import textwrap

import pytest
from diagnosing import CLI
from harness import ROOT, assert_resumes, project, reference, train

from rewriter.cli.main import main

FORGE = """
import functools
import numpy as np


def logged(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)
    return wrapper


class Base:
    def __init__(self, watch, seed=0):
        self.watch, self.rng, self.weights = watch, np.random.default_rng(seed), np.zeros(3)

    def update(self, rate):
        self.weights += rate * self.rng.normal(size=3)
        self.watch(self.weights)

    @logged
    def fit(self, epochs, patience=99):
        for check in (self.watch, self.rng, self.weights):
            if check is None or isinstance(check, str) or isinstance(check, bytes) or isinstance(check, bool):
                raise ValueError("a long loop that is not the training: " + repr(check) + repr(type(check)) + "!")
        self.__rate, history = 1.0, []
        for epoch in range(epochs):
            for batch in self.rng.permutation(4):
                self.update(self.__rate * (batch + 1))
            self.__rate /= 2
            history.append(self.weights.sum())
            if epoch == patience:
                return history
        return history[::-1]


class Trainer(Base):
    def until(self, steps):
        done = 0
        while True:
            self.update(1 / (done := done + 1))
            if done == steps:
                break

    def rounds(self, steps):
        for step in range(steps):
            self.update(1)
            yield step

    def turns(self, steps):
        while steps:
            self.update(steps)
            steps -= 1
            yield steps

    def plain(self):
        return 1


def main():
    import report
    trainer = Trainer(report.step)
    report.result(trainer.fit(3), trainer.weights)
"""
SCRIPT = """
import forge.engine, report
trainer = forge.engine.Trainer(report.step)
{}
report.result(trainer.weights, found)
"""
FIT = "forge.engine:Trainer.fit"
PROGRAM = f"""#!{sys.executable}
import sys
from {{}} import main
if __name__ == '__main__':
    sys.exit(main())
"""


@pytest.fixture
def site(tmp_path):
    package = tmp_path / "env" / "site-packages" / "forge"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "engine.py").write_text(FORGE)
    return package.parent


@pytest.fixture
def env(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    return {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT / "fixtures" / "lib"))), "PYTHONDONTWRITEBYTECODE": "1"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_epochs_and_batches_with_an_early_return_and_a_loop_around(tmp_path, site, env):
    before, body = contents(site), "found = []\nfor stage in range(2):\n    found += trainer.fit(4, patience=1 + stage)"
    assert_resumes(tmp_path, SCRIPT.format(body), [6, 14], flags=["--loop", FIT], seeded=True, **env)
    assert "_detrain.loop(range(2))" in (tmp_path / "broken" / "train.py").read_text()
    assert contents(site) == before


def test_a_while_loop_that_pyproject_names(tmp_path, env):
    for name in ("whole", "broken"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "pyproject.toml").write_text('[tool.detrain-rewrite]\nloop = ["forge.engine:Trainer.until"]')
    assert_resumes(tmp_path, SCRIPT.format("trainer.until(6)\nfound = trainer.until(5)"), [8], how="term", **env)


def test_the_code_is_cached_and_a_damaged_entry_is_made_again(tmp_path, env):
    script = SCRIPT.format("found = trainer.fit(1)\nimport sys; assert 'libcst' not in sys.modules")
    folder = project(tmp_path / "project", script, "--loop", FIT)
    first, second = (reference(folder, DETRAIN_DEBUG="store", **env) for _ in range(2))
    assert ["cached code" in run.stderr for run in (first, second)] == [False, True]
    (entry,) = (folder / ".detrain" / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    third = reference(folder, DETRAIN_DEBUG="store", **env)
    assert "cached code" not in third.stderr and third.result == first.result


def test_another_version_of_the_function_starts_a_new_run(tmp_path, site, env):
    folder = project(tmp_path / "project", SCRIPT.format("found = trainer.fit(3)"), "--loop", FIT)
    whole = reference(folder, **env)
    train(folder, stop_at=whole.steps[5], how="term", **env)
    (site / "forge" / "engine.py").write_text("# Only a comment is new.\n" + FORGE)
    assert train(folder, stop_at=whole.steps[7], how="term", **env).steps == whole.steps[6:8]
    (site / "forge" / "engine.py").write_text(FORGE.replace("/= 2", "/= 3"))
    run = train(folder, **env)
    assert f"another version of {FIT}" in run.stderr and len(run.steps) == 12


@pytest.mark.parametrize(
    ("name", "call", "words"),
    [
        ("forge.engine:Trainer.missing", "trainer.fit(1)", "no such function"),
        ("forge.missing:Trainer.fit", "trainer.fit(1)", "no such module"),
        ("forge.engine:Trainer.plain", "trainer.fit(1)", "it has no loop"),
        ("forge.engine:Trainer.rounds", "list(trainer.rounds(4))", "it yields, so"),
        ("forge.engine:Trainer.turns", "list(trainer.turns(4))", "since it yields"),
    ],
)
def test_a_loop_that_cannot_be_saved_is_named(tmp_path, env, name, call, words):
    run = reference(project(tmp_path / "project", SCRIPT.format(f"found = {call}"), "--loop", name), warns=True, **env)
    assert len(run.steps) == 4 and any(words in line and "[not-saved]" in line for line in run.warnings)


def test_bad_names(tmp_path, env, capsys):
    folder = project(tmp_path / "project", SCRIPT.format("found = trainer.fit(1)"), instrument=False)
    script = str(folder / "train.py")
    assert main(["instrument", script, "--diff", "--loop", "froge.engine:Trainer.fit"]) == 0
    assert "froge is not installed" in capsys.readouterr().err
    assert main(["instrument", script, "--loop", "forge.engine.Trainer.fit"]) == 2
    assert "package.module:Class.method" in capsys.readouterr().err
    (folder / "pyproject.toml").write_text('[tool.detrain-rewrite]\nloop = "forge; import os"')
    assert main(["instrument", script]) == 2
    assert "does not name a function" in capsys.readouterr().err


def test_a_function_of_the_project_is_instrumented(tmp_path):
    script = SCRIPT.format("found = getattr(trainer, 'until')(4)").replace("forge.engine", "engine")
    folder = project(tmp_path, script, instrument=False)
    (folder / "engine.py").write_text(FORGE)
    assert main(["instrument", str(folder / "train.py"), "--loop", "engine:Trainer.until"]) == 0
    assert "_detrain.loop_while(True)" in (folder / "engine.py").read_text()
    assert len(reference(folder).steps) == 4


def test_trace_suggests_the_function(tmp_path, env):
    script = SCRIPT.format("import time; trainer.watch = lambda _: time.sleep(0.05); found = trainer.fit(3)")
    folder = project(tmp_path / "project", script, instrument=False)
    assert "--loop forge.engine:Base.fit" in train(folder, "trace", "train.py", command=CLI, **env).stderr
    assert main(["instrument", str(folder / "train.py"), "--from-trace"]) == 0
    assert 'loop="forge.engine:Base.fit"' in (folder / "train.py").read_text()


def console_program(site, module):
    program = site.parent / "bin" / "forge-train"
    program.parent.mkdir()
    program.write_text(PROGRAM.format(module))
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}


def check_program_resumes(folder, words, env):
    whole = reference(folder, *words, command=CLI, **env)
    train(folder, *words, command=CLI, stop_at=whole.steps[5], how="term", **env)
    rest = train(folder, *words, command=CLI, **env)
    assert (rest.steps, rest.result, rest.warnings) == (whole.steps[6:], whole.result, [])


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_run_reaches_a_librarys_console_program(tmp_path, site, env, dashes):
    env |= console_program(site, "forge.engine")
    before = contents(site.parent)
    (folder := tmp_path / "work").mkdir()
    check_program_resumes(folder, ["run", "--loop", FIT, *dashes, "forge-train"], env)
    assert (folder / ".detrain").is_dir() and contents(site.parent) == before


def test_run_reaches_the_projects_console_program(tmp_path, site, env):
    package = tmp_path / "project" / "src" / "own"
    package.mkdir(parents=True)
    (tmp_path / "project" / "pyproject.toml").touch()
    (package / "__init__.py").touch()
    body = "weights = np.ones(3)\nfor step in range(9):\n    weights -= 0.1 * (grad := np.random.rand(3))\n"
    body += "    report.step(weights)\nreport.result(weights)\n"
    (package / "cli.py").write_text("import numpy as np, report\ndef main():\n" + textwrap.indent(body, "    "))
    env |= console_program(site, "own.cli") | {"PYTHONPATH": f"{package.parent}{os.pathsep}{env['PYTHONPATH']}"}
    check_program_resumes(tmp_path, ["run", "--", "forge-train"], env)
    assert (tmp_path / "project" / ".detrain").is_dir()
