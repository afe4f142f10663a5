"""The answer of a check, and how it reads."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from npseq2seq.files import FilePath
from npseq2seq.oracle import vector_files
from npseq2seq.oracle.precision import stored
from npseq2seq.oracle.problem import Probe, Problem


@dataclass(frozen=True)
class Finding:
    """One cause, as this candidate shows it."""

    cause: str  # the identifier
    convention: bool  # some library does this on purpose
    explanation: str
    computes: str
    expected: str
    fix: str

    def __str__(self) -> str:
        kind = "a convention" if self.convention else "a mistake"
        rows = [("computes", self.computes), ("expected", self.expected), ("fix", self.fix)]
        lines = [_wrap(f"{self.cause} ({kind}): {self.explanation}", "", "  ")]
        return "\n".join(lines + [_wrap(text, f"  {label:<10}", " " * 12) for label, text in rows])


@dataclass(frozen=True, eq=False)
class Failure:
    """The smallest probe that failed, and the first entry of it that differs.

    When the candidate raised, or gave nothing to compare, `message` says so and the rest is None.
    """

    _problem: Problem = field(repr=False)
    _probe: Probe = field(repr=False)
    message: str
    result: str | None = None  # such as "h_n", or "gradient of weight_hh"
    index: tuple[int, ...] | None = None
    step: int | None = None  # the time step, or the query; None where the result has no such axis
    got: float | None = None
    expected: float | None = None
    tolerance: float | None = None

    @property
    def probe(self) -> str:
        return self._probe.name

    @property
    def args(self) -> tuple[Any, ...]:
        """Fresh copies of the failing arguments, ready for fn(*args)."""
        return self._problem.arguments(stored(self._probe.inputs, self._problem.dtype))

    def save(self, path: FilePath) -> None:
        """Write the probe and its right results as a vector file: .npz, .json or .h."""
        vector_files.write(path, self._problem, [self._probe])

    def __str__(self) -> str:
        sizes = self._problem.sizes(self._probe.inputs)
        listed = ", ".join(f"{name} {size}" for name, size in sizes.items())
        return f'Smallest failing probe: "{self.probe}" ({listed})\n' + _wrap(
            self.message, "  ", "  "
        )


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the candidate conforms. Print it for the diagnosis."""

    summary: str
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    failure: Failure | None = None

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def causes(self) -> set[str]:
        """Identifiers from the catalogue. Empty if it conforms, or if nothing there explains it."""
        return {finding.cause for finding in self.findings}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        notes = "\n".join(_wrap(note, "", "  ") for note in self.notes)
        parts = [self.summary, *self.findings, notes, self.failure]
        return "\n\n".join(str(part) for part in parts if part)


def _wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
