"""Rearranging a padded batch so that a recurrence does no work on padding."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.fused.primitive import Backward, hand_derived


class Packing(NamedTuple):
    """The N real tokens, step by step. Longest rows come first, so the live ones are a prefix."""

    order: Array  # (B,) the rows, longest first
    places: tuple[Array, Array]  # (N,) twice: each token's row and position in the padded batch
    steps: list[slice]  # which of the N tokens each step reads


def pack(lengths: Array, reverse: bool) -> Packing:
    """With `reverse`, each row is read from its own last token back to its first."""
    order = np.argsort(-lengths, kind="stable")
    live = np.arange(lengths.max())[:, None] < lengths[order]  # (steps, B)
    step, rank = np.nonzero(live)
    rows = order[rank]
    positions = lengths[rows] - 1 - step if reverse else step
    ends = [0, *np.cumsum(live.sum(axis=1)).tolist()]
    return Packing(order, (rows, positions), [slice(*span) for span in pairwise(ends)])


@hand_derived
def unstack(x: Array) -> tuple[tuple[Array, ...], Backward]:
    """(B, T, H) → T arrays (B, H). The backward pass stacks their gradients again."""
    return tuple(x.swapaxes(0, 1)), lambda dsteps: (np.stack(dsteps, axis=1),)
