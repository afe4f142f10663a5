"""The encoder: it reads the source sentence into what the decoder may look at."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import autograd.numpy as np

from npseq2seq.arrays import Array, Params
from npseq2seq.ops.masking import real_positions
from npseq2seq.seq2seq.operators import Operators

# One half's parameters by layer: p["out"]["weight"] is params["decoder.out.weight"].
Layers: TypeAlias = Mapping[str, Params]


class Memory(NamedTuple):
    """The encoded source."""

    keys: Array  # K, (B, S, H): h_1 … h_S (for `additive`, Ua h_j)
    values: Array  # V, (B, S, H): h_1 … h_S, zero on padding
    mask: Array  # (B, S): True on real tokens
    summary: Array  # C, (B, H): the state at each sentence's last token, and the decoder's s_0


def run_encoder(ops: Operators, p: Layers, source: Array, lengths: Array) -> Memory:
    """h_0 = 0 and h_j = GRU(E_s[x_j], h_{j−1}).  source (B, S)"""
    E = p["embedding"]["weight"]
    gru = _reader(ops, E, source)
    h0 = np.zeros((len(source), p["gru"]["weight_hh"].shape[1]), E.dtype)
    h, C = gru(p["gru"], h0, lengths, False)  # (B, S, H), (B, H)
    if "gru_reverse" in p:  # bidirectional: a second GRU reads right to left, and the two add up
        h_reverse, C_reverse = gru(p["gru_reverse"], h0, lengths, True)
        h, C = h + h_reverse, C + C_reverse
    return Memory(keys=h, values=h, mask=real_positions(lengths, source.shape[1]), summary=C)


def _reader(ops: Operators, E: Array, source: Array) -> Callable[..., tuple[Array, Array]]:
    """`ops.gru` with the source's embeddings as its input."""
    if both_at_once := ops.gru_of_words:
        return lambda layer, *rest: both_at_once(layer, E, source, *rest)
    e = ops.dropout(ops.embedding(E, source))  # (B, S, H)
    return lambda layer, *rest: ops.gru(layer, e, *rest)
