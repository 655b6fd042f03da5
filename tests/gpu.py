"""`make test-gpu`: kill and resume the scripts of fixtures/scripts/gpu on a GPU, and print what it costs.

It needs PyTorch, NumPy and xxhash and nothing else: the scripts are instrumented already, and nothing is installed.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(1, str(ROOT))

import forking  # noqa: E402
import harness  # noqa: E402

SCRIPTS = ROOT / "fixtures" / "scripts" / "gpu"
PART_SECONDS = 460


@dataclass
class Case:
    name: str
    script: str
    arguments: tuple[str, ...] = ()
    seeded: bool = False
    """Its numbers must be those of the script without us."""
    warning: str | None = None


PARTS = {
    "attention": [
        Case("SDPA, bf16", "transformer", ("bfloat16",)),
        Case("SDPA, fp16 with a scaler", "transformer", ("float16",)),
        Case("no deterministic form", "no_such_form", warning="[nondeterministic]"),
    ],
    "layers": [
        Case("convolutional net", "convolution"),
        Case("LSTM with dropout", "lstm", seeded=True),
        Case("fused Adam, late start", "fused_adam"),
    ],
    "compile": [Case("torch.compile", "compiled", ("default",))],
    "graphs": [
        Case("CUDA graph", "cuda_graph"),
        Case("torch.compile, CUDA graphs", "compiled", ("reduce-overhead",)),
    ],
    "fine-tuning": [Case("pinned workers", "pinned_workers"), Case("LoRA", "lora")],
    "parallel": [Case(name, "parallel", (name.lower(),)) for name in ("DDP", "FSDP1", "FSDP2")],
    "frozen": [Case("frozen base", "frozen_base")],
}


class Trial:
    """The runs of one case. Each method that checks something yields what is wrong."""

    def __init__(self, case, device, folder, deadline):
        self.case, self.device, self.folder, self.deadline = case, device, folder, deadline
        self.figures = ""

    def run(self, copy, **options):
        folder = self.folder / copy
        if not folder.exists():
            folder.mkdir(parents=True)
            shutil.copyfile(SCRIPTS / f"{self.case.script}.py", folder / "train.py")
            shutil.copy(SCRIPTS / "setting.py", folder)
        paths = (ROOT, ROOT / "fixtures" / "lib", os.environ.get("PYTHONPATH"))
        options |= {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path), "NCCL_SOCKET_IFNAME": "lo"}
        options |= {"TORCHINDUCTOR_CACHE_DIR": self.folder / "compiled", "timeout": self.deadline - time.monotonic()}
        train = forking.train if self.device == "cpu" else harness.train
        try:
            return train(folder, self.device, *self.case.arguments, **options)
        except subprocess.TimeoutExpired:
            return harness.Outcome(-1, "", f"the part ran out of its {PART_SECONDS} s")

    def faults(self):
        # It saves at other steps than the runs that it is compared with, in case saving changes the numbers.
        whole = self.run("whole", every=3)
        if whole.status or not whole.result:
            yield f"the unbroken run failed:\n{whole.stderr}"
            return
        yield from self.unexpected_warnings(whole)
        if self.case.warning and not whole.warnings:
            yield f"no warning {self.case.warning}"
        yield from self.resume_faults(whole)
        if self.case.seeded and self.run("plain", DETRAIN_DISABLE=1).steps != whole.steps:
            yield "the numbers are not those of the script without us"
        if self.device == "cpu" and self.case is not PARTS["attention"][0]:
            return  # The figures are noise there, and one case shows that they can be had.
        free = self.run("free", every=3, DETRAIN_DETERMINISTIC=0)
        if free.status:
            yield f"the run with DETRAIN_DETERMINISTIC=0 failed:\n{free.stderr}"
        elif pauses := pauses_of(self.folder / "whole"):
            ours, theirs = step_seconds(whole), step_seconds(free)
            self.figures = f"{1000 * statistics.median(pauses):9.1f} {1000 * ours:9.1f} {ours / theirs - 1:+14.0%}"
        else:
            yield "the unbroken run saved nothing"

    def resume_faults(self, whole):
        """SIGKILL in step 7 goes back to the save at 4, or at 2 if that was still being written. SIGTERM loses none."""
        reached = 0
        for stop, how, redone in ((7, "kill", 0), (12, "term", 4), (None, "term", 0)):
            run = self.run("broken", every=2, stop_at=stop and whole.steps[stop - 1], how=how)
            yield from self.unexpected_warnings(run)
            end = stop or len(whole.steps)
            start = end - len(run.steps)
            if run.steps != whole.steps[start:end] or not reached - redone <= start <= reached:
                places = [whole.steps.index(step) + 1 if step in whole.steps else "differs" for step in run.steps]
                yield f"the run from step {reached} to {end} gave {places}:\n{run.stderr}"
                return
            reached = end
        if run.status or run.result != whole.result:
            yield f"every step matched, but not the result:\n{run.stderr}"

    def unexpected_warnings(self, run):
        return (line for line in run.warnings if not line.endswith(self.case.warning or "\n"))


class CostTrial(Trial):
    """One run that counts the bytes that a save takes off the device, and times it beside `async_save`."""

    def faults(self):
        self.case.arguments = ("40" if self.device == "cpu" else "4000", "timed")
        run = self.run("whole", every=1)
        if run.status:
            yield f"the run failed:\n{run.stderr}"
            return
        yield from self.unexpected_warnings(run)
        costs = json.loads(run.stdout.splitlines()[-1])
        self.figures = (
            f"{1000 * costs['pause']:9.1f}   async_save: {1000 * costs['whole']:.1f}, or {1000 * costs['trained']:.1f} "
            f"without the base; {costs['bytes']:,} bytes left the device, of which {costs['changed']:,} had changed"
        )
        if not 0 <= costs["bytes"] - costs["changed"] < costs["frozen"] / 100:
            yield "other bytes than those that changed have left the device"


def pauses_of(folder):
    from rewriter.record import events

    found = (event for run in harness.runs(folder) for event in events.read(run))
    return [event["pause_seconds"] for event in found if "pause_seconds" in event]


def step_seconds(outcome):
    """The median, which leaves out the steps that compile or save."""
    times = [float(line.split()[1]) for line in outcome.stdout.splitlines() if line.startswith("@time ")]
    return statistics.median(after - before for before, after in itertools.pairwise(times))


def describe(device):
    """Return the versions and the device's name, or stop with what is missing."""
    if missing := [name for name in ("torch", "numpy", "xxhash") if not importlib.util.find_spec(name)]:
        stop(f"{sys.executable} lacks {' and '.join(missing)}; name another Python with `make test-gpu PYTHON=...`")
    if device == "cpu":
        forking.preload("torch._dynamo", "torch.distributed.fsdp")
        return f"torch {sys.modules['torch'].__version__} on the CPU"
    ask = "import torch; print('torch', torch.__version__, 'on', torch.cuda.get_device_name())"
    answer = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True)
    if answer.returncode:
        stop(
            f"PyTorch finds no GPU ({answer.stderr.strip().rpartition(chr(10))[2]}); DEVICE=cpu tries the scripts here"
        )
    return answer.stdout.strip()


def stop(cause):
    print(f"error: {cause}", file=sys.stderr)
    sys.exit(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        stop(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if "PYTHONHASHSEED" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "PYTHONHASHSEED": "42"})
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print(describe(options.device))
    print(f"{'':28} {'':7} {'pause, ms':>9} {'step, ms':>9} {'deterministic':>14}", flush=True)
    work, failed = Path(tempfile.mkdtemp(prefix="detrain-gpu-")), 0
    for part in options.parts or PARTS:
        began = time.monotonic()
        for number, case in enumerate(PARTS[part]):
            kind, passed = (CostTrial, "passed") if part == "frozen" else (Trial, "exact")
            trial = kind(case, options.device, work / f"{part}-{number}", began + PART_SECONDS)
            faults = list(trial.faults())
            print(f"{case.name:28} {'FAILED' if faults else passed:7} {trial.figures}", *faults, sep="\n", flush=True)
            failed += bool(faults)
        print(f"({part}: {time.monotonic() - began:.0f} s)", flush=True)
    if failed:
        sys.exit(f"{failed} failed; their runs are in {work}")
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
