"""Pyro keeps the parameters of `pyro.param` and of its guides in one global store. Its draws are PyTorch's."""

from __future__ import annotations

from typing import Any

import pyro
from pyro.distributions import constraints

from rewriter.plugin import Host, Instance, Recipe, Recreated, imported


def install(host: Host) -> None:
    store = pyro.get_param_store()
    host.add_global_object("pyro.get_param_store()", store)
    the_store, ordinary = Store(), Instance()
    host.register(type(store), lambda each: the_store if each is store else ordinary)
    # Pyro tests `constraint is constraints.real`, so a copy would not do.
    names = {id(value): name for name, value in vars(constraints).items() if isinstance(value, constraints.Constraint)}
    named = Recreated(lambda each: (imported, (constraints.__name__, names[id(each)])))
    host.register(constraints.Constraint, lambda each: named if id(each) in names else ordinary)


class Store(Instance):
    def recipe(self, obj: Any) -> Recipe:
        """For a script that first imports Pyro inside its loop."""
        return pyro.get_param_store, ()
