"""The operators again, with every step replaceable. A catalogued mistake replaces one or two.

With nothing replaced each equals its operator in `ops`. All are differentiable by autograd, so
a wrong forward pass has a backward pass to compare with.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from npseq2seq.arrays import Array
from npseq2seq.oracle.mutants import attention, embedding, gru
from npseq2seq.oracle.precision import Arrays
from npseq2seq.oracle.problem import Problem

Changes: TypeAlias = Mapping[str, Any]  # fields of an operator's `Steps`, and what replaces them


def run(problem: Problem, changes: Changes, inputs: Arrays) -> Arrays:
    """The outputs of the operator with these changes."""
    if problem.operator == "attention":
        return attention.run(problem, attention.Steps(**changes), inputs)
    if problem.operator == "embedding":
        return embedding.run(embedding.Steps(**changes), inputs)
    return gru.run(problem, gru.Steps(**changes), inputs)


def excused(
    problem: Problem, changes: Changes, inputs: Arrays, got: Array, backward: bool
) -> Array:
    """Which entries of a result these changes leave undetermined, so that they are not compared."""
    if problem.operator == "attention":
        return attention.excused(problem, attention.Steps(**changes), inputs, got, backward)
    if problem.operator == "embedding":
        return embedding.excused(embedding.Steps(**changes), inputs, backward)
    return False
