"""Show the four steps on spirals.py, in a scratch folder: instrument, kill, resume, restore."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("spirals.py")


def heading(text: str, command: str) -> None:
    print(f"\n# {text}\n$ {command}", flush=True)


def tool(folder: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "rewriter", *arguments], cwd=folder, check=True)


def train(folder: Path, kill_after: str | None = None) -> str:
    """Run the script and return the last line that it printed."""
    line = ""
    with subprocess.Popen([sys.executable, "train.py"], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if kill_after and line.startswith(kill_after):
                time.sleep(0.1)
                process.kill()
                print("(kill -9)", flush=True)
                break
    return line.strip()


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copyfile(SCRIPT, folder / "train.py")
        heading("1. Instrument the script", "detrain-rewrite instrument --every 100steps train.py")
        tool(folder, "instrument", "--diff", "--every", "100steps", "train.py")
        tool(folder, "instrument", "--every", "100steps", "train.py")
        heading("For comparison, a run that nobody interrupts", "python train.py")
        whole = train(folder)
        heading("2. Run it again, and kill it in the middle of an epoch", "python train.py")
        train(folder, kill_after="epoch 2")
        heading("3. The same command resumes", "python train.py")
        resumed = train(folder)
        heading("4. Take our calls out", "detrain-rewrite restore")
        tool(folder, "restore")
        same_source = (folder / "train.py").read_bytes() == SCRIPT.read_bytes()
    same_bits = whole == resumed and whole.startswith("weights")
    print(f"\nuninterrupted:      {whole}\nkilled and resumed: {resumed}")
    print(f"the digests are {'equal' if same_bits else 'NOT equal'}")
    print(f"the source is {'as' if same_source else 'NOT as'} it was")
    return 0 if same_bits and same_source else 1


if __name__ == "__main__":
    sys.exit(main())
