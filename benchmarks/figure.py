"""What a benchmark is given, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median


@dataclass
class Options:
    folder: Path
    megabytes: int
    rounds: int
    seconds: float

    @property
    def process_rounds(self) -> int:
        return max(1, self.rounds - 2)


@dataclass
class Figure:
    """One sample of ours, of the baseline and of each peer for every round. Ratios are taken within a round."""

    what: str
    against: str
    ours: list[float]
    baseline: list[float]
    target: float | None
    unit: str = "s"
    peers: dict[str, list[float]] = field(default_factory=dict)
    note: str = ""
    # A condition other than the ratio, such as exactness, that must hold as well.
    sound: bool = True

    def ratios(self, samples: list[float]) -> list[float]:
        return [sample / base for sample, base in zip(samples, self.baseline, strict=True)]

    @property
    def ratio(self) -> float:
        return median(self.ratios(self.ours))

    @property
    def peer_ratios(self) -> dict[str, float]:
        return {name: median(self.ratios(samples)) for name, samples in self.peers.items()}

    @property
    def verdict(self) -> str:
        """Where rounds fall on both sides of the target, the median may be noise, and the verdict says so."""
        if not self.sound:
            return "no"
        if self.target is None:
            return ""
        within = [ratio <= self.target for ratio in self.ratios(self.ours)]
        word = "yes" if self.ratio <= self.target else "no"
        return word if len(set(within)) == 1 else f"{word} (met in {sum(within)} of {len(within)} rounds)"


def times(ratio: float) -> str:
    return f"{ratio:.3f}x" if abs(ratio - 1) < 0.05 else f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def table(figures: list[Figure]) -> str:
    lines = ["| What | Against | Ours | Range | Peers | Target | Met |", "|---|---|---|---|---|---|---|"]
    for figure in figures:
        ratios = figure.ratios(figure.ours)
        cells = (
            figure.what + (f" ({figure.note})" if figure.note else ""),
            f"{figure.against}, {_amount(median(figure.baseline), figure.unit)}",
            f"**{times(figure.ratio)}**, {_amount(median(figure.ours), figure.unit)}",
            f"{times(min(ratios))} to {times(max(ratios))}" if len(ratios) > 1 else "",
            "; ".join(f"{name} {times(ratio)}" for name, ratio in figure.peer_ratios.items()),
            "" if figure.target is None else f"{figure.target:g}x",
            figure.verdict,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _amount(value: float, unit: str) -> str:
    scales = {"s": (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)), "B": (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))}
    name, scale = next((each for each in scales[unit] if abs(value) >= 0.9995 * each[1]), scales[unit][-1])
    return f"{value / scale:.3g} {name}"
