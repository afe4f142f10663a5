"""Exact translations against sentence length, as `benchmarks.sentence_length` measured them."""

import json
from pathlib import Path

from npseq2seq.study.plots import BLUE, INK, ORANGE, picture

STYLES = {
    "luong": (ORANGE, "o", "-"),
    "dot": (BLUE, "s", "-"),
    "plain": (INK, "^", "--"),
    "fixed": ("#8891a0", "D", ":"),
}
measured = json.loads(Path(__file__).with_suffix(".json").read_text())

with picture("docs/figures/context_length.svg", (6.4, 3.8)) as figure:
    axes = figure.subplots()
    for name, (colour, marker, line) in STYLES.items():
        axes.plot(
            measured["bands"], measured["exact"][name], line, c=colour, marker=marker, label=name
        )
    axes.set(
        xlabel="source tokens (synthetic sentences)", ylabel="exactly right, %", ylim=(-4, 104)
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
