"""A copy of one of the scripts in a project of its own, instrumented by the real command."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


class Trial:
    """Loops that are marked `# wrapped` are named to `instrument`: some have no training in them to find."""

    def __init__(self, folder: Path, script: str, *, instrumented: bool = True) -> None:
        self.folder = folder / f"{Path(script).stem}-{len(os.listdir(folder))}"
        self.folder.mkdir()
        (self.folder / "pyproject.toml").touch()
        shutil.copy(HERE / "scripts" / script, self.folder / "train.py")
        lines = (self.folder / "train.py").read_text().splitlines()
        loops = [f"--loop=train.py:{number}" for number, line in enumerate(lines, 1) if line.endswith("# wrapped")]
        if instrumented:
            self._complete(["-m", "rewriter", "instrument", "train.py", *loops], {})

    def start(self, arguments: list[str], settings: dict[str, str]) -> "subprocess.Popen[str]":
        ours = ("DETRAIN_", "CKPT_DIR", "ENABLE_TRACE")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        # The gauges are imported from outside the script's project, so what they hold is not the script's state.
        environment["PYTHONPATH"] = str(HERE.parent)
        # Idle compute threads that spin would slow whichever contender comes next.
        environment |= {"OMP_WAIT_POLICY": "PASSIVE", **settings}
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments: object, settings: dict[str, str] | None = None, resumes: bool = False) -> dict[str, Any]:
        """Run the script, and return what it reported, with the CPU time of the whole process as `cpu`."""
        output, messages, cpu = self._complete(["train.py", *map(str, arguments)], settings or {})
        if "detrain: warning" in messages or resumes != ("detrain: resum" in messages):
            raise RuntimeError(f"{self.folder.name} did not run as it should:\n{messages}")
        return {**json.loads(output.splitlines()[-1]), "cpu": cpu}

    def command(self, *arguments: str, settings: dict[str, str]) -> tuple[str, float]:
        """Run one of our commands, and return its output and the seconds that it took."""
        started = time.monotonic()
        return self._complete(["-m", "rewriter", *arguments], settings)[0], time.monotonic() - started

    def _complete(self, arguments: list[str], settings: dict[str, str]) -> tuple[str, str, float]:
        with self.start(arguments, settings) as process, ThreadPoolExecutor(2) as pool:
            try:
                output, messages = pool.map(lambda pipe: pipe.read(), (process.stdout, process.stderr), timeout=3600)
                _, status, used = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
            finally:
                process.kill()
        if process.returncode:
            raise RuntimeError(f"{self.folder.name} ended with status {process.returncode}:\n{messages}")
        return output, messages, used.ru_utime + used.ru_stime


def side_by_side(trials: list[Trial], *arguments: object) -> list[dict[str, Any]]:
    """Run the scripts at once, taking turns on one core, where whatever slows one slows the others.

    One after the other, equal runs differ by a tenth on a shared machine.
    """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The threads and the processes inherit it.
    try:
        with ThreadPoolExecutor(len(trials)) as pool:
            return list(pool.map(lambda trial: trial.run(*arguments, settings={"OMP_NUM_THREADS": "1"}), trials))
    finally:
        os.sched_setaffinity(0, cores)
