"""How noisy f is along a line, measured: its dtype does not say what it does inside."""

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.gradients.line import Line
from npseq2seq.gradients.richardson import RATIO

POINTS, DEGREE = 14, 5


def scatter(line: Line, start: float, stop: float, rng: np.random.Generator) -> float:
    """The standard deviation of φ about a polynomial, at uneven points from start to stop."""
    places = (np.arange(POINTS) + rng.uniform(0.1, 0.9, POINTS)) / POINTS
    rises = np.array([line.rise(start + place * (stop - start)) for place in places])
    if not np.all(np.isfinite(rises)):
        return 0.0
    basis = np.linalg.qr(np.vander(2 * places - 1, DEGREE + 1))[0]
    rises -= rises[0]
    misfit = rises - basis @ (basis.T @ rises)
    return float(np.hypot.reduce(misfit) / np.sqrt(POINTS - DEGREE - 1))


def first_jump(line: Line, steps: Array, rises: Array, noise: Array) -> tuple[float, float]:
    """The height and place of the nearest jump of φ on one side, or zeros if it only bends.

    Rounding inside f makes it a staircase, which looks perfectly smooth from within one stair.
    So go out to the first step that the shorter ones do not predict, and bisect: a bend or a
    kink fades as the interval shrinks, and a jump does not. `steps` carry the side's sign.
    """
    secants = rises / steps
    predicted = steps[2:] * (secants[1:-1] + RATIO * (secants[1:-1] - secants[:-2]))  # a parabola
    surprises = np.flatnonzero(np.abs(rises[2:] - predicted) > 200 * noise[1:-1])
    if not surprises.size:
        return 0.0, 0.0
    k = surprises[0] + 1
    curvature = (secants[k] - secants[k - 1]) / (steps[k] - steps[k - 1])

    def excess(t: float, rise: float) -> tuple[float, float]:
        return t, rise - t * (secants[k] + curvature * (t - steps[k]))

    near, far = excess(steps[k], rises[k]), excess(steps[k + 1], rises[k + 1])
    faded = max(abs(far[1] - near[1]) / 512, 8 * noise[k])
    for _ in range(16):
        t = (near[0] + far[0]) / 2
        middle = excess(t, line.rise(t))
        if abs(middle[1] - near[1]) > abs(far[1] - middle[1]):
            far = middle
        else:
            near = middle
        if not abs(far[1] - near[1]) > faded:
            return 0.0, 0.0
    return abs(far[1] - near[1]), far[0]
