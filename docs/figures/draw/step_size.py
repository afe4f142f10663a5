"""The error of a difference quotient against its step, for f(x) = exp(sin x) at x = 1."""

import numpy as np

from npseq2seq.study.plots import BLUE, INK, ORANGE, picture


def f(x):
    return np.exp(np.sin(x))


def central(h, dtype=np.float64):
    return (f((1 + h).astype(dtype)) - f((1 - h).astype(dtype))) / (2 * h)


exponents = np.linspace(-16, 0, 161)
h, true = 10**exponents, np.cos(1) * f(1)
CURVES = {
    "central, float32": (central(h, np.float32), ":", ORANGE),
    "forward": ((f(1 + h) - f(1)) / h, "-.", "#2b8a3e"),
    "central": (central(h), "-", BLUE),
    "extrapolated": ((4 * central(h / 2) - central(h)) / 3, "--", INK),
}

with picture("docs/figures/step_size.svg", (7.4, 4.2)) as figure:
    axes = figure.subplots()
    for label, (estimate, style, colour) in CURVES.items():
        error = np.maximum(np.abs(estimate / true - 1), 1e-16)
        axes.plot(exponents, np.log10(error), style, c=colour, lw=1.4, label=label)
    ticks = range(-16, 1, 4)
    names = [f"1e{power}" if power else "1" for power in ticks]
    axes.set_xticks(ticks, names)
    axes.set_yticks(ticks, names)
    axes.set(xlabel="step h", ylabel="relative error of the derivative", ylim=(-16, 1))
    axes.text(-14.8, -8.5, "rounding:\nε / h", c=INK)
    axes.text(-1.5, -12, "truncation:\nh, h² or h⁴", c=INK)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
