"""Grouping sentences into padded batches."""

from collections.abc import Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.ops.masking import real_positions
from npseq2seq.seq2seq.objective import Batch

IdPair: TypeAlias = tuple[list[int], list[int]]

_POOL = 16  # batches sorted together: enough to spare most padding, few enough to stay random


def pad(rows: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """→ ids (B, longest), lengths (B,)"""
    lengths = np.array([len(row) for row in rows])
    ids = np.zeros((len(rows), lengths.max()), np.intp)
    ids[real_positions(lengths, ids.shape[1])] = list(chain.from_iterable(rows))
    return ids, lengths


def make_batch(pairs: Sequence[IdPair]) -> Batch:
    return Batch(*pad([source for source, _ in pairs]), *pad([target for _, target in pairs]))


def shuffled_batches(pairs: Sequence[IdPair], size: int, seed: Sequence[int]) -> list[list[IdPair]]:
    """Every pair once, in batches of like length, in random order."""
    rng = np.random.default_rng(seed)
    shuffled = [pairs[i] for i in rng.permutation(len(pairs))]
    batches = []
    for start in range(0, len(pairs), _POOL * size):
        pool = shuffled[start : start + _POOL * size]
        pool.sort(key=lambda pair: (len(pair[1]), len(pair[0])))
        batches += [pool[i : i + size] for i in range(0, len(pool), size)]
    return [batches[i] for i in rng.permutation(len(batches))]
