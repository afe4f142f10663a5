"""The encoder and a decoder put together, written once for any set of operators.

Nothing here checks its arguments; `model.py` and `search.py` do.
"""

from typing import NamedTuple

import autograd.numpy as np

from npseq2seq.arrays import Array, Params
from npseq2seq.seq2seq.decoders import Decoder, Step
from npseq2seq.seq2seq.encoder import Layers, Memory, run_encoder
from npseq2seq.seq2seq.operators import Operators
from npseq2seq.seq2seq.parameters import layers_of

SOS = 0  # the decoder's first input
EOS = 1  # ends every source and every target


class Network(NamedTuple):
    ops: Operators
    decoder: Decoder
    encoder_layers: Layers
    decoder_layers: Layers


def assemble(ops: Operators, decoder: Decoder, params: Params) -> Network:
    return Network(ops, decoder, layers_of(params, "encoder"), layers_of(params, "decoder"))


def remember(net: Network, source: Array, lengths: Array) -> Memory:
    """Encode the source, and let the decoder work out what it needs only once."""
    memory = run_encoder(net.ops, net.encoder_layers, source, lengths)
    return net.decoder.prepare(net.ops, net.decoder_layers, memory)


def embed(net: Network, previous: Array) -> Array | None:
    """e = E_t[y_{t−1}], for a decoder that reads it."""
    if not net.decoder.reads_word:
        return None
    return net.ops.dropout(net.ops.embedding(net.decoder_layers["embedding"]["weight"], previous))


def advance(net: Network, memory: Memory, previous: Array, state: Array) -> Step:
    """One step from the previous words (B,) and the previous state (B, H)."""
    return net.decoder.step(net.ops, net.decoder_layers, memory, embed(net, previous), state)


def logits(net: Network, features: Array) -> Array:
    """W_o s_t + b_o: a score for each target word.  (..., H) → (..., V)"""
    return net.ops.linear(net.decoder_layers["out"], features)


def shifted(target: Array) -> Array:
    """What teacher forcing feeds the decoder: SOS, then each right word but the last."""
    return np.concatenate([np.full((len(target), 1), SOS), target[:, :-1]], axis=1)


def run_steps(net: Network, memory: Memory, previous: Array) -> list[Step]:
    """All T steps from s_0 = C, given every previous word (B, T)."""
    e = embed(net, previous)
    steps: list[Step] = []
    state = memory.summary
    for e_t in [None] * previous.shape[1] if e is None else net.ops.unstack(e):
        steps.append(net.decoder.step(net.ops, net.decoder_layers, memory, e_t, state))
        state = steps[-1].state
    return steps
