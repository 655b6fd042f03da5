"""`checkpoints export`."""

import argparse
import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from rewriter.cli.checkpoints import choosing, display
from rewriter.cli.console import show, tell
from rewriter.errors import DetrainError
from rewriter.record import events
from rewriter.store import Checkpoint, Damaged, LoopSnapshot
from rewriter.store.export import SHARD, Model, find_models, write_tensors
from rewriter.workspace.project import find_root

if TYPE_CHECKING:
    from rewriter.diagnose.frozen import SetUp

HELP = "write a model's weights as a safetensors file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="its variable's name; needless if there is only one")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: MODEL.safetensors")
    parser.add_argument("--from", dest="checkpoint", metavar="CHECKPOINT", help="default: the one saved last")
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="whose copy to write (default: 0)")
    parser.add_argument(
        "--full", action="store_true", help="include frozen weights, for strict=True; may run the script's set-up"
    )
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def main(args: argparse.Namespace) -> int:
    checkpoint, chains = _load(choosing.candidates(args.checkpoint), args.rank)
    source = f"checkpoint {checkpoint.number} of {checkpoint.run.folder.name}"
    models = {rank: find_models(checkpoint.describe(rank), chains[rank]) for rank in (args.rank, *chains)}
    name = _choose(args.model, list(models[args.rank]), source)
    model = Model({rank: each[name] for rank, each in models.items() if name in each})
    output: Path = args.output or Path(re.sub(r"[^\w.-]+", "_", name).strip("._") + ".safetensors")
    if output.is_dir() or not output.parent.is_dir():
        raise DetrainError(f"cannot write {output}; give -o a file's name in a folder that exists")
    if os.path.lexists(output) and not args.force:
        raise DetrainError(f"{output} exists; give another name with -o, or --force to replace it")
    if output.exists() and not output.is_file():
        raise DetrainError(f"{output} is not a regular file; give another name with -o")
    keys = [key for key in model.sources if args.full or model.is_trained(key)]
    if not keys:
        raise DetrainError(f"training changed none of {name}, so {source} holds none of it; add --full")
    tensors = model.gather(keys, chains, _remade(checkpoint, model, keys, may_run=args.full))
    if args.full:
        tensors = [dataclasses.replace(tensor, name=model.plain_name(tensor.name)) for tensor in tensors]
    step = display.plain(checkpoint.meta.get("step"))
    # Transformers refuses a file whose metadata does not name a framework.
    metadata = {"format": "pt", "model": name, "run": checkpoint.run.folder.name, "step": step}
    write_tensors(Path(os.path.realpath(output)), tensors, metadata)
    size = display.size(output.stat().st_size)
    show(f"wrote {output}: {display.counted(len(tensors), 'tensor')} of {name} at step {step} ({size}), from {source}")
    ends = [] if args.checkpoint and ":" in args.checkpoint else events.read(checkpoint.run.folder, "end")
    if ends and isinstance(last := ends[-1].get("step"), int) and last > checkpoint.meta.get("step", last):
        tell(f"these are the weights of step {step}; the run went on to step {last}", "yellow")
    left = [key for key in model.sources if not (args.full or model.is_trained(key))]
    if left:
        tell(
            f"warning: {len(left)} of {len(model.sources)} weights did not change in training and are left to set-up. "
            "Add --full, or build the model as the script does and call load_state_dict(weights, strict=False). "
            "Not in the file:",
            "yellow",
        )
        for key in left:
            tell(f"  {display.plain(key)}")
    return 0


def _remade(checkpoint: Checkpoint, model: Model, keys: list[str], may_run: bool) -> dict[str, memoryview]:
    """Return the memory that these weights need and that the checkpoint leaves to set-up, by its digest."""
    wanted = {digest: key for key in keys for digest in model.missing(key)}
    if not wanted:
        return {}
    if None in wanted:
        raise DetrainError(f"the checkpoint does not say what {wanted[None]} held; save the model from the script")
    if not may_run:
        raise DetrainError(f"training changed only some shards of {next(iter(wanted.values()))}; add --full")
    is_sharded = any(len(model.sources[key]) > 1 for key in wanted.values())
    return _set_up(checkpoint).remake({str(digest): key for digest, key in wanted.items()}, is_sharded, tell)


def _set_up(checkpoint: Checkpoint) -> "SetUp":
    """Find the run's script in this project. Only now is the code loaded that reads and runs scripts."""
    from rewriter.cli.options import config_of
    from rewriter.diagnose.frozen import SetUp
    from rewriter.launch.target import Target

    record, root = checkpoint.run.record, find_root(Path.cwd())
    script, folder = root / record.get("script", ""), root / (record.get("identity") or {}).get("folder", "")
    need = "the frozen weights are not in the checkpoint, and only the script's set-up can make them"
    if not (script.is_file() and folder.is_dir() and script.resolve().is_relative_to(root.resolve())):
        raise DetrainError(f"{need}; run this in the project that has {display.plain(record.get('script'))}")
    if record.get("args_hash"):
        raise DetrainError(f"{need}, but its arguments held a secret that was not stored; leave out --full")
    target = Target.of_script(str(script), record.get("args", []))
    config = config_of(argparse.Namespace(seed=None, loop=[], from_trace=None), target)
    return SetUp(checkpoint, target, config, folder)


def _load(candidates: list[Checkpoint], rank: int) -> tuple[Checkpoint, dict[int, list[LoopSnapshot]]]:
    for checkpoint in candidates[:-1]:
        try:
            return checkpoint, _chains(checkpoint, rank)
        except Damaged as error:
            tell(f"warning: {error}; trying the checkpoint before", "yellow")
    with choosing.remedy_for_damage():
        return candidates[-1], _chains(candidates[-1], rank)


def _chains(checkpoint: Checkpoint, rank: int) -> dict[int, list[LoopSnapshot]]:
    """Load a rank's part, and the others' too if a model is sharded."""
    models = find_models(checkpoint.describe(rank)).values()
    with display.progress("checking") as progress:
        if not any(source.view.get("dtype") == SHARD for model in models for source in model.values()):
            return {rank: checkpoint.load(rank, progress=progress, check_all_ranks=False)}
        chains = checkpoint.load_all(progress)
    if len({tuple(snapshot.meta["step"] for snapshot in chain[-1:]) for chain in chains}) > 1:
        raise Damaged(f"the ranks' parts of checkpoint {checkpoint.number} are of different steps")
    return dict(enumerate(chains))


def _choose(typed: str | None, known: list[str], source: str) -> str:
    if not known:
        raise DetrainError(f"{source} holds no model; `detrain-rewrite checkpoints show` lists what it holds")
    if typed is None and len(known) == 1:
        return known[0]
    if typed is None or typed not in known:
        cause = f"{source} holds several models" if typed is None else f"{source} holds no model named {typed!r}"
        raise DetrainError(f"{cause}; name one of {display.plain(known)}")
    return typed
