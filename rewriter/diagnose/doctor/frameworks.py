"""Asking each framework about itself in a process of its own, so that a crash or a hang is only a finding."""

import os
import tempfile
import time
from pathlib import Path
from threading import Event
from typing import Any

from rewriter.diagnose import child

# Import name: the name that people use, and the distribution to install.
FRAMEWORKS = {
    "torch": ("PyTorch", "torch"),
    "tensorflow": ("TensorFlow", "tensorflow"),
    "keras": ("Keras", "keras"),
    "jax": ("JAX", "jax"),
    "mxnet": ("MXNet", "mxnet"),
    "horovod": ("Horovod", "horovod"),
}


def examine_framework(module: str, limit: float, cancelled: Event) -> dict[str, Any]:
    name, distribution = FRAMEWORKS.get(module, (module, module))  # Or a library that has a plug-in.
    row: dict[str, Any] = {"name": name, "module": module, "status": "ok", "version": None, "adapter": None}
    row |= {"devices": [], "built_with": {}, "threads": {}, "determinism": {}, "problems": []}
    with tempfile.TemporaryDirectory(prefix="detrain-doctor-") as scratch:
        answers, output = Path(scratch, "answers"), Path(scratch, "output")
        command = child.calling("rewriter.diagnose.doctor.probe", module, str(answers))
        with child.started(command, os.environ, output) as process:
            deadline = time.monotonic() + limit
            while (status := process.poll()) is None and time.monotonic() < deadline and not cancelled.wait(0.02):
                pass
        doing, is_done = "starting Python", False
        for answer in child.read_lines(answers):
            doing, is_done = answer.pop("doing", doing), answer.pop("done", is_done)
            row["problems"] += answer.pop("problems", [])
            row |= answer
        said = child.last_line(output)
    reinstall = f"reinstall it with `pip install --force-reinstall {distribution}`"
    if row["status"] == "broken":
        row["problems"].append({"problem": f"it cannot be imported: {row.pop('error')}", "remedy": reinstall})
    elif not is_done and status is None:
        row["status"] = "hung"
        remedy = "on a slow disk give a longer --timeout; otherwise check the device's driver"
        row["problems"].append({"problem": f"no answer in {limit:g} s while {doing}", "remedy": remedy})
    elif not is_done:
        row["status"] = "crashed"
        problem = f"it {child.how_it_ended(status or 0)} while {doing}" + (f": {said}" if said else "")
        row["problems"].append({"problem": problem, "remedy": f"{reinstall}, in a build for this CPU and driver"})
    return row
