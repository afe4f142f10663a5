"""The gradient under test, from `grad`, `vjp` or autograd, as one flat vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval

from npseq2seq.arrays import Array
from npseq2seq.errors import InputError
from npseq2seq.gradients.function import EPS32, Function, epsilon
from npseq2seq.gradients.layout import Slot
from npseq2seq.gradients.trees import Path, keys_of, leaves


@dataclass(frozen=True)
class Claim:
    """What is said to be the gradient of cotangent · f."""

    cotangent: Array
    gradient: Array  # flat; zero for leaves that are skipped or malformed
    eps: dict[Path, float]  # the precision of each well-formed leaf
    malformed: dict[Path, str]  # what is wrong with the others; skipped leaves are in neither


class Backward:
    """The three ways to give a gradient, behind one call."""

    def __init__(
        self, function: Function, grad: Callable[..., Any] | None, vjp: Callable[..., Any] | None
    ) -> None:
        self.function, self.grad, self.vjp = function, grad, vjp
        self.least_eps = 0.0  # that of float32 once `notice_casts` has found one
        if grad is not None and function.y.size != 1:
            raise InputError(
                f"grad is for a scalar f, but f returns {function.y.size} numbers: "
                "pass vjp(cotangent, *args) instead"
            )

    def claim(self, cotangent: Array, x: Array) -> Claim:
        slots = self.function.inputs.slots
        found = self.by_leaf(cotangent, self.function.inputs.unflatten(x.copy()))
        claim = Claim(cotangent, np.zeros(x.size, np.result_type(x, np.float32)), {}, {})
        for slot in (slot for slot in slots if found[slot.path] is not None):
            leaf = found.pop(slot.path)
            if problem := _malformed(leaf, slot):
                claim.malformed[slot.path] = problem
            else:
                leaf = np.asarray(leaf)
                slot.of(claim.gradient).reshape(slot.shape)[...] = leaf
                claim.eps[slot.path] = max(_precision(leaf, slot.of(x), slot), self.least_eps)
        return claim

    def notice_casts(self, cotangent: Array) -> None:
        """Find out whether f works in float32 though it is given float64.

        If so, rounding x to float32 changes nothing at all, while a larger move does.
        """
        function, x = self.function, self.function.x
        rounded = x.astype(np.float32).astype(x.dtype)
        if np.array_equal(rounded, x) or not np.array_equal(function(rounded.copy()), function.y):
            return
        moved = x * (1 - 1e-4 * np.random.default_rng(0).random(x.size))
        if np.array_equal(function(moved.copy()), function.y):  # f is flat, so ask its gradient
            here, same, other = (self.claim(cotangent, z).gradient for z in (x, rounded, moved))
            if not np.array_equal(here, same) or np.array_equal(here, other):
                return
        self.least_eps = EPS32

    def by_leaf(self, cotangent: Array, args: tuple[Any, ...]) -> dict[Path, Any]:
        """The gradient of each slot, as it was returned. Autograd can trace this."""
        outputs = self.function.outputs
        weights = {slot.path: slot.leaf(cotangent.copy()) for slot in outputs.slots}
        if self.grad is not None:
            return self._match(self.grad(*args), args)
        if self.vjp is not None:
            return self._match(self.vjp(outputs.fill(weights), *args), args)
        return self._by_autograd(weights, args)

    def _by_autograd(self, weights: dict[Path, Array], args: tuple[Any, ...]) -> dict[Path, Any]:
        inputs, given = self.function.inputs, dict(leaves(args))
        paths = [slot.path for slot in inputs.slots]

        # Leaves go in and one number comes out, so autograd never meets the user's containers.
        def projected(*values: Array) -> Array:
            self.function.evaluations += 1
            copies = [value * 1 for value in values]  # `x *= 2` in f must not reach `values`
            output = self.function.f(*inputs.fill(dict(zip(paths, copies, strict=True))))
            found = dict(leaves(output))
            return sum(anp.sum(weight * found[path]) for path, weight in weights.items())

        try:
            gradients = autograd.grad(projected, tuple(range(len(paths))))(
                *(given[path] for path in paths)
            )
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(
                f"autograd cannot differentiate f ({type(error).__name__}: {error}). "
                "Write f with autograd.numpy, or pass its gradient as grad= or vjp="
            ) from error
        return dict(zip(paths, gradients, strict=True))

    def _match(self, result: Any, args: tuple[Any, ...]) -> dict[Path, Any]:
        """Read `result` as a tuple like args, or as the first argument's bare gradient."""
        slots = self.function.inputs.slots
        readings = [result]
        if all(slot.path[0] == 0 for slot in slots):
            readings.append((result,) + (None,) * (len(args) - 1))
        options = [{s.path: _follow(tree, args, s.path) for s in slots} for tree in readings]

        def misfit(found: dict[Path, Any]) -> int:
            return sum(
                2 if isinstance(leaf, _Missing) else _shape(leaf) != slot.shape
                for slot in slots
                if (leaf := found[slot.path]) is not None
            )

        return min(reversed(options), key=misfit)


class _Missing(str):
    """Stands where a gradient should be, and says why there is none."""


def _follow(tree: Any, args: Any, path: Path) -> Any:
    for key in path:
        if tree is None:
            return None
        keys, wanted = keys_of(tree), keys_of(args) or []
        positional = isinstance(getval(args), list | tuple)
        if keys is None and positional and args is not tree and np.ndim(tree) == 1:
            # An array will do for a list of numbers.
            numbers = all(isinstance(getval(args)[i], float | int) for i in range(len(wanted)))
            keys = list(range(len(tree))) if numbers else None
        if keys is None:
            return _Missing(f"misshapen: one value came where {len(wanted)} were expected")
        if positional and len(keys) != len(wanted):
            return _Missing(f"misshapen: {len(keys)} items came where {len(wanted)} were expected")
        if key not in keys:
            return _Missing(f"misshapen: the gradient has no key {key!r}")
        tree, args = tree[key], args[key]
    return tree


def _shape(leaf: Any) -> tuple[int, ...] | None:
    try:
        return np.shape(getval(leaf))
    except ValueError:  # ragged
        return None


def _malformed(leaf: Any, slot: Slot) -> str:
    if isinstance(leaf, _Missing):
        return str(leaf)
    if (shape := _shape(leaf)) != slot.shape:
        hint = " (transposed)" if shape == slot.shape[::-1] else ""
        return f"misshapen: the gradient has shape {shape}, not {slot.shape}{hint}"
    dtype = np.asarray(leaf).dtype
    return "" if dtype.kind in "fiub" else f"misshapen: the gradient holds {dtype}, not reals"


def _precision(gradient: Array, x: Array, slot: Slot) -> float:
    """The coarser of the two dtypes; float32 also for a gradient that was widened from it."""
    eps = max(epsilon(slot.dtype), epsilon(gradient.dtype) if gradient.dtype.kind == "f" else 0)
    sample = np.unique(gradient[gradient != 0][:256]).astype(np.float64)
    # Round numbers, and simple functions of float32 inputs, fit float32 without having been it.
    telling = np.count_nonzero(~_fits(sample, 18) & (sample % 1 != 0))
    widened = telling >= 2 and _fits(sample, 24).all() and not _fits(x[:256], 24).all()
    return max(eps, EPS32) if widened else eps


def _fits(values: Array, bits: int) -> Array:
    """Which significands need no more than so many bits."""
    return np.ldexp(np.frexp(values.astype(np.float64))[0], bits) % 1 == 0
