"""What training minimises: which words the decoder is fed, and the loss that follows."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import autograd.numpy as np
from autograd.tracer import getval

from npseq2seq.arrays import Array
from npseq2seq.ops.masking import real_positions
from npseq2seq.seq2seq import network
from npseq2seq.seq2seq.encoder import Layers
from npseq2seq.seq2seq.network import SOS, Network
from npseq2seq.seq2seq.operators import with_dropout

if TYPE_CHECKING:
    from numpy.random import Generator


class Batch(NamedTuple):
    source: Array  # (B, S)
    source_lengths: Array  # (B,)
    target: Array  # (B, T), T being the longest target's length
    target_lengths: Array  # (B,)


def fed_words(net: Network, batch: Batch, teacher_forcing: float, rng: Generator) -> Array:
    """y_0 … y_{T−1}, (B, T): for each sentence its right words or, by chance, the model's own."""
    previous = network.shifted(batch.target)
    free = rng.random(len(previous)) >= teacher_forcing
    if free.any():
        previous[free] = _own_words(net, Batch(*(array[free] for array in batch)))
    return previous


def batch_loss(
    net: Network, batch: Batch, previous: Array, dropout: float, smoothing: float, rng: Generator
) -> Array:
    """The mean loss of `batch.target` when the decoder is fed `previous`."""
    net = net._replace(ops=with_dropout(net.ops, dropout, rng))
    ops, decoder, _, p = net
    memory = network.remember(net, batch.source, batch.source_lengths)
    if ops.whole_sequences and decoder.sequence:
        e = network.embed(net, previous)
        features = decoder.sequence(ops, p, memory, e, batch.target_lengths)
    else:
        features = np.stack([s.features for s in network.run_steps(net, memory, previous)], axis=1)
    real = real_positions(batch.target_lengths, batch.target.shape[1])
    return ops.output_loss(p["out"], ops.dropout(features), batch.target, real, smoothing)


def _own_words(net: Network, batch: Batch) -> Array:
    """SOS, then the model's likeliest word at each step, fed back in.  → (B, T)

    An argmax has no gradient, so the words can be chosen first, out of autograd's sight.
    """
    net = net._replace(
        encoder_layers=_values(net.encoder_layers), decoder_layers=_values(net.decoder_layers)
    )
    memory = network.remember(net, batch.source, batch.source_lengths)
    words = np.full(batch.target.shape, SOS)
    state = memory.summary
    for t in range(1, words.shape[1]):
        state, features, *_ = network.advance(net, memory, words[:, t - 1], state)
        words[:, t] = np.argmax(network.logits(net, features), axis=-1)
    return words


def _values(layers: Layers) -> Layers:
    return {name: {key: getval(a) for key, a in layer.items()} for name, layer in layers.items()}
