"""Pyro keeps the parameters of `pyro.param` and of its guides in one global store. Its draws are PyTorch's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyro
from pyro.distributions import constraints

from rewriter.state.code import imported
from rewriter.state.handler import Recipe
from rewriter.state.instances import INSTANCE, Instance
from rewriter.state.opaque import Remade

if TYPE_CHECKING:
    from rewriter.process import Process


def install(process: Process) -> None:
    store = pyro.get_param_store()
    process.library_objects["pyro.get_param_store()"] = store
    the_store = Store()
    process.handlers.register(type(store), lambda each: the_store if each is store else INSTANCE)
    # Pyro tests `constraint is constraints.real`, so a copy would not do.
    names = {id(value): name for name, value in vars(constraints).items() if isinstance(value, constraints.Constraint)}
    named = Remade(lambda each: (imported, (constraints.__name__, names[id(each)])))
    process.handlers.register(constraints.Constraint, lambda each: named if id(each) in names else INSTANCE)


class Store(Instance):
    def recipe(self, obj: Any) -> Recipe:
        """For a script that first imports Pyro inside its loop."""
        return pyro.get_param_store, ()
