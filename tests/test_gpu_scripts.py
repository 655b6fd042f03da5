"""The suite of `make test-gpu`, on the CPU."""

import sys

import pytest
from gpu import PARTS
from harness import ROOT, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks after importing PyTorch")]
SUITE = (sys.executable, str(ROOT / "tests" / "gpu.py"))


def test_every_script_resumes_exactly_without_the_libraries_of_the_command_line(tmp_path):
    for absent in ("libcst", "pathspec", "pytest", "rich"):
        (tmp_path / f"{absent}.py").write_text("raise ModuleNotFoundError(__name__)")
    outcome = train(tmp_path, "--device=cpu", command=SUITE, timeout=1200, PYTHONPATH=tmp_path, TMPDIR=tmp_path)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert outcome.stdout.count(" exact ") + outcome.stdout.count(" passed ") == sum(map(len, PARTS.values()))


def test_with_no_gpu_it_says_so_and_does_not_pass(tmp_path):
    outcome = train(tmp_path, command=SUITE, CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 2 and "PyTorch finds no GPU" in outcome.stderr and not outcome.stdout
