"""How PyTorch names and stacks a GRU's weights, and the symbols that they stand for."""

from collections.abc import Collection
from typing import NamedTuple

import autograd.numpy as np

from npseq2seq.arrays import Array, Params


class Gates(NamedTuple):
    """W_i· (H, I) and b_i· (H,) act on the input; W_h· (H, H) and b_h· (H,) on the state."""

    W_ir: Array
    W_iz: Array
    W_in: Array
    W_hr: Array
    W_hz: Array
    W_hn: Array
    b_ir: Array = 0.0
    b_iz: Array = 0.0
    b_in: Array = 0.0
    b_hr: Array = 0.0
    b_hz: Array = 0.0
    b_hn: Array = 0.0


STACKED = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def split_gates(params: Params, suffix: str = "") -> Gates:
    """Cut each stacked array into its three blocks of H rows, in the order r, z, n."""
    stacked = [params[name + suffix] for name in STACKED if name + suffix in params]
    return Gates(*(block for array in stacked for block in np.split(array, 3)))


def suffixes(names: Collection[str]) -> list[list[str]]:
    """The endings of the keys, by layer and direction: [["_l0", "_l0_reverse"], ["_l1", …]]."""
    directions = ["", "_reverse"] if "weight_ih_l0_reverse" in names else [""]
    layers = 1
    while f"weight_ih_l{layers}" in names:
        layers += 1
    return [[f"_l{layer}{direction}" for direction in directions] for layer in range(layers)]


def gru_shapes(inputs: int, hidden: int, suffix: str = "") -> dict[str, tuple[int, ...]]:
    """The shapes of one layer in one direction."""
    shapes = [(3 * hidden, inputs), (3 * hidden, hidden), (3 * hidden,), (3 * hidden,)]
    return {name + suffix: shape for name, shape in zip(STACKED, shapes, strict=True)}
