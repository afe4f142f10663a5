"""Find the smallest set of catalogued mistakes that reproduces a candidate's results.

There are some 10⁵ sets of three, so the search is best-first: take the guess that is nearest so
far, fit its constants, and try every guess one mistake away from it. Nearness only steers. A guess
is accepted when every entry of every probe is within the tolerance that right code is held to.
"""

import heapq
import math
import operator
import time
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, takewhile

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.oracle.catalogue import Guess, Mistake, causes_of, mistakes, place
from npseq2seq.oracle.comparison import RIGHT, mismatches, residuals
from npseq2seq.oracle.precision import PRECISIONS
from npseq2seq.oracle.problem import Observation, Problem

MOST_CAUSES = 4
MOST_GUESSES = 2500
SECONDS = 3.0  # of processor time; only large fixed sizes come near it
GUIDES = 3  # the probes on which every guess is scored
PENALTY = 0.15  # what a further mistake must gain in the score


def _rms(errors: Array) -> float:
    return math.sqrt(errors @ errors / errors.size)


def _with(guess: Guess, mistake: Mistake) -> Guess:
    return frozenset([mistake, *(old for old in guess if not old.clashes(mistake))])


class Search:
    def __init__(self, problem: Problem, observations: list[Observation]) -> None:
        self.problem = problem
        self.seen = [seen for seen in observations if seen.outputs]
        self.options = mistakes(problem, "forward")
        _, self.unit, slack = PRECISIONS[problem.dtype]
        self.noise = slack * self.unit  # smaller errors are all alike
        self.deadline = time.thread_time() + SECONDS

    @property
    def out_of_time(self) -> bool:
        return time.thread_time() > self.deadline

    def explain_outputs(self) -> Guess | None:
        """The simplest guess that fits the forward pass, or None."""
        queue: list[tuple[float, int, Guess]] = [(0.0, 0, RIGHT)]
        tried = {RIGHT}
        visits: Counter[object] = Counter()

        def offer(guesses: Iterator[Guess], parent_score: float) -> float:
            """Queue the new guesses that make a difference, and return the best gain."""
            gain = 0.0
            for guess in takewhile(lambda _: not self.out_of_time, guesses):
                if guess not in tried:
                    tried.add(guess)
                    score = self._score(guess)
                    gain = max(gain, parent_score - score)
                    if score != parent_score:
                        heapq.heappush(queue, (score + PENALTY * len(guess), len(tried), guess))
            return gain

        while queue and len(tried) < MOST_GUESSES and not self.out_of_time:
            guess = heapq.heappop(queue)[2]
            # Without this, one promising set of causes in its many variants would fill the search.
            likeness = frozenset(causes_of(guess)), round(self._score(guess) / 3)
            visits[likeness] += 1
            if visits[likeness] > 2:
                continue
            guess = self._tuned(guess)
            if guess and self._fits(guess):
                guess = self._simplified(guess)
                return guess if self._convincing(guess) else None
            score = self._score(guess)
            if offer(self._neighbours(guess), score) < 1 and visits[likeness] == 1:
                offer(self._exchanges(guess), score)
        return None

    def explain_gradients(self, forward: Guess) -> Guess | None:
        """`forward` and what the backward pass adds to it, or None if nothing fits."""
        options = [m for m in mistakes(self.problem, "backward") if m not in forward]
        for size in range(4):
            for chosen in combinations(options, size):
                added = frozenset(chosen)
                if len(causes_of(added)) < size:
                    continue
                # The backward pass may be that of the wrong forward pass, or of the right one.
                if any(
                    self._fits_gradients(base | added) for base in dict.fromkeys([forward, RIGHT])
                ):
                    return forward | added
        return None

    def _fits_gradients(self, guess: Guess) -> bool:
        return not any(mismatches(self.problem, guess, seen, True) for seen in self.seen)

    def _neighbours(self, guess: Guess) -> Iterator[Guess]:
        yield from (guess - {mistake} for mistake in sorted(guess, key=place))
        for mistake in self.options:
            near = _with(guess, mistake)
            if len(causes_of(near)) <= MOST_CAUSES:
                yield near

    def _exchanges(self, guess: Guess) -> Iterator[Guess]:
        """Put another mistake in the place of one: z for 1 − z, say, in the place of σ(−x)."""
        for old in sorted(guess, key=place):
            for new in (new for new in self.options if new.variant is not old.variant):
                other = _with(guess - {old}, new)
                rival = new.cause is old.cause and new.constant is not None
                if len(causes_of(other)) <= MOST_CAUSES:
                    yield self._tuned(other) if rival else other

    def _misfits(self, guess: Guess) -> Iterator[list[Array]]:
        """Residuals, probe by probe: on the guides, then on as far as the first clear miss."""
        missed = False
        for number, seen in enumerate(self.seen):
            if missed and number >= GUIDES:
                return
            errors = residuals(self.problem, guess, seen)
            missed = missed or max(map(_rms, errors)) > math.sqrt(self.unit) / 2
            yield errors

    def _score(self, guess: Guess) -> float:
        """Σ log(error), which rewards getting one probe exactly right. Lower is better."""
        return sum(map(self._cost, self._misfits(guess)))

    def _cost(self, errors: list[Array]) -> float:
        return sum(math.log(_rms(e) + self.noise) for e in errors)

    def _errors(self, guess: Guess) -> Iterator[float]:
        """The size of the error in each result of each probe."""
        return (_rms(e) for seen in self.seen for e in residuals(self.problem, guess, seen))

    def _fits(self, guess: Guess) -> bool:
        if any(_rms(e) > 0.25 for e in residuals(self.problem, guess, self.seen[0])):
            return False  # hopeless, so spare the cost of a tolerance
        return not any(mismatches(self.problem, guess, seen) for seen in self.seen)

    def _tuned(self, guess: Guess) -> Guess:
        """Fit the constants by Gauss-Newton, weighting each result as the score does."""
        free = sorted((m for m in guess if m.constant is not None), key=place)
        if not free:
            return guess
        probes = self.seen[: min(GUIDES + 2, len(list(self._misfits(guess))))]

        def at(values: Array) -> Guess:
            tuned = (m._replace(constant=float(a)) for m, a in zip(free, values, strict=True))
            return guess.difference(free).union(tuned)

        def errors_at(values: Array) -> list[Array]:
            return [e for seen in probes for e in residuals(self.problem, at(values), seen)]

        values = np.array([m.constant for m in free], dtype=float)
        errors = errors_at(values)
        for _ in range(12):
            weights = np.concatenate([np.full(e.size, 1 / (_rms(e) + self.noise)) for e in errors])
            now = np.concatenate(errors)
            nudged = [np.concatenate(errors_at(values + 1e-7 * e)) for e in np.eye(len(free))]
            slopes = (np.array(nudged) - now) / 1e-7 * weights
            step = np.linalg.lstsq(slopes.T, -now * weights)[0]
            for shrink in (1, 0.3, 0.1):
                tried = errors_at(values + shrink * step)
                if self._cost(tried) < self._cost(errors):
                    break
            gain = self._cost(errors) - self._cost(tried)
            if gain > 0:
                values, errors = values + shrink * step, tried
            if gain < 0.01 or self.out_of_time:
                break
        return at(values)

    def _simplified(self, guess: Guess) -> Guess:
        """Among the guesses nearby that also fit, the one with the fewest causes."""
        self.deadline += 0.5
        fitting = {guess: self._score(guess)}
        limits = [2 * error + max(self.unit / 2, 1e-4) for error in self._errors(guess)]
        for other in self._alternatives(guess):
            if self.out_of_time:
                break
            as_near = all(map(operator.le, self._errors(other), limits))
            if as_near and other not in fitting and self._fits(other):
                fitting[other] = self._score(other)
        fewest = min(len(causes_of(other)) for other in fitting)
        fitting = {g: score for g, score in fitting.items() if len(causes_of(g)) == fewest}
        # Scores this close to the best differ by rounding alone; then the plainest wording wins.
        margin = 1.0 if self.unit > 1e-4 else math.inf
        close = [g for g, score in fitting.items() if score <= min(fitting.values()) + margin]
        best = min(close, key=_intricacy)
        if (fewest, len(best)) < (len(causes_of(guess)), len(guess)):
            return self._simplified(best)
        return self._rounded(best)

    def _alternatives(self, guess: Guess) -> Iterator[Guess]:
        """Drop mistakes; put one in the place of two; exchange one."""
        ordered = sorted(guess, key=place)
        for size in (1, 2):
            for dropped in combinations(ordered, size):
                yield self._tuned(guess.difference(dropped))
        for dropped in combinations(ordered, 2):
            yield from (_with(guess.difference(dropped), mistake) for mistake in self.options)
        yield from self._exchanges(guess)

    def _rounded(self, guess: Guess) -> Guess:
        """Give each constant the fewest digits that fit as well."""
        for mistake in sorted(guess, key=place):
            for digits in range(1, 11) if mistake.constant is not None else ():
                short = mistake._replace(constant=float(f"{mistake.constant:.{digits}g}"))
                other = guess - {mistake} | {short}
                as_near = self.unit < 1e-4 or self._score(other) < self._score(guess) + 0.5
                if as_near and self._fits(other):
                    guess = other
                    break
        return guess

    def _convincing(self, guess: Guess) -> bool:
        """Whether each mistake at least halves the error of some result.

        In 16 bits, a constant can nudge an unrelated error just inside the tolerance.
        """
        limits = [2 * error + self.unit / 4 for error in self._errors(guess)]
        return all(any(map(operator.gt, self._errors(guess - {m}), limits)) for m in guess)


def _intricacy(guess: Guess) -> tuple[object, ...]:
    return len(guess), sum(m.constant is not None for m in guess), sorted(map(place, guess))
