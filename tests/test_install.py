"""The base package, built into a wheel and installed outside the checkout, does the main job with no framework."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT, reference, train

pytestmark = pytest.mark.slow


def test_a_wheel_instruments_resumes_and_restores(tmp_path):
    source, folder, python = tmp_path / "source", tmp_path / "work", tmp_path / "env" / "bin" / "python"
    shutil.copytree(ROOT / "rewriter", source / "rewriter", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", source], check=True)
    folder.mkdir()
    script = shutil.copy(ROOT / "fixtures/scripts/numpy/phases.py", folder / "train.py")
    original = script.read_bytes()

    subprocess.run([python.with_name("detrain-rewrite"), "instrument", "train.py"], cwd=folder, check=True)
    whole = reference(folder, command=(python, "train.py"))
    train(folder, command=(python, "train.py"), stop_at=whole.steps[12], how="term")
    resumed = train(folder, command=(python, "train.py"))
    subprocess.run([python, "-m", "rewriter", "restore"], cwd=folder, check=True)

    assert resumed.result == whole.result
    assert 4 <= len(resumed.steps) < len(whole.steps)
    assert script.read_bytes() == original
