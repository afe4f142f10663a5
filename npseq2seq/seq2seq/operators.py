"""The two sets of operators that the model can be handed: the reference and the fused one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from npseq2seq import ops
from npseq2seq.arrays import Array, Params
from npseq2seq.fused import attention as fused_attention
from npseq2seq.fused import embedding as fused_embedding
from npseq2seq.fused import gru as fused_gru
from npseq2seq.fused import linear as fused_linear
from npseq2seq.fused import output as fused_output
from npseq2seq.fused import packing as fused_packing
from npseq2seq.ops.activations import log_softmax
from npseq2seq.ops.attention import dot_scores, weigh
from npseq2seq.ops.gru import gru_step, unroll
from npseq2seq.ops.gru_weights import STACKED, split_gates
from npseq2seq.ops.linear import linear
from npseq2seq.ops.loss import mean_nll
from npseq2seq.ops.masking import real_positions


@dataclass(frozen=True)
class Operators:
    """`layer` is one layer's parameters: weight and bias, or a GRU cell's four arrays."""

    embedding: Callable[[Array, Array], Array]  # table, ids
    linear: Callable[[Params, Array], Array]  # layer, x
    gru_cell: Callable[[Params, Array, Array], Array]  # layer, x, h → h'
    gru: Callable[..., tuple[Array, Array]]  # layer, x, h0, lengths, reverse → outputs, last h
    dot_scores: Callable[[Array, Array], Array]  # q, k
    weigh: Callable[[Array, Array, Array | None], tuple[Array, Array]]  # scores, v, mask → C, α
    unstack: Callable[[Array], list[Array]]  # (B, T, H) → T arrays (B, H)
    output_loss: Callable[..., Array]  # layer, features, target, real, smoothing
    whole_sequences: bool = False  # prefer a decoder's all-steps-at-once form, where it has one
    # embedding and gru as one, where that is faster: layer, table, ids, h0, lengths, reverse
    gru_of_words: Callable[..., tuple[Array, Array]] | None = None
    dropout: Callable[[Array], Array] = lambda x: x


def _gru(layer: Params, x: Array, h0: Array, lengths: Array, reverse: bool) -> tuple[Array, Array]:
    w = split_gates(layer)
    real = real_positions(lengths, x.shape[1])
    return unroll(lambda x_j, h: gru_step(w, x_j, h).h, x, h0, real, reverse)


REFERENCE = Operators(
    embedding=ops.embedding,
    linear=lambda layer, x: linear(x, layer["weight"], layer["bias"]),
    gru_cell=lambda layer, x, h: gru_step(split_gates(layer), x, h).h,
    gru=_gru,
    dot_scores=dot_scores,
    weigh=weigh,
    unstack=lambda x: [x[:, t] for t in range(x.shape[1])],
    output_loss=lambda layer, features, *targets: mean_nll(
        log_softmax(linear(features, layer["weight"], layer["bias"])), *targets
    ),
)

FUSED = Operators(
    embedding=fused_embedding.embedding,
    linear=lambda layer, x: fused_linear.linear(x, layer["weight"], layer["bias"]),
    gru_cell=lambda layer, x, h: fused_gru.gru_cell(x, h, *(layer[name] for name in STACKED)),
    gru=lambda layer, x, h0, lengths, reverse: fused_gru.gru(
        x, h0, *(layer[name] for name in STACKED), lengths=lengths, reverse=reverse
    ),
    dot_scores=fused_attention.dot_scores,
    weigh=fused_attention.weigh,
    unstack=lambda x: list(fused_packing.unstack(x)),
    output_loss=lambda layer, features, *targets: fused_output.output_loss(
        features, layer["weight"], layer["bias"], *targets
    ),
    whole_sequences=True,
    gru_of_words=lambda layer, table, ids, h0, lengths, reverse: fused_gru.gru(
        table, h0, *(layer[name] for name in STACKED), lengths=lengths, reverse=reverse, ids=ids
    ),
)


def with_dropout(operators: Operators, rate: float, rng: "np.random.Generator") -> Operators:
    """Zero each entry with probability `rate`, and scale the rest so that the mean is kept."""

    def dropout(x: Array) -> Array:
        kept = rng.random(x.shape, dtype=np.float32) >= rate
        return x * (kept * x.dtype.type(1 / (1 - rate)))

    # Dropout gives each occurrence of a word its own embedding, so they can share no work.
    return replace(operators, dropout=dropout, gru_of_words=None) if rate else operators
