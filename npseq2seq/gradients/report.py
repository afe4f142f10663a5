"""What a gradient check found, and how that reads."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from npseq2seq.gradients.trees import Path, path_name

Status: TypeAlias = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class WrongEntry:
    """One wrong entry of a gradient. For an array-valued f, the gradient is of cotangent · f."""

    path: Path  # the keys to the leaf, such as (0, "weight_hh")
    index: tuple[int, ...]  # the entry in it; () for a scalar, and for a misshapen gradient
    claimed: float = math.nan
    measured: float = math.nan
    uncertainty: float = math.nan  # of `measured`; at a kink it spans both one-sided slopes

    def __str__(self) -> str:
        name = path_name(self.path) + (str(list(self.index)) if self.index else "")
        if math.isnan(self.measured):
            return name
        return (
            f"{name}\n  claimed  {self.claimed: .15g}\n"
            f"  measured {self.measured: .15g} ± {self.uncertainty:.1e}"
        )


@dataclass(frozen=True)
class LeafReport:
    """The verdict on one array. `error` and `resolution` are relative to its gradient's norm."""

    path: Path
    shape: tuple[int, ...]
    status: Status
    error: float = math.nan  # the largest difference seen
    resolution: float = math.nan  # the smallest error that would have been seen
    absolute_resolution: float = math.nan  # the same for one entry, in the gradient's units
    diagnosis: str = ""  # what kind of wrong, or a remark on a pass
    worst: WrongEntry | None = None
    order: int = 1


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `gradcheck`: true if it passed, and a table when printed."""

    status: Status
    reason: str = ""
    leaves: tuple[LeafReport, ...] = ()
    notes: tuple[str, ...] = ()
    evaluations: int = 0  # calls of f
    seed: int = 0

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def worst(self) -> WrongEntry | None:
        """The wrong entry of the leaf with the largest relative error; None unless it failed."""
        leaf = worst_leaf(self.leaves)
        return leaf.worst if leaf else None

    @property
    def resolution(self) -> float:
        """The smallest relative error that would have been seen in whichever leaf it lay.

        Leaves whose gradient is zero within rounding have none, and NaN means that all are such.
        """
        known = [leaf.resolution for leaf in self.leaves if not math.isnan(leaf.resolution)]
        return max(known, default=math.nan)

    def __str__(self) -> str:
        lines = [f"gradcheck: {self.status}" + (f": {self.reason}" if self.reason else "")]
        if self.leaves:
            lines += ["", *_table(self.leaves), ""]
        if self.worst:
            lines.append(f"worst entry: {self.worst}")
        lines += [f"note: {note}" for note in self.notes]
        if not math.isnan(self.resolution):
            lines.append(f"smallest relative error this run could have seen: {self.resolution:.0e}")
        lines.append(f"{self.evaluations} evaluations of f, seed {self.seed}")
        return "\n".join(lines)

    __repr__ = __str__


def worst_leaf(leaves: tuple[LeafReport, ...]) -> LeafReport | None:
    failed = [leaf for leaf in leaves if leaf.status == "fail"]
    return max(failed, key=lambda x: math.inf if math.isnan(x.error) else x.error, default=None)


def _table(leaves: tuple[LeafReport, ...]) -> list[str]:
    def number(value: float) -> str:
        return "-" if math.isnan(value) else f"{value:.0e}" if value else "0"

    # With one dict of parameters, its keys are the names that the reader knows.
    keyed = all(len(leaf.path) == 2 and leaf.path[0] == 0 for leaf in leaves)
    keyed = keyed and all(isinstance(leaf.path[1], str) for leaf in leaves)
    rows = [("leaf", "shape", "error", "resolution", "status")] + [
        (
            (str(leaf.path[1]) if keyed else path_name(leaf.path))
            + (" (order 2)" if leaf.order == 2 else ""),
            str(leaf.shape),
            number(leaf.error),
            number(leaf.resolution),
            leaf.status + (f": {leaf.diagnosis}" if leaf.diagnosis else ""),
        )
        for leaf in leaves
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    return ["  ".join(map(str.ljust, row, [*widths, 0])) for row in rows]
