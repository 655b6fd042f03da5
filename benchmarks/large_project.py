"""Write a project of ordinary modules, all of which its training script imports."""

from pathlib import Path

_HEAD = '''"""Part {number} of the project."""

import math
import os
import time

REGISTRY = {{}}
'''
_BLOCK = '''

class Stage{index}:
    """Scales its input, and keeps an average."""

    options = {{"floor": {index}, "names": ["mean", "peak"]}}

    def __init__(self, scale=1.0, folder=None):
        self.scale, self.folder = scale, folder or os.environ.get("STAGE_FOLDER", "out")
        self.total, self.count = 0.0, 0

    def __call__(self, values):
        started = time.time()
        for value in values:
            if value > self.options["floor"]:
                self.total += math.sqrt(value) * self.scale
            else:
                self.total -= value / {index}.5
            self.count += 1
        print(f"stage {index}: {{time.time() - started:.1f}} s")
        return [value - self.total / max(self.count, 1) for value in values]


def build_{index}(config):
    return REGISTRY.setdefault("stage{index}", Stage{index}(config.get("scale", {number}.0)))
'''
MODULES = 100


def write(folder: Path, lines: int) -> None:
    """Write the package `parts`, of about this many lines."""
    package = folder / "parts"
    package.mkdir()
    blocks = max(1, round(lines / MODULES / _BLOCK.count("\n")))
    for number in range(MODULES):
        body = "".join(_BLOCK.format(number=number, index=index) for index in range(blocks))
        (package / f"part{number}.py").write_text(_HEAD.format(number=number) + body)
    (package / "__init__.py").write_text("".join(f"from parts import part{number}\n" for number in range(MODULES)))
