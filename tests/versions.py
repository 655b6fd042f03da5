"""`make test-versions`: run the adapters' tests on other releases of the frameworks, each in an environment of its own.

The environments are kept for the next time. One with PyTorch takes up to 6 GB.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = ("tests/adapters/torch", "tests/test_gpu_scripts.py")
TENSORFLOW = ("tests/adapters/tensorflow", "tests/adapters/keras")
# What to install, and what to run. Some of TensorFlow's tests use PyTorch beside it.
RELEASES = {
    "torch-2.4": (["torch==2.4.*"], TORCH),
    "torch-2.13": (["torch==2.13.*"], TORCH),
    "torch-2.14.1": (["torch==2.14.1"], TORCH),
    "torch-newest": (["torch"], TORCH),
    "tensorflow-2.16": (["tensorflow==2.16.*", "keras==3.12.0", "torch==2.13.*"], TENSORFLOW),
}


def passes(name, folder):
    if name == "moved-names":
        command = [sys.executable, "-m", "pytest", "-q", "tests/adapters/test_moved_names.py"]
        return not subprocess.call(command, cwd=ROOT, env={**os.environ, "MOVED": "all"})
    requirements, tests = RELEASES[name]
    python = folder / name / "bin" / "python"
    if not python.exists():
        venv.create(folder / name, with_pip=True)
    install = [python, "-m", "pip", "install", "-q", "--upgrade", "-e", ROOT, "hypothesis", "pytest", *requirements]
    if subprocess.call(install):
        return False
    ask = "import importlib.metadata, sys; print(sys.argv[1], importlib.metadata.version(sys.argv[1]))"
    subprocess.call([python, "-c", ask, name.partition("-")[0]])
    return not subprocess.call([python, "-m", "pytest", "-q", *tests], cwd=ROOT)


def main():
    known = (*RELEASES, "moved-names")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv-versions", help="for the environments")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    results = {}
    for name in options.names or known:
        print(f"== {name}", flush=True)
        results[name] = passes(name, options.folder.resolve())
    print(*(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in results.items()), sep="\n")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
