"""How fast the source side is, as ratios of whole processes measured side by side.

usage: python benchmarks/source_speed.py [--rounds N] [--cpu]

Needs pyupgrade. Prints a Markdown table, and exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TOOL = [sys.executable, "-m", "rewriter"]
PARSE_ONLY = [sys.executable, "-c", "import sys, libcst; libcst.parse_module(open(sys.argv[1], 'rb').read())"]

# 25 lines, of which each copy is reached from the top level and holds two loops to wrap.
BLOCK = '''
class Net{n}(nn.Module):
    """Model number {n}."""

    def __init__(self, width=32):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(width, width) for _ in range(3)])

    def forward(self, x):
        for layer in self.layers:
            x = x + torch.relu(layer(x))
        return x

def train{n}(loader, epochs=3):
    model = Net{n}()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model

models.append(train{n}(loader))
'''


class Cost(NamedTuple):
    seconds: float
    memory: float


def script(lines: int) -> str:
    blocks = "".join(BLOCK.format(n=n) for n in range(lines // 25))
    return f"import torch\nfrom torch import nn\nfrom data import loader, models\n{blocks}"


def measure(command: list[str], folder: Path, cpu: bool) -> Cost:
    environment = {name: value for name, value in os.environ.items() if name != "CKPT_DIR"}
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    elapsed = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command[:5])} ended with status {process.returncode}")
    return Cost(usage.ru_utime + usage.ru_stime if cpu else elapsed, usage.ru_maxrss)


def one_round(folder: Path, cpu: bool) -> dict[str, Cost]:
    costs = {"parse": measure([*PARSE_ONLY, "small.py"], folder, cpu)}
    for name in ("small", "large"):
        costs[name] = measure([*TOOL, "instrument", f"{name}.py"], folder, cpu)
        measure([*TOOL, "restore"], folder, cpu)
    files = [f"few/{name}" for name in sorted(os.listdir(folder / "few"))]
    costs["pyupgrade"] = measure([sys.executable, "-m", "pyupgrade", *files], folder, cpu)
    costs["check"] = measure([*TOOL, "check", *files], folder, cpu)
    for name in ("few", "many"):
        costs[name] = measure([*TOOL, "check", name], folder, cpu)
    return costs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="compare CPU time, for a machine that is busy")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "pyproject.toml").touch()
        (folder / "small.py").write_text(script(1_000))
        (folder / "large.py").write_text(script(10_000))
        for name, count in (("few", 1_000), ("many", 10_000)):
            (folder / name).mkdir()
            for number in range(count):
                (folder / name / f"m{number}.py").write_text(script(100))
        rounds = [one_round(folder, args.cpu) for _ in range(args.rounds)]

    rows = [
        ("`instrument`, 1,000 lines", "importing libcst and parsing them", "small", "parse", "seconds", 2),
        ("`check`, 1,000 files", "pyupgrade on them", "check", "pyupgrade", "seconds", 1),
        ("`instrument`, 10,000 lines: time", "1,000 lines", "large", "small", "seconds", 12),
        ("`instrument`, 10,000 lines: memory", "1,000 lines", "large", "small", "memory", 12),
        ("`check`, 10,000 files: time", "1,000 files", "many", "few", "seconds", 12),
        ("`check`, 10,000 files: memory", "1,000 files", "many", "few", "memory", 12),
    ]
    print("| Measured | Against | Ratio | Target |\n|---|---|---|---|")
    missed = False
    for title, against, ours, theirs, field, target in rows:
        ratio = statistics.median(getattr(costs[ours], field) / getattr(costs[theirs], field) for costs in rounds)
        missed |= ratio > target
        print(f"| {title} | {against} | {ratio:.2f} | at most {target} |")
    print(f"\nMedians of {args.rounds} interleaved rounds, in {'CPU' if args.cpu else 'wall'} time.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
