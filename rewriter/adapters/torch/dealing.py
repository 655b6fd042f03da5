"""Deal the samples that a loader has yet to give among another number of ranks.

Each iterator logs the indices that it draws. A resume takes what any old rank has seen out of the epoch's order, and
gives each new rank a list of batches from the rest. PyTorch shows neither the indices nor a way to replace them, hence
the private names.
"""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Callable, Collection
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, dataloader

from rewriter.plugin import ITEMS, PROBLEM, Host, Inexact, Instance, blank, debug, require

LOG = "_detrain_drawn"
"""An iterator's attribute. Batch `n` of those after `before` ends at `indices[ends[n]]`, and the pass after `total`."""


def install(host: Host) -> None:
    base = dataloader._BaseDataLoaderIter
    require(base, "_next_index", "_reset")

    def next_index(original: Callable[..., Any], iterator: Any) -> Any:
        drawn = original(iterator)
        log = vars(iterator).get(LOG) or vars(iterator).setdefault(LOG, _new_log())
        if type(drawn) in (list, int) and not isinstance(iterator._dataset, IterableDataset):
            with debug.suppress(TypeError, OverflowError):  # The log falls behind, and that is seen when it is needed.
                log["indices"].extend(drawn if type(drawn) is list else (drawn,))
                log["ends"].append(len(log["indices"]))
        return drawn

    def reset(original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        vars(iterator).pop(LOG, None)
        original(iterator, *args, **kwargs)

    host.wrap(base, "_next_index", next_index)
    host.wrap(base, "_reset", reset)
    host.register(dataloader._SingleProcessDataLoaderIter, Plain(host))
    host.register(DistributedSampler, Sampler(host))


def _new_log(seen: Collection[int] = (), before: int = 0, total: int | None = None) -> dict[str, Any]:
    return {"indices": array("q", seen), "ends": array("q", [len(seen)]), "before": before, "total": total}


class Dealt:
    """The methods that the handlers of both kinds of iterator have."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def share(self, obj: Any) -> dict[str, Any]:
        given, log = obj._num_yielded if hasattr(obj, "_dataset") else 0, vars(obj).get(LOG) or _new_log()
        note: dict[str, Any] = {ITEMS: given, "ranks": self._host.ranks, "over": _is_over(obj, log)}
        if note["over"]:
            return note
        if (problem := _problem(obj)) or given - log["before"] >= len(log["ends"]):
            return note | {PROBLEM: problem or "it is not known which samples a DataLoader has given"}
        seen = log["indices"][: log["ends"][given - log["before"]]]
        return note | {"seen": seen.tobytes(), "samples": len(obj._dataset), "own": len(_sampler(obj))}

    def reshard_problem(self, obj: Any, notes: list[dict[str, Any]]) -> str | None:
        if all(note["over"] for note in notes):
            return None
        if any(note["over"] for note in notes):
            return "a DataLoader had run out on some ranks only"
        if problem := _problem(obj):
            return problem
        if notes[0]["samples"] != len(obj._dataset):
            return f"a DataLoader's dataset had {notes[0]['samples']} samples, and now has {len(obj._dataset)}"
        if self._host.ranks > 1 and not (_is_stock(_sampler(obj)) or _is_own_pass(obj, notes)):
            return f"only the {type(_sampler(obj)).__name__} knows how to share its samples out among the ranks"
        return None

    def reshard(self, obj: Any, notes: list[dict[str, Any]]) -> int | None:
        if problem := self.reshard_problem(obj, notes):
            raise Inexact(f"cannot go on: {problem}")
        given, batches, seen = notes[0][ITEMS], list[Any](), list[int]()
        if not notes[0]["over"]:
            sampler, is_own = _sampler(obj), _is_own_pass(obj, notes)
            _renumber(self._host, sampler, notes[0]["ranks"])
            drawn = [index for note in (notes[:1] if is_own else notes) for index in array("q", note["seen"])]
            rank, ranks = (sampler.rank, sampler.num_replicas) if _is_stock(sampler) else (0, 1)
            order, gone = _whole_order(sampler), set(drawn)
            has_repeats = len(set(order)) < len(order)  # Then no sample is owed a turn, and only their number counts.
            rest = order[len(drawn) :] if has_repeats else [index for index in order if index not in gone]
            batching = obj._index_sampler if obj._auto_collation else BatchSampler((), 1, drop_last=False)
            batches = deal(rest, rank, ranks, batching.batch_size, batching.drop_last)
            batches = batches if obj._auto_collation else [index for [index] in batches]
            seen = drawn if rank == 0 else []  # For the next change of ranks.
        self.go_on_with(obj, batches, _new_log(seen, given, given + len(batches)))
        obj._num_yielded = given
        return None if notes[0]["over"] and not _has_length(obj) else max(0, len(obj) - len(batches))

    def go_on_with(self, obj: Any, batches: list[Any], log: dict[str, Any]) -> None:
        raise NotImplementedError


class Plain(Dealt, Instance):
    """The iterator of a loader that has no workers."""

    def ranked_parts(self, obj: Any) -> Collection[Any]:
        return "_sampler_iter", LOG

    def go_on_with(self, obj: Any, batches: list[Any], log: dict[str, Any]) -> None:
        vars(obj).update({"_sampler_iter": iter(batches), LOG: log})


def restart_workers(iterator: Any, loader: Any, batches: list[Any], log: dict[str, Any]) -> None:
    """Give an iterator new workers, whose first pass is over `batches`. Later passes go by the `loader`'s sampler."""
    steered, usual = blank(type(loader)), iterator._index_sampler
    vars(steered).update(vars(loader), **{"batch_sampler" if iterator._auto_collation else "sampler": batches})
    iterator._shutdown_workers()
    type(iterator).__init__(iterator, steered)
    iterator._index_sampler = usual
    begun = vars(iterator).get(LOG) or _new_log()  # The workers have been sent their first batches.
    log["ends"].extend(len(log["indices"]) + end for end in begun["ends"][1:])
    log["indices"].extend(begun["indices"])
    vars(iterator)[LOG] = log


def deal(samples: list[int], rank: int, ranks: int, size: int, drop_last: bool) -> list[list[int]]:
    """Return one rank's batches. Every rank gets as many, since each step has collectives, and none is empty."""
    steps = len(samples) // (ranks * size) if drop_last else math.ceil(len(samples) / (ranks * size))
    if len(samples) < steps * ranks:  # There is no other way than a `DistributedSampler`'s: some come twice.
        samples = (samples * ranks)[: steps * ranks]
    own = samples[: steps * ranks * size][rank::ranks]
    batches = [own[start : start + size] for start in range(0, len(own), size)]
    if len(batches) < steps:
        batches[-1:] = batches[-1][: size // 2], batches[-1][size // 2 :]
    return batches


def _has_length(iterator: Any) -> bool:
    with debug.suppress(TypeError, AttributeError, NotImplementedError):
        return len(iterator) >= 0
    return False


def _is_over(iterator: Any, log: dict[str, Any]) -> bool:
    if getattr(iterator, "_shutdown", False):
        return True
    if isinstance(iterator._dataset, IterableDataset):
        return not any(iterator._workers_status) if iterator._num_workers else iterator._dataset_fetcher.ended
    total = len(iterator) if log["total"] is None and _has_length(iterator) else log["total"]
    return total is not None and iterator._num_yielded >= total


def _sampler(iterator: Any) -> Any:
    return iterator._index_sampler.sampler if iterator._auto_collation else iterator._index_sampler


def _problem(iterator: Any) -> str | None:
    batching = type(iterator._index_sampler)
    if isinstance(iterator._dataset, IterableDataset):
        return f"only the {type(iterator._dataset).__name__} knows which of its samples are still to come"
    if iterator._auto_collation and batching.__iter__ is not BatchSampler.__iter__:
        return f"only the {batching.__name__} knows how to make batches of the samples that are still to come"
    return None if _has_length(iterator) else f"the {type(_sampler(iterator)).__name__} has no end"


def _is_stock(sampler: Any) -> bool:
    return type(sampler).__iter__ is DistributedSampler.__iter__


def _is_own_pass(iterator: Any, notes: list[dict[str, Any]]) -> bool:
    """Tell whether each rank goes through the samples by itself, so that there is nothing to share out."""
    sampler = _sampler(iterator)
    return not isinstance(sampler, DistributedSampler) and all(note["own"] == len(sampler) for note in notes)


def _whole_order(sampler: Any) -> list[int]:
    """Return the epoch's samples for all ranks together, without padding."""
    if _is_stock(sampler):
        sampler = copy.copy(sampler)
        _number(sampler, 0, 1)
    return list(map(int, sampler))


def _number(sampler: Any, rank: int, ranks: int) -> None:
    samples = len(sampler.dataset)
    sampler.rank, sampler.num_replicas = rank, ranks
    sampler.num_samples = samples // ranks if sampler.drop_last else math.ceil(samples / ranks)
    sampler.total_size = sampler.num_samples * ranks


def _renumber(host: Host, sampler: Any, old_ranks: int) -> None:
    """One that was made inside the loop has come back with the donor's place among the old ranks."""
    if _is_stock(sampler) and sampler.num_replicas == old_ranks:
        _number(sampler, host.rank, host.ranks)


class Sampler(Instance):
    def __init__(self, host: Host) -> None:
        self._host = host

    def share(self, obj: Any) -> dict[str, Any]:
        return {"ranks": self._host.ranks}

    def reshard(self, obj: Any, notes: list[dict[str, Any]]) -> None:
        _renumber(self._host, obj, notes[0]["ranks"])
