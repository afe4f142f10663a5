"""Telling real positions from padding, and hiding the rest from values and gradients alike."""

import numpy as np
from autograd.extend import defjvp, defvjp, primitive

from npseq2seq.arrays import Array


def real_positions(lengths: Array, width: int) -> Array:
    """True where position j < length.  (B,) → (B, width)"""
    return np.arange(width) < lengths[:, None]


@primitive
def keep(x: Array, mask: Array) -> Array:
    """x where `mask` is True and 0 elsewhere; `mask` broadcasts to x.

    x * mask would let a NaN through, and autograd's `where` makes float32 gradients float64.
    """
    return np.where(mask, x, np.zeros((), np.result_type(x)))


# keep is linear in x and its own transpose, so it is its own derivative in both modes.
defvjp(keep, lambda _, x, mask: lambda dy: keep(dy, mask))
defjvp(keep, "same")
