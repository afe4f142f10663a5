"""Richardson extrapolation of difference quotients to a step of zero, with error bars.

If D(h) = D(0) + a hᵖ + …, then (rᵖ D(h) − D(r h)) / (rᵖ − 1) has no term in hᵖ. Doing so for one
power after another fills a table. Each cell's error is judged from the cells at shorter steps
(truncation) and from the noise of f (rounding).
"""

from dataclasses import dataclass

import numpy as np

from npseq2seq.arrays import Array

RATIO = 3.7  # of one step to the next; no whole number, so that no period of f fits them all
SIGMAS = 4  # how many times the noise an error bar allows for

CENTRAL, BEND, RIGHT, LEFT = range(4)
POWERS = np.array(
    [
        [2, 4, 6, 8, 10],  # (φ(h) − φ(−h)) / 2h → the mean of the two one-sided slopes
        [1, 3, 5, 7, 9],  # (φ(h) + φ(−h)) / 2h → half their difference: 0 but at a kink
        [1, 2, 3, 4, 5],  # (φ(r h) − φ(h)) / (r h − h) → the right slope, even past a jump at 0
        [1, 2, 3, 4, 5],  # and its mirror image
    ]
)


@dataclass(frozen=True)
class Limit:
    """One cell of the table: `value` ± `error`, from the steps step · RATIO^(0 … depth)."""

    value: float = 0.0
    error: float = np.inf
    step: float = 0.0
    depth: int = 0


def quotients(steps: Array, right: Array, left: Array) -> Array:
    """The four kinds of quotient at each step, (4, n), from φ(steps) and φ(−steps)."""
    table = np.full((4, steps.size), np.nan)
    table[CENTRAL] = (right - left) / (2 * steps)
    table[BEND] = (right + left) / (2 * steps)
    table[RIGHT, :-1] = np.diff(right) / np.diff(steps)
    table[LEFT, :-1] = -np.diff(left) / np.diff(steps)
    return table


def eliminate(values: Array, power: Array, sign: int = -1) -> Array:
    """Remove the term in h^power. With sign = 1, bound what that does to independent errors."""
    factor = RATIO**power
    return (factor * values[..., :-1] + sign * values[..., 1:]) / (factor - 1)


def limits(steps: Array, right: Array, left: Array, noise: Array) -> list[Limit]:
    """The best limit of each kind. `steps` rise by RATIO; `noise` is that of φ at each."""
    count = steps.size
    values = np.full((POWERS.shape[1] + 1, 4, count), np.nan)  # (depth, kind, step)
    rounding = values.copy()
    values[0] = quotients(steps, right, left)
    rounding[0, CENTRAL], rounding[0, BEND] = noise / steps, 2 * noise / steps
    rounding[0, RIGHT:, :-1] = (noise[1:] + noise[:-1]) / np.diff(steps)
    for depth, power in enumerate(POWERS.T[:, :, None]):
        values[depth + 1, :, :-1] = eliminate(values[depth], power)
        rounding[depth + 1, :, :-1] = eliminate(rounding[depth], power, 1)

    truncation = np.full_like(values, np.nan)
    truncation[..., 2:] = np.maximum(
        np.abs(values[..., 2:] - values[..., 1:-1]),
        np.abs(values[..., 2:] - values[..., :-2]) / RATIO,
    )
    errors = 2 * truncation + SIGMAS * rounding
    errors[np.isnan(errors)] = np.inf
    depths = errors.argmin(axis=0)  # (kind, step)
    best_values, best_errors = (np.take_along_axis(a, depths[None], 0)[0] for a in (values, errors))
    columns = best_values.tolist(), best_errors.tolist(), depths.tolist()
    return [_climb(steps.tolist(), *row) for row in zip(*columns, strict=True)]


def _climb(
    steps: list[float], values: list[float], errors: list[float], depths: list[int]
) -> Limit:
    """A derivative is a limit, so a long step is believed only if the short ones allow it.

    Long steps can agree with each other and be wrong: past a kink, or over many periods.
    """
    best = Limit()
    for step, value, error, depth in zip(steps, values, errors, depths, strict=True):
        if error < best.error and abs(value - best.value) <= error + best.error:
            best = Limit(value, error, step, depth)
    return best
