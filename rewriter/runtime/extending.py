"""What a script can tell us about its state. Both calls do nothing where `start` has not run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from rewriter.process import current
from rewriter.state.builtin.pickled import ByFunctions

T = TypeVar("T")


def register(
    cls: type[T],
    save: Callable[[T], Any],
    load: Callable[[T, Any], object],
    *,
    make: Callable[[], T] | None = None,
) -> None:
    """Say how to save instances of `cls` and of its subclasses.

    `save(obj)` returns the state, and `load(obj, state)` writes it into an existing object. `make()` returns a blank
    one, and is needed only for objects that are made inside the loop and outlive an iteration.
    """
    if not isinstance(cls, type) or not callable(save) or not callable(load):
        raise TypeError("register takes a class, a function that saves an instance, and a function that loads one")
    if process := current():
        process.handlers.register(cls, ByFunctions(save, load, make))


def exclude(*what: object) -> None:
    """Leave variables, given by name, or objects out of checkpoints. After a resume they are as set-up made them."""
    if process := current():
        for each in what:
            if isinstance(each, str):
                process.handlers.excluded_names.add(each)
            else:
                process.handlers.excluded[id(each)] = each
