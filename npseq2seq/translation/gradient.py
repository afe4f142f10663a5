"""The loss of a batch and its gradient, without the copies that `autograd.grad` would make."""

from collections.abc import Callable
from typing import Any

import numpy as np
from autograd import make_vjp
from autograd.extend import defvjp, primitive

from npseq2seq.arrays import Array, Params
from npseq2seq.seq2seq import DECODERS
from npseq2seq.seq2seq.network import assemble
from npseq2seq.seq2seq.objective import Batch, batch_loss
from npseq2seq.seq2seq.operators import FUSED, REFERENCE
from npseq2seq.translation.optimiser import Gradient
from npseq2seq.translation.settings import Settings

_SOURCE_TABLE = "encoder.embedding.weight"


def loss_and_gradients(
    params: Params, batch: Batch, settings: Settings, seed: Any
) -> tuple[float, dict[str, Gradient]]:
    # A batch reads few rows of the source table, so the model is handed only those.
    rows, ids = np.unique(batch.source, return_inverse=True)
    batch = batch._replace(source=ids.reshape(batch.source.shape))
    params = {**params, _SOURCE_TABLE: params[_SOURCE_TABLE][rows]}

    def loss(leaves: Params) -> Array:
        return batch_loss(
            assemble(FUSED if settings.fused else REFERENCE, DECODERS[settings.decoder], leaves),
            batch,
            teacher_forcing=settings.teacher_forcing,
            dropout=settings.dropout,
            label_smoothing=settings.label_smoothing,
            seed=seed,
        )

    value, gradients = _value_and_grad(loss, params)
    return value, {
        name: Gradient(gradients[name], rows if name == _SOURCE_TABLE else None) for name in params
    }


def _value_and_grad(f: Callable[[Params], Array], params: Params) -> tuple[float, Params]:
    """As `autograd.value_and_grad`, which would add every gradient into a new dict of zeros.

    Here autograd differentiates by one dummy number, and each parameter hangs from it by a
    primitive whose backward pass hands over the gradient that arrives.
    """
    gradients: dict[str, Array] = {}

    def of_dummy(dummy: Array) -> Array:
        return f({name: _tap(dummy, params[name], name, gradients) for name in params})

    vjp, value = make_vjp(of_dummy)(0.0)
    vjp(np.ones_like(value))
    return float(value), gradients


@primitive
def _tap(dummy: Array, array: Array, name: str, gradients: dict[str, Array]) -> Array:
    return array


def _tap_vjp(_: Array, dummy: Array, array: Array, name: str, gradients: dict[str, Array]) -> Any:
    def hand_over(gradient: Array) -> float:
        gradients[name] = gradient
        return 0.0

    return hand_over


defvjp(_tap, _tap_vjp)
