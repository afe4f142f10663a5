"""The linear layer, with PyTorch's layout of its weight."""

import autograd.numpy as np

from npseq2seq.arrays import Array


def linear(x: Array, W: Array, b: Array) -> Array:
    """y = W x + b.  x (..., I), W (O, I), b (O,) → (..., O)"""
    return np.tensordot(x, W.T, 1) + b  # x @ W.T, as one product however many axes x has
