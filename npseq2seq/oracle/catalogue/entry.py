"""The form of a catalogue entry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npseq2seq.oracle.problem import Problem


class Variant:
    """One way to make a mistake: what it computes, in words and as changes to a mutant's steps.

    With `starts`, a constant is fitted from each of those values. The changed steps then get it
    as their argument `a`, and the words as `{a}`. `when` limits the problems that it is tried on.
    """

    def __init__(
        self,
        words: str,
        *,
        starts: tuple[float, ...] = (),
        when: Callable[[Problem], bool] = lambda problem: True,
        **changes: Any,
    ) -> None:
        self.words, self.starts, self.when, self.changes = words, starts, when, changes


@dataclass(frozen=True, eq=False)
class Cause:
    identifier: str
    operators: tuple[str, ...]
    explanation: str
    expected: str
    fix: str
    variants: list[Variant]
    convention: bool = False  # some library does this on purpose
    passes: tuple[str, ...] = ("forward",)  # where it can first show
