"""Hugging Face's datasets. A stream reads through Arrow's readers and threads of its own, so it is moved by replay."""

from __future__ import annotations

import re
import types
from typing import Any

from datasets import iterable_dataset

from rewriter.plugin import Host, Instance, TypeHandler, Unreadable, require


def install(host: Host) -> None:
    stream = StreamHandler("a streaming dataset is resumed only where the loop itself iterates over it")

    ordinary = host.handler_of(_ for _ in ())

    def choose(generator: Any) -> TypeHandler | None:
        return stream if generator.gi_code.co_filename == iterable_dataset.__file__ else ordinary

    require(iterable_dataset, "_BaseExamplesIterable")  # The stages of a stream have no public class.
    host.register(types.GeneratorType, choose)
    for cls in (iterable_dataset.IterableDataset, iterable_dataset._BaseExamplesIterable):
        host.register(cls, StreamStageHandler())


class StreamHandler(Unreadable):
    def last_item(self, obj: Any) -> str | None:
        # Its shuffle buffer may hold values that a `map` drew from an RNG which the loop's body uses too.
        example = obj.gi_frame and obj.gi_frame.f_locals.get("example")
        return re.sub("0x[0-9a-fA-F]+", "", repr(example))


class StreamStageHandler(Instance):
    """It notes how far it has read. Restored before the replay, that would make it skip as much again."""

    ignored = frozenset({"_state_dict"})
