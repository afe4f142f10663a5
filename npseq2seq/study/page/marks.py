"""The page's small parts: a vector, a bar, a table and a heat map. Each gives its number too."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.study.stages import printable

_DEPTHS = 6  # shades of a heat map, .d0 to .d5 in page.css


def text(words: str) -> str:
    """Anything that came from a user or a model file goes through here."""
    return escape(printable(words))


def number(value: float, places: int = 3) -> str:
    return f"{round(float(value), places) + 0.0:.{places}f}".replace("-", "−")  # −0.0 + 0.0 is 0.0


def strip(values: Array, low: float, high: float) -> str:
    """Every entry as a bar from zero, on an axis from `low` to `high`."""
    heights = np.rint(np.nan_to_num(-40 * values / (high - low))).astype(int)
    outline = "".join(f"V{height}h1" for height in heights.tolist())
    return (
        f'<svg class="strip" viewBox="0 {-40 * high / (high - low):g} {len(values)} 40" '
        f'preserveAspectRatio="none" aria-hidden="true"><path d="M0 0{outline}V0z"/></svg>'
    )


def vector(values: Array, bound: float | None = None) -> str:
    """The whole vector as bars, and its first entries as numbers."""
    bound = bound or float(np.max(np.abs(values))) or 1.0
    first = " ".join(map(number, values[:4])) + (" …" if len(values) > 4 else "")
    return (
        f'<div class="vector">{strip(values, -bound, bound)}<span class="numbers">{first}</span>'
        f'<span class="scale">axis ±{bound:.3g}</span></div>'
    )


def bar(share: float, start: float = 0.0) -> str:
    return f'<i class="bar" style="width:{share:.1%};margin-left:{start:.1%}"></i>'


def ranking(rows: Iterable[tuple[str, float, str]], best: int) -> str:
    """Rows of a word, a number and a bar. The row `best` is marked."""
    lines = (
        f'<tr{" class=best" * (row == best)}><th scope="row">{text(word)}</th>'
        f'<td class="numbers">{number(value)}</td><td>{drawn}</td></tr>'
        for row, (word, value, drawn) in enumerate(rows)
    )
    return f'<table class="ranking">{"".join(lines)}</table>'


def heat_map(
    name: str,
    shares: Array,
    rows: Sequence[str],
    columns: Sequence[str],
    totals: Array | None = None,
) -> str:
    """`shares` (T, S), each from 0 to 1, and perhaps what each row is a share of."""
    depths = np.minimum(np.nan_to_num(shares) * _DEPTHS + 0.7, _DEPTHS - 1).astype(int)
    head = "".join(f'<th scope="col"><span>{text(word)}</span></th>' for word in columns)
    if totals is not None:
        head += '<th scope="col" class="total">total</th>'
    body = []
    for t, word in enumerate(rows):
        peak = np.argmax(shares[t])
        cells = "".join(
            f'<td class="d{depths[t, j]}{" peak" if j == peak else ""}">{_short(share)}</td>'
            for j, share in enumerate(shares[t])
        )
        if totals is not None:
            cells += f'<td class="total">{totals[t]:.2g}</td>'
        body.append(f'<tr data-step="{t}"><th scope="row">{text(word)}</th>{cells}</tr>')
    return (
        f'<div class="scroll" tabindex="0" role="region" aria-label="{name}"><table class="map">'
        f"<thead><tr><td></td>{head}</tr></thead><tbody>{''.join(body)}</tbody></table></div>"
    )


def _short(share: float) -> str:
    return "·" if share < 0.005 else f"{share:.2f}".removeprefix("0")
