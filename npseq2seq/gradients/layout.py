"""Where the floating-point leaves of a tree lie in one flat vector, and the way back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.errors import DtypeError
from npseq2seq.gradients.trees import Path, leaves, map_leaves


@dataclass(frozen=True)
class Slot:
    """One leaf: the entries start:stop of the flat vector."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int
    scalar_type: type | None  # float or a NumPy scalar type, where the leaf was no array
    fortran: bool

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def of(self, vector: Array) -> Array:
        return vector[self.start : self.stop]

    def leaf(self, vector: Array) -> Any:
        """The leaf as it was given: same type, dtype and memory order. May be a view."""
        array = self.of(vector).reshape(self.shape).astype(self.dtype, copy=False)
        if self.scalar_type is not None:
            return self.scalar_type(array)
        return np.asfortranarray(array) if self.fortran else array

    def index(self, position: int) -> tuple[int, ...]:
        return tuple(int(i) for i in np.unravel_index(position - self.start, self.shape))


class Layout:
    """The slots of a tree, and a private copy of whatever else is in it."""

    def __init__(self, tree: Any, what: str) -> None:
        self.slots: list[Slot] = []
        self.size = 0
        self._skeleton = map_leaves(lambda path, leaf: self._place(path, leaf, what), tree)

    def _place(self, path: Path, leaf: Any, what: str) -> Any:
        if not isinstance(leaf, float | complex | np.ndarray | np.generic):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind == "c":
            raise DtypeError(
                f"{what} must be real, but {array.dtype} came at {path}: "
                "pass real and imaginary parts as separate arrays"
            )
        if array.dtype.kind != "f":
            return _copy(leaf)
        scalar_type = None if isinstance(leaf, np.ndarray) else type(leaf)
        fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        self.slots.append(Slot(path, array.shape, array.dtype, self.size, scalar_type, fortran))
        self.size += array.size
        return None

    def flatten(self, tree: Any, dtype: Any) -> Array:
        found = dict(leaves(tree))
        vector = np.empty(self.size, dtype)
        for slot in self.slots:
            slot.of(vector).reshape(slot.shape)[...] = np.reshape(found[slot.path], slot.shape)
        return vector

    def fill(self, values: Mapping[Path, Any]) -> Any:
        """The tree with `values` at their paths, and fresh copies of its other arrays."""
        return map_leaves(
            lambda path, leaf: values[path] if path in values else _copy(leaf), self._skeleton
        )

    def unflatten(self, vector: Array) -> Any:
        return self.fill({slot.path: slot.leaf(vector) for slot in self.slots})

    def fixed_shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape for _, leaf in leaves(self._skeleton) if isinstance(leaf, np.ndarray)]

    def slot_at(self, position: int) -> Slot:
        return next(slot for slot in self.slots if slot.start <= position < slot.stop)


def _copy(leaf: Any) -> Any:
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf
