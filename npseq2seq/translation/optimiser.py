"""Adam with gradient clipping: PyTorch's dense Adam, in place and a cache's worth at a time.

    m ← β₁ m + (1 − β₁) g        v ← β₂ v + (1 − β₂) g²
    θ ← θ − rate · m̂ / (√v̂ + ε),   where m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ)

We store M = m / (1 − β₁) and V = v / (1 − β₂). That moves every constant factor out of the
arrays, which spares two passes over them:

    M ← β₁ M + g                 V ← β₂ V + g²                 θ ← θ − stride · M / (√V + floor)
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from npseq2seq.arrays import Array

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_BLOCK = 1 << 17  # entries: few enough to stay in cache, enough to hide the cost of a NumPy call
_FLUSH_EVERY = 64  # steps; β₁⁶⁴ ≈ 1e-3, too little to carry a moment from the cut-off to denormal


class Gradient(NamedTuple):
    values: Array
    rows: Array | None = None  # if given, `values` holds these rows; all others are zero


def norm_of(gradients: Mapping[str, Gradient]) -> float:
    """The length of all the gradients as one vector."""
    return math.sqrt(sum(float(np.vdot(g.values, g.values)) for g in gradients.values()))


def clip_factor(norm: float, largest: float) -> float:
    """What brings `norm` down to `largest`, as in PyTorch's clip_grad_norm_. 0 means no limit."""
    return min(1.0, largest / (norm + 1e-6)) if largest else 1.0


class Adam:
    """Changes the arrays of `params`, which must be contiguous, in place."""

    def __init__(self, params: Mapping[str, Array]) -> None:
        self.params = params
        self.first = {name: np.zeros_like(array) for name, array in params.items()}  # M
        self.second = {name: np.zeros_like(array) for name, array in params.items()}  # V
        self.steps = 0  # t
        self._scratch = np.empty(_BLOCK, next(iter(params.values())).dtype)

    def update(self, gradients: Mapping[str, Gradient], rate: float, factor: float = 1.0) -> None:
        """One step along `factor` times the gradients."""
        self.steps += 1
        root = math.sqrt((1 - BETA2) / (1 - BETA2**self.steps))  # √v̂ = root · √V
        stride = rate * (1 - BETA1) / (1 - BETA1**self.steps) / root
        for name, gradient in gradients.items():
            self._update_one(name, gradient, factor, stride, floor=EPSILON / root)
        if self.steps % _FLUSH_EVERY == 0:
            self._flush()

    def _update_one(
        self, name: str, gradient: Gradient, factor: float, stride: float, floor: float
    ) -> None:
        theta, M, V = self.params[name], self.first[name], self.second[name]
        values, rows = gradient
        if rows is not None:  # divided by β, since the loop below decays the sum
            g = factor * values
            M[rows] += g / BETA1
            V[rows] += g * g / BETA2
        theta, M, V, values = (array.reshape(-1) for array in (theta, M, V, values))
        for start in range(0, theta.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            m, v = M[block], V[block]
            scratch = self._scratch[: m.size]
            m *= BETA1
            v *= BETA2
            if rows is None:
                g = values[block]
                if factor != 1:
                    g = np.multiply(g, factor, out=scratch)
                m += g
                v += np.square(g, out=scratch)
            np.sqrt(v, out=scratch)
            scratch += floor
            np.divide(m, scratch, out=scratch)
            scratch *= stride
            theta[block] -= scratch

    def _flush(self) -> None:
        """A rare word's moments decay for ever. Zero them before they are denormal, and slow.

        The cut-off, 5e-31 in float32, is far too small to move a weight.
        """
        cut_off = np.finfo(self._scratch.dtype).tiny ** 0.8
        for moment in (*self.first.values(), *self.second.values()):
            moment *= np.abs(moment) > cut_off
