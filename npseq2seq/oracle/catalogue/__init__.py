"""Every mistake that the oracle can name, and guesses made of them."""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

from npseq2seq.oracle.catalogue import attention, cell, embedding, sequence
from npseq2seq.oracle.catalogue.entry import Cause, Variant
from npseq2seq.oracle.problem import Problem

CAUSES = (*cell.CAUSES, *sequence.CAUSES, *attention.CAUSES, *embedding.CAUSES)


class Mistake(NamedTuple):
    """One variant of a cause, with a value for its constant if it has one."""

    cause: Cause
    variant: Variant
    constant: float | None = None

    @property
    def words(self) -> str:
        if self.constant is None:
            return self.variant.words
        return self.variant.words.replace("{a}", f"{self.constant:.10g}")

    def clashes(self, other: "Mistake") -> bool:
        """Whether the two replace one step in different ways, or one is a part of the other."""
        ours, theirs = self.variant.changes, other.variant.changes
        shared = ours.keys() & theirs.keys()
        if shared and (self.cause is other.cause or len(shared) == min(len(ours), len(theirs))):
            return True
        return any(ours[key] != theirs[key] for key in shared)


Guess: TypeAlias = frozenset[Mistake]


def mistakes(problem: Problem, which_pass: str) -> list[Mistake]:
    """All that can be tried on a problem's "forward" or "backward" pass, in catalogue order."""
    return [
        Mistake(cause, variant, start)
        for cause in CAUSES
        if problem.operator in cause.operators and which_pass in cause.passes
        for variant in cause.variants
        if variant.when(problem)
        for start in variant.starts or (None,)
    ]


def place(mistake: Mistake) -> tuple[int, int]:
    """Its position in the catalogue, where likelier variants come first."""
    return CAUSES.index(mistake.cause), mistake.cause.variants.index(mistake.variant)


def causes_of(guess: Guess) -> set[str]:
    return {mistake.cause.identifier for mistake in guess}


def changes_of(guess: Guess) -> dict[str, Any]:
    return {
        step: change if mistake.constant is None else partial(change, a=mistake.constant)
        for mistake in guess
        for step, change in mistake.variant.changes.items()
    }
