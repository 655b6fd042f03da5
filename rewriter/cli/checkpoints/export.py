"""`checkpoints export`."""

import argparse
import os
import re
from pathlib import Path

from rewriter.cli.checkpoints import choosing, display
from rewriter.cli.console import show, tell
from rewriter.errors import DetrainError
from rewriter.record import events
from rewriter.store import Checkpoint, Damaged, LoopSnapshot
from rewriter.store.export import find_models, gather, write_tensors

HELP = "write a model's weights as a safetensors file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="its variable's name; needless if there is only one")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: MODEL.safetensors")
    parser.add_argument("--from", dest="checkpoint", metavar="CHECKPOINT", help="default: the one saved last")
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="whose copy to write (default: 0)")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def main(args: argparse.Namespace) -> int:
    checkpoint, snapshots = _load(choosing.candidates(args.checkpoint), args.rank)
    source = f"checkpoint {checkpoint.number} of {checkpoint.run.folder.name}"
    models = find_models(checkpoint.describe(args.rank))
    name = _choose(args.model, list(models), source)
    output: Path = args.output or Path(re.sub(r"[^\w.-]+", "_", name).strip("._") + ".safetensors")
    if output.is_dir() or not output.parent.is_dir():
        raise DetrainError(f"cannot write {output}; give -o a file's name in a folder that exists")
    if os.path.lexists(output) and not args.force:
        raise DetrainError(f"{output} exists; give another name with -o, or --force to replace it")
    if output.exists() and not output.is_file():
        raise DetrainError(f"{output} is not a regular file; give another name with -o")
    tensors = gather(snapshots, models[name])
    if not tensors:
        raise DetrainError(f"training changed none of {name}, so {source} holds none of it; take it from its source")
    step = display.plain(checkpoint.meta.get("step"))
    # Transformers refuses a file whose metadata does not name a framework.
    metadata = {"format": "pt", "model": name, "run": checkpoint.run.folder.name, "step": step}
    write_tensors(Path(os.path.realpath(output)), tensors, metadata)
    size = display.size(output.stat().st_size)
    show(f"wrote {output}: {display.counted(len(tensors), 'tensor')} of {name} at step {step} ({size}), from {source}")
    ends = [] if args.checkpoint and ":" in args.checkpoint else events.read(checkpoint.run.folder, "end")
    if ends and isinstance(last := ends[-1].get("step"), int) and last > checkpoint.meta.get("step", last):
        tell(f"these are the weights of step {step}; the run went on to step {last}", "yellow")
    left = [key for key, place in models[name].items() if place is None]
    if left:
        tell(
            f"warning: {len(left)} of {len(models[name])} weights did not change in training and are left to set-up. "
            "Build the model as the script does, then call load_state_dict(weights, strict=False). Not in the file:",
            "yellow",
        )
        for key in left:
            tell(f"  {display.plain(key)}")
    return 0


def _load(candidates: list[Checkpoint], rank: int) -> tuple[Checkpoint, list[LoopSnapshot]]:
    for checkpoint in candidates[:-1]:
        try:
            with display.progress("checking") as progress:
                return checkpoint, checkpoint.load(rank, progress=progress, check_all_ranks=False)
        except Damaged as error:
            tell(f"warning: {error}; trying the checkpoint before", "yellow")
    with choosing.remedy_for_damage(), display.progress("checking") as progress:
        return candidates[-1], candidates[-1].load(rank, progress=progress, check_all_ranks=False)


def _choose(typed: str | None, known: list[str], source: str) -> str:
    if not known:
        raise DetrainError(f"{source} holds no model; `detrain-rewrite checkpoints show` lists what it holds")
    if typed is None and len(known) == 1:
        return known[0]
    if typed is None or typed not in known:
        cause = f"{source} holds several models" if typed is None else f"{source} holds no model named {typed!r}"
        raise DetrainError(f"{cause}; name one of {display.plain(known)}")
    return typed
