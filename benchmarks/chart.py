"""The figures as horizontal bars. Each group has its own scale, since only bars of one group compare."""

from html import escape

from benchmarks.figure import Figure, times

_WIDTH, _LABELS, _BARS, _LINE = 760, 190, 490, 20
_OURS, _PEER, _INK = "#1f6feb", "#afb8c1", "#24292f"


def draw(figures: list[Figure]) -> str:
    shapes = [_text(12, 20, "Cost as a multiple of the baseline; shorter is better.")]
    y = 34
    for figure in figures:
        if figure.target is None:
            continue
        bars = {"detrain-rewrite": figure.ratio, **figure.peer_ratios}
        scale = _BARS / max(bars.values())
        shapes.append(_text(12, y + 16, f"{figure.what}, against {figure.against}", 'font-weight="600"'))
        y += _LINE + 4
        for index, (name, ratio) in enumerate(bars.items()):
            length, colour = max(1.0, ratio * scale), _PEER if index else _OURS
            shapes.append(_text(_LABELS - 8, y + 12, name, 'text-anchor="end"'))
            shapes.append(f'<rect x="{_LABELS}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>')
            shapes.append(_text(_WIDTH - 12, y + 12, times(ratio), 'text-anchor="end"'))
            y += _LINE
        y += 6
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 6}" viewBox="0 0 {_WIDTH} {y + 6}" '
            f'font-family="sans-serif" font-size="12" fill="{_INK}">',
            '<rect width="100%" height="100%" fill="#ffffff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words.replace("`", ""))}</text>'
