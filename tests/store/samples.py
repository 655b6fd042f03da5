"""Make the stored runs in fixtures/formats/, and read the names that their pickles hold.

    python tests/store/samples.py COMMIT FOLDER...

Each folder has a `train.py`, the files that it reads, and a `sample.json` that says how to run and stop it. The code of
COMMIT runs it, and the folder then holds all that the stopped run left behind, with the run itself in `store/`.
"""

import contextlib
import importlib.metadata
import json
import os
import pickletools
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # For when this file is run by itself.

import numpy
from harness import PYTHON, ROOT, reference, train
from launchers import ranks

from rewriter.store import list_runs

SAMPLES = ROOT / "fixtures/formats"
# Compiled code names its file, so the script and the libraries are reached by paths that tell nothing of their maker.
SCRATCH, LIBRARIES = Path("/tmp/sample"), Path("/tmp/site-packages")

# Run before the script: the host's name goes into a run's name and its locks.
_ANONYMOUS = "import os; os.uname = lambda real=os.uname(): os.uname_result((real[0], 'host', *real[2:]))\n"


def description(sample):
    return json.loads((sample / "sample.json").read_text())


def command(described):
    return ranks(described["ranks"], "torch") if "ranks" in described else PYTHON


def installed(name):
    """Return the version of Python's bytecode, or the major and minor version of a library."""
    if name == "python":
        return sys.implementation.cache_tag
    return ".".join(importlib.metadata.version(name).split(".")[:2])


def unpack(sample, folder):
    """Copy a sample, and give it back what git does not keep: safe modes, times, empty folders and links."""
    shutil.copytree(sample, folder)
    described = description(sample)
    for name in described["empty folders"]:
        (folder / name).mkdir(parents=True)
    for path in folder.rglob("*"):
        path.chmod(path.stat().st_mode & ~0o022)
    for name, target in described["hard links"].items():
        (folder / name).parent.mkdir(0o755, parents=True, exist_ok=True)
        os.link(folder / target, folder / name)
    for name, target in described["symbolic links"].items():
        (folder / name).symlink_to(target)
    for name, time in described["times"].items():
        os.utime(folder / name, ns=(time, time))
    return folder


def contents(store):
    """Return the globals, as `module:name`, and the strings in the pickles of every run in a checkpoint folder."""
    names, strings = set(), set()
    for run in list_runs(store):
        for checkpoint in run.checkpoints():
            for rank in range(checkpoint.ranks):
                for link in checkpoint.load(rank):
                    _scan(bytes(link.objects), names, strings)
    return names, strings


def _scan(pickled, names, strings):
    """Nothing is unpickled, so no framework is imported. A pickle inside a pickle is read too."""
    pushed, memo = [], []
    for operation, value, _ in pickletools.genops(pickled):
        if operation.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif operation.name != "FRAME":
            if operation.name == "STACK_GLOBAL":
                names.add(":".join(pushed[-2:]))
            pushed.append(memo[value] if operation.name.endswith("BINGET") else value)
            if isinstance(value, str):
                strings.add(value)
            elif isinstance(value, bytes) and value.startswith((b"\x80\x04\x95", b"\x80\x05\x95")):
                _scan(value, names, strings)
            elif isinstance(value, bytes) and value.isascii():
                strings.add(value.decode())


def make(sample, release):
    described = description(sample)
    options = {"command": command(described), "PYTHONPATH": f"{release}:{LIBRARIES}", "PYTHONDONTWRITEBYTECODE": 1}
    options["HOME"] = "/tmp/home"  # The run's record names it.

    @contextlib.contextmanager
    def scratch():
        SCRATCH.mkdir()
        LIBRARIES.symlink_to(Path(numpy.__file__).parents[1])
        try:
            for name in ("train.py", *described.get("inputs", ())):
                shutil.copy(sample / name, SCRATCH)
            for name, text in described.get("overwritten", {}).items():
                (SCRATCH / name).write_text(text)
            yield SCRATCH
        finally:
            LIBRARIES.unlink()
            shutil.rmtree(SCRATCH)

    with scratch() as folder:
        whole = reference(folder, every=None, warns=True, **options)
    with scratch() as folder:
        stop = {"stop_at": whole.steps[described["stop after"] - 1], "how": described.get("stop by", "term")}
        stopped = train(folder, every=described.get("every", 1), CKPT_DIR="store", **stop, **options)
        (run,) = list_runs(folder / "store")
        last = max(run.checkpoints(), key=lambda checkpoint: checkpoint.number)
        saved_step = last.meta["step"]
        for path in set((run.folder / "checkpoints").iterdir()) - set(last.files()):
            path.unlink()
        print(f"{sample.name}: saved at step {saved_step} of {len(whole.steps)}", *stopped.warnings, sep="\n")
        described |= {"steps": whole.steps[saved_step:], "result": whole.result}
        described["needs"] = {name: installed(name) for name in described.get("needs", ())}
        _drop_the_record(run.folder)
        shutil.rmtree(sample)
        described |= _pack(folder, sample)
    (sample / "sample.json").write_text(json.dumps(described, indent=1) + "\n")
    (sample / ".gitattributes").write_text("* -text\n")  # A converted line ending would fail the checksums.


def _drop_the_record(run):
    """The record of a run describes the machine, and has a sample of its own."""
    for path in (*run.iterdir(), *run.parent.parent.iterdir()):
        if path.name not in ("runs", "checkpoints", "journal", "run.json", "run.spare.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _pack(folder, sample):
    """The inverse of `unpack`."""
    extra = {"empty folders": [], "hard links": {}, "symbolic links": {}, "times": {}}
    private = (ROOT, Path.home(), Path(numpy.__file__).parents[1], f"-{socket.gethostname()}/")
    by_inode = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            extra["symbolic links"][name] = os.readlink(path)
        elif path.is_dir():
            extra["empty folders"] += [] if any(path.iterdir()) else [name]
        elif by_inode.setdefault(path.stat().st_ino, name) != name:
            extra["hard links"][name] = by_inode[path.stat().st_ino]
        else:
            if told := [word for word in private if os.fsencode(word) in name.encode() + path.read_bytes()]:
                print(f"do not commit this: {name} holds {told[0]}")
            (sample / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, sample / name)
            extra["times"][name] = path.stat().st_mtime_ns
    return extra


def main(commit, *samples):
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", commit, "rewriter"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", release], input=archive, check=True)
        shutil.copy(ROOT / "fixtures/lib/report.py", release)
        Path(release, "sitecustomize.py").write_text(_ANONYMOUS)
        for sample in samples:
            make(Path(sample).resolve(), release)


if __name__ == "__main__":
    main(*sys.argv[1:])
