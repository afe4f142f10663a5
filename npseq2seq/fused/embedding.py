"""The embedding and its backward pass."""

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.fused.primitive import Backward, hand_derived


@hand_derived
def embedding(table: Array, ids: Array) -> tuple[Array, Backward]:
    """table (V, H), ids (...) → (..., H)"""
    e = table[ids]  # e = E[id]

    def backward(de: Array) -> tuple[Array, ...]:
        # dE[w] = Σ de over the places where id = w. `dE[ids] += de` would keep one of them and
        # `np.add.at` is slow, so sort the places by id and sum each run.
        de = de.reshape(-1, table.shape[1])
        order = np.argsort(ids, axis=None, kind="stable")
        words, starts, counts = np.unique(ids.flat[order], return_index=True, return_counts=True)
        dtable = np.zeros(table.shape, table.dtype)
        dtable[words] = de[order[starts]]
        for run in np.flatnonzero(counts > 1):
            dtable[words[run]] = de[order[starts[run] : starts[run] + counts[run]]].sum(axis=0)
        return (dtable,)

    return e, backward
