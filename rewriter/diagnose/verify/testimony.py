"""What one rank of one run reported."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Leaf = list[str]


@dataclass
class Testimony:
    opening: dict[str, Any] = field(default_factory=dict)
    observations: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By step. Step 0 is the end of set-up."""
    is_held: bool = False

    def hear(self, report: dict[str, Any]) -> None:
        if "pid" in report:  # A process that falls back on an earlier checkpoint starts again.
            self.selector, self.observations = report, {}
        elif "step" in report:
            self.observations[report["step"]] = report
        else:
            self.is_held = True

    @property
    def steps(self) -> list[int]:
        return [step for step, report in self.observations.items() if step and not report["is_end"]]

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(file for report in self.observations.values() for file in report["files"]))

    @property
    def lines(self) -> list[tuple[str, int, bool]]:
        """The lines that ran, each with whether it did so in another thread. Only a run with a trail has them."""
        return [tuple(line) for report in list(self.observations.values())[-1:] for line in report["lines"]]

    def states(self) -> Iterator[tuple[int, dict[str, Leaf]]]:
        """Yield the whole state at each step. It is one dictionary, changed in place."""
        state: dict[str, Leaf] = {}
        for step, report in self.observations.items():
            state.update(report["changed"])
            for path in report["gone"]:
                del state[path]
            yield step, state

    def moving(self) -> set[str]:
        """Return the paths whose values were not there from the first, or did not stay."""
        later = list(self.observations.values())[1:]
        return {path for report in later for path in report["changed"]}
