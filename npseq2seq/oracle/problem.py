"""What is being checked: an operator with its conventions, its probes, and a port's results."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from npseq2seq import ops
from npseq2seq.errors import InputError
from npseq2seq.ops.checks import whole_number
from npseq2seq.oracle.precision import Arrays, dtype_name

MAX_LAYERS = 16


class Signature(NamedTuple):
    arguments: tuple[str, ...]
    outputs: tuple[str, ...]
    sizes: tuple[str, ...]


SIGNATURES = {
    "gru_cell": Signature(("params", "x", "h"), ("h_next",), ("batch", "input", "hidden")),
    "gru": Signature(
        ("params", "x", "h0", "lengths"), ("outputs", "h_n"), ("batch", "steps", "input", "hidden")
    ),
    "attention": Signature(
        ("q", "k", "v", "mask"),
        ("context",),
        ("batch", "queries", "keys", "key_size", "value_size"),
    ),
    "embedding": Signature(("table", "ids"), ("vectors",), ("batch", "steps", "rows", "width")),
}


@dataclass
class Problem:
    """An operator, the precision that the candidate works in, and the conventions asked for."""

    operator: str
    dtype: str = "float64"
    reset_after: bool = True
    layers: int = 1
    bidirectional: bool = False
    scale: float | str = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.operator, str) or self.operator not in SIGNATURES:
            names = ", ".join(SIGNATURES)
            raise InputError(f"the operator must be one of {names}; got {self.operator!r}")
        self.dtype = dtype_name(self.dtype)
        self.reset_after, self.bidirectional = bool(self.reset_after), bool(self.bidirectional)
        self.layers = whole_number("layers", self.layers, 1, MAX_LAYERS)
        if isinstance(self.scale, Real) and math.isfinite(self.scale):
            self.scale = float(self.scale)
        elif not (isinstance(self.scale, str) and self.scale == "sqrt"):
            raise InputError(f'scale must be a finite number or "sqrt"; got {self.scale!r}')

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.operator]

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def suffixes(self) -> list[str]:
        """What follows `weight_ih` in the keys of each cell, in the order of h_n."""
        if self.operator == "gru_cell":
            return [""]
        ways = ("", "_reverse")[: self.directions]
        return [f"_l{layer}{way}" for layer in range(self.layers) for way in ways]

    def scale_for(self, key_size: int) -> float:
        return 1 / math.sqrt(key_size) if isinstance(self.scale, str) else self.scale

    def arguments(self, inputs: Arrays) -> tuple[Any, ...]:
        """The candidate's arguments. Weights are gathered in `params`; what is absent is None."""
        names = self.signature.arguments
        params = {name: array for name, array in inputs.items() if name not in names}
        return tuple(params if name == "params" else inputs.get(name) for name in names)

    def sizes(self, inputs: Arrays) -> dict[str, int]:
        """A probe's sizes, under the names that `sizes=` gives them."""
        if self.operator == "attention":
            sizes = (*inputs["q"].shape[:2], *inputs["k"].shape[1:], inputs["v"].shape[2])
        elif self.operator == "embedding":
            sizes = (*np.atleast_2d(inputs["ids"]).shape, *inputs["table"].shape)
        else:
            sizes = (*inputs["x"].shape, inputs["weight_hh" + self.suffixes[0]].shape[1])
        return dict(zip(self.signature.sizes, sizes, strict=True))

    def reference(self, inputs: Arrays) -> Arrays:
        """The right outputs, from the package's own operators."""
        args = self.arguments(inputs)
        if self.operator == "gru_cell":
            return {"h_next": ops.gru_cell(*args, reset_after=self.reset_after)}
        if self.operator == "gru":
            outputs, h_n = ops.gru(*args[:3], lengths=args[3], reset_after=self.reset_after)
            return {"outputs": outputs, "h_n": h_n}
        if self.operator == "attention":
            scale = self.scale_for(inputs["k"].shape[-1])
            return {"context": ops.attention(*args[:3], mask=args[3], scale=scale)[0]}
        return {"vectors": ops.embedding(*args)}

    def work(self, inputs: Arrays, backward: bool) -> tuple[int, int]:
        """The terms in the longest sum, and the steps that follow one another."""
        if self.operator == "embedding":
            return int(np.bincount(inputs["ids"].ravel()).max()), 1
        if self.operator == "attention":
            sums = inputs["k"].shape[1:] + (inputs["v"].shape[2], inputs["q"].shape[1]) * backward
            return max(sums), 2  # the scores, then the mean of the values
        x = inputs["x"]
        steps = x.shape[1] * self.layers if self.operator == "gru" else 1
        widths = [w.shape[1] for name, w in inputs.items() if "weight" in name and w.any()]
        terms = 2 + 2 * max(widths, default=0)  # adding a zero rounds nothing
        return max(terms, backward * math.prod(x.shape[:-1])), steps


@dataclass(frozen=True)
class Probe:
    """One call. Floats are held as float64, with values that the problem's dtype holds exactly."""

    name: str
    inputs: Arrays
    cotangents: Arrays  # one for each output, and of its shape


@dataclass
class Observation:
    """What a candidate gave for one probe."""

    probe: Probe
    outputs: Arrays = field(default_factory=dict)
    gradients: Arrays = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # it raised, changed an input, and so on
    returned_dtype: str = ""
