"""Validation, kept off the pages that hold the equations.

Each function returns its arguments as arrays, or raises an error that names the argument, what
was expected and what came.
"""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from autograd.tracer import getval, isbox

from npseq2seq.arrays import Array, Params
from npseq2seq.errors import DtypeError, IdError, InputError
from npseq2seq.ops.gru_weights import gru_shapes, suffixes


def as_array(name: str, value: Any) -> Array:
    if isbox(value) and not isinstance(getval(value), list | tuple):
        return value
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name}: expected an array, got one NumPy can't read: {error}") from error


def floats(arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Arrays that are all float32 or all float64. A mixture would silently become float64."""
    checked = {name: as_array(name, value) for name, value in arrays.items()}
    first = next(iter(checked))
    for name, array in checked.items():
        if array.dtype not in (np.float32, np.float64):
            raise DtypeError(f"{name}: expected dtype float32 or float64, got {array.dtype}")
        if array.dtype != checked[first].dtype:
            raise DtypeError(
                f"{name}: expected dtype {checked[first].dtype}, like {first}, got {array.dtype}"
            )
    return checked


def shape(name: str, array: Array, *axes: int | str) -> None:
    """An axis is a size, or a letter for any size; "..." first stands for any leading axes."""
    any_leading = axes[:1] == ("...",)
    fixed = axes[any_leading:]
    actual = tuple(array.shape)
    enough = len(actual) >= len(fixed) if any_leading else len(actual) == len(fixed)
    pairs = zip(fixed[::-1], actual[::-1], strict=False)
    if not enough or any(not isinstance(want, str) and want != got for want, got in pairs):
        expected = ", ".join(map(str, axes)) + ("," if len(axes) == 1 else "")
        raise InputError(f"{name}: expected shape ({expected}), got {actual}")


def integers(name: str, value: Any, what: str) -> Array:
    array = as_array(name, getval(value))
    if array.size == 0 and not isinstance(value, np.ndarray):  # NumPy reads [] as float64
        return array.astype(np.intp)
    if array.dtype.kind not in "iu":
        raise DtypeError(f"{name}: expected {what}, got dtype {array.dtype}")
    return array


def ids_in(name: str, value: Any, rows: int) -> Array:
    """Ids that each name a row. NumPy alone would read −1 as the last row."""
    what = f"integer ids from 0 to {rows - 1} for a table of {rows} rows"
    ids = integers(name, value, what)
    outside = (ids < 0) | (ids >= rows)
    if outside.any():
        raise IdError(f"{name}: expected {what}, got id {ids[outside].flat[0]}")
    return ids.astype(np.intp, copy=False)


def lengths_in(name: str, value: Any, batch: int, width: int) -> Array:
    what = f"integer lengths from 1 to {width}"
    lengths = integers(name, value, what)
    shape(name, lengths, batch)
    outside = (lengths < 1) | (lengths > width)
    if outside.any():
        row = int(np.argmax(outside))
        raise InputError(f"{name}: expected {what}, got {lengths[row]} in row {row}")
    return lengths.astype(np.intp, copy=False)


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name}: expected a whole number {span}, got {value!r}")
    return int(value)


def fraction(name: str, value: Any, *, below_one: bool = False) -> float:
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not number or not 0 <= value <= 1 or (below_one and value == 1):
        span = "at least 0 and below 1" if below_one else "from 0 to 1"
        raise InputError(f"{name}: expected a number {span}, got {value!r}")
    return float(value)


def names_of(params: Any) -> list[str]:
    if not isinstance(getval(params), Mapping):
        raise InputError(f"params: expected a dict of arrays, got {type(getval(params)).__name__}")
    return list(params)


def embedding_arguments(table: Any, ids: Any, padding_idx: Any) -> tuple[Array, Array, int | None]:
    table = floats({"table": table})["table"]
    shape("table", table, "V", "H")
    rows = table.shape[0]
    if padding_idx is not None:  # a negative one counts from the end, as in PyTorch
        padding_idx = whole_number("padding_idx", padding_idx, -rows, rows - 1) % rows
    return table, ids_in("ids", ids, rows), padding_idx


def attention_arguments(
    q: Any, k: Any, v: Any, mask: Any, scale: Any
) -> tuple[Array, Array, Array, Array | None, float]:
    q, k, v = floats({"q": q, "k": k, "v": v}).values()
    shape("q", q, "...", "T", "D")
    shape("k", k, "...", "S", q.shape[-1])
    shape("v", v, "...", k.shape[-2], "Dv")
    leading = _broadcast("k", k.shape[:-2], "q", q.shape[:-2])
    leading = _broadcast("v", v.shape[:-2], "q and k", leading)
    if leading != np.broadcast_shapes(q.shape[:-2], k.shape[:-2]):  # the weights take v's axes too
        q = q + np.zeros((*leading, 1, 1), q.dtype)
    if mask is not None:
        mask = as_array("mask", mask)
        if mask.dtype != bool:
            raise DtypeError(f"mask: expected dtype bool (True means attend), got {mask.dtype}")
        weights = (*leading, q.shape[-2], k.shape[-2])
        sizes = zip(mask.shape[::-1], weights[::-1], strict=False)
        if mask.ndim > len(weights) or any(size not in (1, full) for size, full in sizes):
            raise InputError(
                f"mask: expected a shape that broadcasts to the weights' {weights}, "
                f"got {mask.shape}"
            )
    number = np.asarray(getval(scale))
    if number.ndim or number.dtype.kind not in "iuf" or not np.isfinite(number):
        raise InputError(f"scale: expected a finite number, got {scale!r}")
    return q, k, v, mask, scale if isbox(scale) else float(scale)  # float: keeps float32


def _broadcast(
    name: str, axes: tuple[int, ...], other: str, others: tuple[int, ...]
) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(axes, others)
    except ValueError:
        raise InputError(
            f"{name}: expected leading axes that broadcast with {others} of {other}, got {axes}"
        ) from None


def _gru_params(params: Any, layers: list[list[str]]) -> tuple[Params, int, int]:
    """The weights as arrays, with the input and hidden sizes."""
    names = names_of(params)
    biased = any(str(name).startswith("bias") for name in names)
    every = [name for layer in layers for suffix in layer for name in gru_shapes(0, 0, suffix)]
    expected = [name for name in every if biased or name.startswith("weight")]
    if set(names) != set(expected):
        missing = [name for name in expected if name not in names]
        extra = [name for name in names if name not in expected]
        raise InputError(
            f"params: expected the keys {expected}, got {names}"
            + (f"; missing {missing}" if missing else "")
            + (f"; unexpected {extra}" if extra else "")
        )
    label = {name: f"params[{name!r}]" for name in expected}
    checked = floats({label[name]: params[name] for name in expected})
    arrays = {name: checked[label[name]] for name in expected}
    W_i, W_h = expected[:2]
    shape(label[W_i], arrays[W_i], "3H", "I")
    shape(label[W_h], arrays[W_h], "3H", "H")
    inputs, hidden = arrays[W_i].shape[1], arrays[W_h].shape[1]
    if arrays[W_h].shape[0] != 3 * hidden:
        raise InputError(f"{label[W_h]}: expected shape (3H, H), got {arrays[W_h].shape}")
    for depth, layer in enumerate(layers):
        for suffix in layer:
            shapes = gru_shapes(len(layer) * hidden if depth else inputs, hidden, suffix)
            for name in filter(arrays.__contains__, shapes):
                shape(label[name], arrays[name], *shapes[name])
    return arrays, inputs, hidden


def gru_cell_arguments(params: Any, x: Any, h: Any) -> tuple[Params, Array, Array]:
    arrays, inputs, hidden = _gru_params(params, [[""]])
    _, x, h = floats({"params": arrays["weight_ih"], "x": x, "h": h}).values()
    shape("x", x, "...", inputs)
    shape("h", h, "...", hidden)
    _broadcast("h", h.shape[:-1], "x", x.shape[:-1])
    return arrays, x, h


def gru_arguments(
    params: Any, x: Any, h0: Any, lengths: Any, batch_first: bool
) -> tuple[Params, Array, Array, Array]:
    layers = suffixes(names_of(params))
    arrays, inputs, hidden = _gru_params(params, layers)
    x = floats({"params": arrays["weight_ih_l0"], "x": x})["x"]
    shape("x", x, *("BS" if batch_first else "SB"), inputs)
    batch, steps = x.shape[:2] if batch_first else x.shape[1::-1]
    if steps == 0:
        raise InputError(f"x: expected at least one step, got shape {x.shape}")
    states = (len(layers) * len(layers[0]), batch, hidden)
    h0 = np.zeros(states, x.dtype) if h0 is None else floats({"x": x, "h0": h0})["h0"]
    shape("h0", h0, *states)
    if lengths is None:
        return arrays, x, h0, np.full(batch, steps)
    return arrays, x, h0, lengths_in("lengths", lengths, batch, steps)
