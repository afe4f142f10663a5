"""How much of a gradient survives its way back through an untrained GRU."""

import autograd.numpy as np
from autograd import grad

import npseq2seq as ns
from npseq2seq.ops.gru_weights import gru_shapes
from npseq2seq.study.plots import BLUE, INK, ORANGE, picture

H, S = 32, 31
LINES = ((3, "o-", BLUE), (0, "s--", ORANGE), (-3, "^:", INK))  # added to z's bias

rng = np.random.default_rng(0)
drawn = {name: rng.uniform(-1, 1, size) / H**0.5 for name, size in gru_shapes(H, H, "_l0").items()}
inputs = rng.normal(size=(1, S, H))


def loss(x, params):
    return np.sum(ns.gru(params, x)[1])


with picture("docs/figures/backward.svg", (6.6, 3.8)) as figure:
    axes = figure.subplots()
    for bias, style, colour in LINES:
        params = {**drawn, "bias_ih_l0": drawn["bias_ih_l0"] + np.repeat([0, bias, 0], H)}
        norms = np.linalg.norm(grad(loss)(inputs, params)[0], axis=-1)[::-1]
        label = f"z ≈ {1 / (1 + np.exp(-bias)):.2f}"
        axes.plot(np.log10(norms), style, c=colour, ms=3.5, label=label)
    axes.set(xlabel="steps back from the last state", ylabel="size of the gradient at that input")
    axes.set_yticks(range(-20, 1, 5), [f"1e{p}" if p else "1" for p in range(-20, 1, 5)])
    axes.grid(axis="y", alpha=0.3)
    axes.legend(title="update gate")
