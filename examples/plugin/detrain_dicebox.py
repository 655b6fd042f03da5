"""The adapter for dicebox. It is imported only after a script has imported dicebox."""

from typing import Any

import dicebox

from rewriter.plugin import Host, Parts, Recipe, TypeHandler, derive


def install(host: Host) -> None:
    def seed(value: int) -> None:
        dicebox.set_state(derive(value, "dicebox") % 2**64)

    seed(host.seed)
    host.add_global_state("dicebox", dicebox.get_state, dicebox.set_state, seed)
    host.register(dicebox.Deck, DeckHandler())


class DeckHandler(TypeHandler):
    """A deck's only attribute is a number. Its cards lie in the library."""

    def read(self, obj: Any) -> Parts:
        return {"cards": tuple(obj.peek())}

    def write(self, obj: Any, parts: Parts) -> None:
        obj.stack(parts["cards"])

    def recipe(self, obj: Any) -> Recipe:
        return empty_deck, ()


def empty_deck() -> Any:
    """Checkpoints name this function, so it must stay here."""
    return dicebox.Deck(0)
