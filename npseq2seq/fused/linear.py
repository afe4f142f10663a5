"""The linear layer and its backward pass."""

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.fused.primitive import Backward, hand_derived


def affine(x: Array, W: Array, b: Array) -> Array:
    """W x + b for each row of x.  (N, I) → (N, O)"""
    if 1 < len(x) <= 32:  # for a few rows, OpenBLAS is up to twice as quick this way round
        return np.add((W @ x.T).T, b, order="C")
    y = x @ W.T
    y += b
    return y


def sum_rows(dy: Array) -> Array:
    """Σ over the rows, as a product: BLAS is quicker at it than `sum(axis=0)`."""
    return np.ones(len(dy), dy.dtype) @ dy


@hand_derived
def linear(x: Array, W: Array, b: Array) -> tuple[Array, Backward]:
    """x (..., I), W (O, I), b (O,) → (..., O)"""
    rows = x.reshape(-1, x.shape[-1])  # one large product, not a stack of small ones
    y = affine(rows, W, b)  # y = W x + b

    def backward(dy: Array) -> tuple[Array, ...]:
        dy = dy.reshape(len(rows), len(W))
        dx = dy @ W  # dx = Wᵀ dy
        dW = dy.T @ rows  # dW = Σ dy xᵀ
        db = sum_rows(dy)  # db = Σ dy
        return dx.reshape(x.shape), dW, db

    return y.reshape(*x.shape[:-1], len(W)), backward
