"""The two-unit GRU of the textbook's second chapter, over eight inputs."""

import numpy as np

from npseq2seq.ops.gru import gru_step
from npseq2seq.ops.gru_weights import split_gates
from npseq2seq.study.plots import BLUE, ORANGE, picture

INPUTS = [1, 0, 0, 0, 1, 0, 0, 0]
PARAMS = {
    "weight_ih": np.array([[0.0], [-2], [-4], [0], [1], [-1]]),
    "weight_hh": np.array([[0.0, 0], [0, 0], [0, 0], [0, 0], [0, 0], [2, 0]]),
    "bias_ih": np.array([0.0, 0, 2, 0, 0, 0]),
    "bias_hh": np.zeros(6),
}

steps, h = [], np.zeros(2)
for x in INPUTS:
    steps.append(gru_step(split_gates(PARAMS), np.array([x], float), h))
    h = steps[-1].h

with picture("docs/figures/gru.svg", (9, 2.9)) as figure:
    titles = ("reset gate r", "update gate z", "candidate n", "state h")
    by_gate = np.swapaxes(steps, 0, 1)  # (4, steps, units)
    for axes, title, values in zip(figure.subplots(1, 4), titles, by_gate, strict=True):
        axes.axhline(0, c="0.8", lw=0.8)
        axes.plot(values[:, 0], "o-", c=BLUE, ms=5, label="unit 1")
        axes.plot(values[:, 1], "s--", c=ORANGE, ms=4, label="unit 2")
        axes.set_xticks(range(len(INPUTS)), INPUTS)
        limits = (0, 1) if "gate" in title else (-1, 1)
        axes.set(title=title, xlabel="input x", ylim=limits, yticks=np.linspace(*limits, 3))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
