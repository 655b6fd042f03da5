"""The published hooks, under the real pre-commit in a real repository."""

# ruff: noqa: F401, F811 - `project` is an imported fixture
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rewriting import SCRIPT, project

CHECKOUT = Path(__file__).parents[2]
HOOKS = {hook["id"]: hook for hook in yaml.safe_load((CHECKOUT / ".pre-commit-hooks.yaml").read_text())}
PADDED = SCRIPT + b"\n" * 8


def git(*args, check=True):
    return subprocess.run(["git", *map(str, args)], capture_output=True, check=check)


@pytest.fixture
def repository(project, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    settings = project.write("../gitconfig", b"[user]\nname = test\nemail = test@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    monkeypatch.setenv("PRE_COMMIT_HOME", str(project.root.parent / "cache"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    git("init")
    return project


def enable(repository, hook, source=None):
    """With no source, the published hook runs from this environment, which saves building one."""
    source = source or {"repo": "local", "hooks": [HOOKS[hook] | {"language": "system"}]}
    repository.write(".pre-commit-config.yaml", json.dumps({"repos": [source]}).encode())
    git("add", ".pre-commit-config.yaml")
    git("commit", "-m", "Configure")
    subprocess.run([sys.executable, "-m", "pre_commit", "install"], check=True, capture_output=True)


def commits():
    return git("commit", "-m", "Work", check=False).returncode == 0


def bookkeeping(repository):
    return {name: data for name, data in repository.files().items() if ".orig" in name or name.startswith(".detrain")}


def test_check_blocks_instrumented_files_and_backups(repository):
    enable(repository, "detrain-check")
    repository.write("train.py")
    repository.run("instrument", "train.py")
    for name in ("train.py", "train.py.orig"):
        git("add", name)
        assert not commits()
        git("reset")
    repository.run("restore")
    git("add", ".")
    assert commits()


def test_restore_with_a_partly_staged_file(repository):
    enable(repository, "detrain-restore")
    repository.write("train.py", PADDED)
    repository.run("instrument", "train.py")
    git("add", "train.py")
    repository.append("train.py", b"# not staged\n")
    before = bookkeeping(repository)
    assert not commits()
    assert repository.read("train.py") == PADDED + b"# not staged\n" and bookkeeping(repository) == before
    git("add", "train.py")
    assert commits()
    repository.run("restore")
    assert repository.read("train.py") == PADDED + b"# not staged\n" and "train.py.orig" not in repository.files()


def test_an_unstaged_edit_that_clashes_with_the_hook_survives(repository):
    enable(repository, "detrain-restore")
    repository.write("train.py")
    repository.run("instrument", "train.py")
    git("add", "train.py")
    repository.write("train.py", repository.read("train.py").replace(b"range(3)", b"range(4)"))
    assert not commits()
    repository.run("restore")
    assert repository.read("train.py") == SCRIPT.replace(b"range(3)", b"range(4)") and not bookkeeping(repository)


def test_instrument_with_a_partly_staged_file(repository):
    enable(repository, "detrain-instrument")
    repository.write("train.py", PADDED)
    repository.write("plot.py", b"print(1)\n")
    repository.write("seeded.py")
    repository.run("instrument", "--hook", "seeded.py", "--seed", "7")
    git("add", ".")
    repository.append("train.py", b"# not staged\n")
    assert not commits()
    git("add", ".")
    assert commits() and not bookkeeping(repository)
    assert b"_detrain.loop" in repository.read("train.py") and repository.read("train.py").endswith(b"# not staged\n")
    assert repository.read("plot.py") == b"print(1)\n" and b"seed=7" in repository.read("seeded.py")


@pytest.mark.slow
def test_the_hooks_install_with_no_framework(repository):
    published = repository.root.parent / "published"
    shutil.copytree(CHECKOUT / "rewriter", published / "rewriter", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml"):
        shutil.copy(CHECKOUT / name, published)
    for command in (["init"], ["add", "."], ["commit", "-m", "Publish"], ["tag", "v1"]):
        git("-C", published, *command)
    enable(repository, None, {"repo": str(published), "rev": "v1", "hooks": [{"id": "detrain-instrument"}]})
    repository.write("train.py")
    git("add", ".")
    outcome = git("commit", "-m", "Work", check=False)
    assert b"_detrain.loop" in repository.read("train.py"), outcome.stderr
    installed = {path.name for path in (repository.root.parent / "cache").glob("*/py_env*/lib/*/site-packages/*")}
    assert "libcst" in installed and not installed & {"torch", "tensorflow", "keras"}
