"""Attention in two dimensions: two queries read the same three rows."""

import numpy as np

import npseq2seq as ns
from npseq2seq.study.plots import BLUE, INK, ORANGE, picture

WORDS = ("a", "red", "apple")
K = np.array([[1.0, 0.0], [0.5, 1.0], [-1.0, 0.5]])
QUERIES = np.array([[1.0, 2.0], [-1.5, 0.0]])

with picture("docs/figures/qkv.svg", (8.4, 3.9)) as figure:
    contexts, weights = ns.attention(QUERIES, K, K)
    panels = figure.subplots(1, 2)
    for axes, q, context, alpha in zip(panels, QUERIES, contexts, weights, strict=True):
        axes.fill(*K.T, c=BLUE, alpha=0.08)
        axes.scatter(*K.T, s=30 + 420 * alpha, c=BLUE)
        for word, row, share in zip(WORDS, K, alpha, strict=True):
            place = (row[0] + 0.2, row[1]) if row[0] > 0 else (row[0], row[1] + 0.45)
            side = "left" if row[0] > 0 else "center"
            axes.text(*place, f"{word}\nα = {share:.2f}", ha=side, va="center", c=BLUE)
        axes.annotate("", q, (0, 0), arrowprops={"arrowstyle": "-|>", "color": INK, "shrinkA": 0})
        axes.text(*(q + 0.12 * q / np.linalg.norm(q)), "Q", ha="center", va="center", size=12)
        axes.plot(*context, "*", c=ORANGE, ms=15, mec="white", label="the context, α V")
        title = f"Q = ({q[0]:g}, {q[1]:g})".replace("-", "−")
        axes.set(title=title, aspect="equal", xlim=(-1.9, 2.1), ylim=(-0.4, 2.3))
        axes.set(xticks=(-1, 0, 1, 2), yticks=(0, 1, 2))
    panels[0].legend(loc="upper left")
