"""`checkpoints show`."""

import argparse
import math
from typing import Any

from rewriter.cli.checkpoints import choosing, display, listing
from rewriter.cli.console import show
from rewriter.store.export import find_models
from rewriter.store.snapshot import StoredChunks, StoredSnapshot

HELP = "show what a checkpoint holds, under the script's own names"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT", help="default: the one saved last")
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="whose part to show (default: 0)")
    parser.add_argument("--check", action="store_true", help="also read every byte, and fail if any is damaged")
    parser.add_argument("--json", action="store_true", help="print JSON, with every tensor")


def main(args: argparse.Namespace) -> int:
    checkpoint = choosing.candidates(args.checkpoint)[0]
    with choosing.remedy_for_damage():
        snapshots = checkpoint.describe(args.rank)
        if args.check:
            with display.progress("checking") as progress:
                checkpoint.load(args.rank, progress=progress)
    facts = {
        "run": listing.describe_run(checkpoint.run),
        **listing.describe_checkpoint(checkpoint),
        "rank": args.rank,
        "checked": args.check,
        "links": list(map(_describe_snapshot, snapshots)),
        "models": [
            {
                "name": name,
                "stored": [key for key, source in weights.items() if source.is_trained],
                "left_to_setup": [key for key, source in weights.items() if not source.is_trained],
            }
            for name, weights in find_models(snapshots).items()
        ],
    }
    if args.json:
        display.as_json(facts)
    else:
        _print(facts, display.age(checkpoint.time))
    return 0


def _describe_snapshot(snapshot: StoredSnapshot) -> dict[str, Any]:
    return {
        **{key: snapshot.meta.get(key) for key in ("loop", "count", "ended")},
        "bytes": sum(extent.size for extent in snapshot.extents()),
        "variables": snapshot.meta.get("variables", []),
        "tensors": [
            *(
                {"name": name, "dtype": dtype, "shape": shape, "bytes": extent.size, "file": extent.file}
                for name, dtype, shape, extent in snapshot.tensors
            ),
            *map(_describe_chunks, snapshot.chunked),
        ],
    }


def _describe_chunks(tensor: StoredChunks) -> dict[str, Any]:
    name, dtype, shape, layout, extents = tensor
    chunks = {
        "size": layout.chunk_size,
        "stored": len(extents),
        "left_to_setup": math.ceil(layout.size / layout.chunk_size) - len(extents),
        "files": sorted({extent.file for extent in extents.values()}),
    }
    return {"name": name, "dtype": dtype, "shape": shape, "bytes": layout.size, "file": None, "chunks": chunks}


def _print(facts: dict[str, Any], age: str) -> None:
    show(listing.headline(facts["run"]), "bold")
    where = display.plain(f"step {facts['step']}, {display.plain(facts['position'])}")
    show(f"checkpoint {facts['number']}: {where}; {display.size(facts['bytes'])}, saved {age}")
    show(facts["path"])
    if facts["checked"]:
        show("every checksum holds", "green")
    for snapshot in facts["links"]:
        done = (
            f"{'ended' if snapshot['ended'] else 'saved'} after {display.counted(snapshot['count'] or 0, 'iteration')}"
        )
        show(f"\nloop at {display.plain(snapshot['loop'])}, {done} ({display.size(snapshot['bytes'])})", "bold")
        variables = sorted(snapshot["variables"], key=lambda variable: (-variable["bytes"], variable["name"]))
        rows = [
            (each["name"], each["type"], display.size(each["bytes"]) if each["bytes"] else "") for each in variables
        ]
        if rows:
            display.table(("variable", "type", "size"), rows, right=("size",))
        else:
            show("  no variable had changed")
    if facts["models"]:
        show("\nfor `checkpoints export`", "bold")
        counts = [(model["name"], len(model["stored"]), len(model["left_to_setup"])) for model in facts["models"]]
        headings = ("model", "weights stored", "left to set-up")
        display.table(headings, counts, right=headings[1:])
