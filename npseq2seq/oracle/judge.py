"""From a candidate's results to a verdict."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from npseq2seq.oracle.catalogue import Guess, place
from npseq2seq.oracle.comparison import RIGHT, Mismatch, mismatches
from npseq2seq.oracle.precision import PRECISIONS
from npseq2seq.oracle.problem import Observation, Problem
from npseq2seq.oracle.search import Search
from npseq2seq.oracle.verdict import Failure, Finding, Verdict

FEWEST_NUMBERS = 12  # fewer results than this could fit a wrong guess by chance


@np.errstate(all="ignore")  # candidates and wrong guesses overflow
def judge(problem: Problem, observations: list[Observation]) -> Verdict:
    # A probe's gradients are judged against the reference only if its outputs are right.
    differences = [
        mismatches(problem, RIGHT, seen) or mismatches(problem, RIGHT, seen, backward=True)
        for seen in observations
    ]
    pairs = list(zip(observations, differences, strict=True))
    failed = [(seen, found) for seen, found in pairs if found or seen.faults]
    subject, count = f"{problem.operator} in {problem.dtype}", len(observations)
    if not failed:
        checked = list(dict.fromkeys(name for seen in observations for name in seen.gradients))
        gradients = f", with the gradients of {', '.join(checked)}" if checked else ""
        return Verdict(f"PASS: {subject} conforms on {count} of {count} probes{gradients}.")

    notes = list(_faults(observations))
    found = [mismatch for found in differences for mismatch in found]
    guess = _diagnose(problem, observations, found, notes) if found else RIGHT
    if found and not guess:
        notes += _hints(problem, observations, found)
    passed = [f'"{seen.probe.name}"' for seen, found in pairs if not (found or seen.faults)]
    if passed and not guess:
        notes.append(f"It passes {', '.join(passed)}.")
    smallest = min(failed, key=lambda pair: sum(a.size for a in pair[0].probe.inputs.values()))
    summary = f"FAIL: {subject} fails {len(failed)} of {count} probes."
    return Verdict(summary, _findings(problem, guess), tuple(notes), _failure(problem, *smallest))


def _diagnose(
    problem: Problem, observations: list[Observation], found: list[Mismatch], notes: list[str]
) -> Guess:
    if sum(a.size for seen in observations for a in seen.outputs.values()) < FEWEST_NUMBERS:
        notes.append("There are too few results to name a cause.")
        return RIGHT
    search = Search(problem, observations)
    forward = RIGHT if all(mismatch.backward for mismatch in found) else search.explain_outputs()
    if forward is None:
        if search.out_of_time:
            notes.append("The search for a cause ran out of time. Smaller sizes let it finish.")
        else:
            notes.append("Nothing in the catalogue explains the difference.")
        return RIGHT
    whole = search.explain_gradients(forward)
    if whole is None and forward:
        notes.append("That explains the outputs, but not the gradients. Mend it, and check again.")
    elif whole is None:
        notes.append("The outputs are right. Nothing in the catalogue explains the gradients.")
    return whole or forward


def _findings(problem: Problem, guess: Guess) -> tuple[Finding, ...]:
    scale = "1/√d" if problem.scale == "sqrt" else f"{problem.scale:g}"
    return tuple(
        Finding(
            cause.identifier,
            cause.convention,
            cause.explanation,
            "; ".join(mistake.words for mistake in same),
            cause.expected.replace("scale ·", f"{scale} ·"),
            cause.fix,
        )
        for cause, same in groupby(sorted(guess, key=place), key=lambda mistake: mistake.cause)
    )


def _faults(observations: list[Observation]) -> Iterator[str]:
    """One line for each kind of fault, from the first probe that shows it."""
    kinds: dict[str, list[tuple[str, str]]] = {}
    for seen in observations:
        for fault in seen.faults:
            kinds.setdefault(" ".join(fault.split()[:3]), []).append((seen.probe.name, fault))
    for (name, fault), *others in kinds.values():
        more = len({other for other, _ in others} - {name})
        yield f'On "{name}"{f" and {more} more" if more else ""}, {fault.rstrip(".")}.'


def _label(mismatch: Mismatch) -> str:
    return f"gradient of {mismatch.name}" if mismatch.backward else mismatch.name


def _hints(problem: Problem, observations: list[Observation], found: list[Mismatch]) -> list[str]:
    """What can be said of a difference that has no known cause."""
    hints = []
    for label in dict.fromkeys(map(_label, found)):
        got = np.concatenate([m.got[m.wrong] for m in found if _label(m) == label])
        expected = np.concatenate([m.expected[m.wrong] for m in found if _label(m) == label])
        factor = (got @ expected) / (expected @ expected)
        error = np.abs(got - expected).max()
        if not np.isfinite(got).all():
            hints.append(f"{label}: holds NaN or infinity.")
        elif not expected.any():
            hints.append(f"{label}: wrong only where it should be 0.")
        elif got.size > 5 and np.abs(got - factor * expected).max() < 0.03 * error:
            hints.append(f"{label}: {factor:.10g} times the right value, where it differs.")
        else:
            hints.append(f"{label}: off by up to {error:.2g}.")
    names = list(PRECISIONS)
    returned = {seen.returned_dtype for seen in observations}
    for coarser in names[names.index(problem.dtype) + 1 :]:
        other = replace(problem, dtype=coarser)
        if coarser in returned:
            return [
                *hints,
                f'It returned {coarser}. If it computes in that, say dtype="{coarser}".',
            ]
        if not any(mismatches(other, RIGHT, s, b) for b in (False, True) for s in observations):
            return [
                *hints,
                f"It would pass as {coarser}: is any step, or the printing, that coarse?",
            ]
    return hints


def _failure(problem: Problem, seen: Observation, found: list[Mismatch]) -> Failure:
    if not found:
        return Failure(problem, seen.probe, "; ".join(seen.faults))
    first = found[0]
    places = np.argwhere(first.wrong)
    timed = first.name in ("outputs", "context") or (problem.operator, first.name) == ("gru", "x")
    if timed:  # the first in the order of computing: a reverse pass starts at the end
        hidden = first.got.shape[-1] // problem.directions
        forward = places[places[:, 2] < hidden] if first.name == "outputs" else places
        from_end = first.backward or not len(forward)
        places = places if from_end else forward
        places = places[np.argsort(places[:, 1] * (-1 if from_end else 1), kind="stable")]
    index = tuple(int(i) for i in places[0])
    got, expected, allowed = (float(a[index]) for a in (first.got, first.expected, first.allowed))
    step = index[1] if timed else None
    where = "" if step is None else f", at {'query' if first.name == 'context' else 'step'} {step}"
    digits = 6 if not abs(got - expected) < 1e-4 else 17
    message = (
        f"First difference{where}: {_label(first)}{list(index)} is {got:.{digits}g}; "
        f"expected {expected:.{digits}g} ± {allowed:.2g}."
    )
    return Failure(problem, seen.probe, message, _label(first), index, step, got, expected, allowed)
