"""Seeded inputs on which no catalogued mistake can hide.

Each list starts with the probes that show a few mistakes apart from the rest, which is what
guides the search for causes. Sizes that a caller has fixed replace those written here.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.errors import InputError
from npseq2seq.ops.checks import whole_number
from npseq2seq.oracle.precision import Arrays, is_float, representable
from npseq2seq.oracle.problem import Probe, Problem

MAX_NUMBERS = 5_000_000  # in one probe's inputs, outputs and scores
ENOUGH_RESULTS = 100

Drawn: TypeAlias = Iterator[tuple[str, Arrays, list[tuple[int, ...]]]]  # name, inputs, out shapes


@dataclass(frozen=True)
class Abilities:
    """What the candidate can be given."""

    sizes: Mapping[str, int] | None = None
    bias: bool = True
    initial_state: bool = True
    lengths: bool = True
    mask: bool = True
    masked_rows: bool = True


def make_probes(problem: Problem, able: Abilities, seed: int) -> list[Probe]:
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    _check_sizes(problem, able.sizes)
    draw = {"attention": _attention, "embedding": _embedding}.get(problem.operator, _gru)

    def exact(arrays: Arrays) -> Arrays:
        return {k: representable(a, problem.dtype) if is_float(a) else a for k, a in arrays.items()}

    probes: list[Probe] = []
    for again in ("", ", draw 2", ", draw 3", ", draw 4"):  # tiny fixed sizes show little at once
        for name, inputs, shapes in draw(problem, able, rng):
            outputs = zip(problem.signature.outputs, shapes, strict=True)
            cotangents = {output: rng.standard_normal(shape) for output, shape in outputs}
            probes.append(Probe(name + again, exact(inputs), exact(cotangents)))
        if sum(a.size for probe in probes for a in probe.cotangents.values()) >= ENOUGH_RESULTS:
            break
    return probes


def _check_sizes(problem: Problem, sizes: Mapping[str, int] | None) -> None:
    known = problem.signature.sizes
    if sizes is not None and not isinstance(sizes, Mapping):
        raise InputError(f"sizes must be a dict with keys among {', '.join(known)}; got {sizes!r}")
    for name, size in (sizes or {}).items():
        if name not in known:
            raise InputError(f"{problem.operator} has no size {name!r}; it has {', '.join(known)}")
        whole_number(f"sizes[{name!r}]", size, 1)


def _sizes(able: Abilities, **free: int) -> list[int]:
    return [int((able.sizes or {}).get(name, size)) for name, size in free.items()]


def check_count(numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise InputError(
            f"these sizes need {numbers:,} numbers in one probe; the limit is {MAX_NUMBERS:,}"
        )


def _gru(problem: Problem, able: Abilities, rng: np.random.Generator) -> Drawn:
    sequence, cells = problem.operator == "gru", len(problem.suffixes)
    few = 1 if able.initial_state else 2  # steps until W_hh matters
    saturating = 2.5 if problem.dtype == "float16" else 6.0  # biases stay where exp is finite
    plan: list[tuple[str, tuple[int, int, int, int], dict[str, float]]] = [
        # name, (B, S, I, H), and the spread of whatever is not as usual
        ("biases alone", (4, few, 8, 8), {"weight_ih": 0, "weight_hh": 0, "bias_ih": 2}),
        ("input alone", (7, few, 5, 5), {"weight_hh": 0, "bias_ih": 0, "bias_hh": 0, "x": 1.6}),
        ("equal sizes", (9, few, 4, 4), {}),
        ("unequal sizes", (2, 4, 3, 5), {}),
        ("no initial state", (3, 3, 4, 4), {"h": 0}),
        ("ragged lengths", (5, 4, 3, 3), {"ragged": 1}),
        ("ragged lengths, no initial state", (4, 7, 6, 3), {"ragged": 1, "h": 0}),
        ("saturated gates", (3, 2, 4, 6), {"bias_ih": saturating}),
        ("a batch of one", (1, 2, 2, 2), {}),
        ("one unit", (2, 1, 1, 1), {}),
        ("a long sequence", (2, 12, 2, 3), {}),
    ]
    for name, (b, s, i, h), unusual in plan:
        spread = {"weight_ih": 1, "weight_hh": 1.2, "bias_ih": 0.7, "bias_hh": 1, "x": 1, "h": 1}
        ragged = "ragged" in unusual
        if (ragged and not (sequence and able.lengths)) or ("long" in name and not sequence):
            continue
        if name == "biases alone" and not able.bias:
            continue
        usual = spread | unusual
        b, s, i, h = _sizes(able, batch=b, steps=s if sequence else 1, input=i, hidden=h)
        wide = problem.directions * h
        check_count(3 * h * (i + h + (cells - 1) * (wide + h)) + b * s * (i + cells * h))
        inputs = {}
        for cell, suffix in enumerate(problem.suffixes):
            widths = {"weight_ih": i if cell < problem.directions else wide, "weight_hh": h}
            for key, width in widths.items():
                weights = rng.standard_normal((3 * h, width)) / math.sqrt(width)
                inputs[key + suffix] = usual[key] * weights + 0.0  # + 0.0 turns −0 to 0
            for key in ("bias_ih", "bias_hh") * able.bias:
                # Evenly spread, so that even three biases cannot all be small or alike.
                levels = rng.permutation(3 * h) + rng.uniform(0.25, 0.75, 3 * h)
                inputs[key + suffix] = usual[key] * (levels / h - 1.5) * 1.15 + 0.0
        inputs["x"] = usual["x"] * rng.standard_normal((b, s, i) if sequence else (b, i))
        shape = (cells, b, h) if sequence else (b, h)
        state = rng.choice([-1, 1], shape) * rng.uniform(0.2, 1, shape)
        if not sequence:
            inputs["h"] = usual["h"] * state + 0.0
            yield name.replace("no initial", "a zero"), inputs, [shape]
            continue
        if usual["h"] and able.initial_state:
            inputs["h0"] = state
        if ragged:  # unsorted, with the shortest and the longest that can be
            lengths = [(s + 1) // 2, s, 1, *rng.integers(1, s + 1, b)][:b]
            inputs["lengths"] = np.array(lengths, dtype=np.int64)
        yield name, inputs, [(b, s, wide), shape]


def _attention(problem: Problem, able: Abilities, rng: np.random.Generator) -> Drawn:
    plan = [  # name, (B, T, S, D, Dv), masked
        ("unequal sizes", (2, 3, 5, 4, 6), False),
        ("equal sizes", (3, 3, 3, 3, 3), False),
        ("a mask", (3, 4, 6, 5, 2), True),
        ("a mask, equal sizes", (4, 4, 4, 4, 4), True),
        ("wide keys", (2, 5, 7, 16, 3), False),
        ("one query", (1, 1, 3, 2, 2), False),
        ("one key", (2, 3, 1, 2, 4), False),
        ("many keys", (2, 2, 19, 3, 2), True),
        ("a row that sees no key", (3, 4, 5, 2, 3), True),
        ("huge scores, far apart", (3, 4, 5, 3, 2), True),
        ("huge scores, close together", (2, 4, 3, 4, 2), False),
    ]
    for name, (b, t, s, d, e), masked in plan:
        blind = "no key" in name
        if (blind and not (able.mask and able.masked_rows)) or ("mask" in name and not able.mask):
            continue
        b, t, s, d, e = _sizes(able, batch=b, queries=t, keys=s, key_size=d, value_size=e)
        check_count(b * ((t + s) * (d + e) + t * s))
        scale = abs(problem.scale_for(d)) or 1.0
        room = 16_000 if problem.dtype == "float16" else 1e30  # Q Kᵀ itself must stay finite
        # Scores spread by about 1.5, where the softmax is neither flat nor one-hot.
        size = min(1.5 / scale, room / 8) / math.sqrt(d)
        q, k = (math.sqrt(size) * rng.standard_normal((b, n, d)) for n in (t, s))
        if "far apart" in name:  # past exp's range, yet a mask of −1e4 would still hide them
            q *= min(1500 / scale, room) / np.abs(q @ k.mT).max()
        if "close together" in name:  # as 1000 and 999 are, above zero and below it
            root = 2.0 ** math.floor(math.log2(min(60_000 / scale, room * min(1, 1 / scale))) / 2)
            k[..., 0] = root
            q[..., 0] = root * (-1.0) ** np.arange(b * t).reshape(b, t)
        inputs = {"q": q, "k": k, "v": 1.5 * rng.standard_normal((b, s, e))}
        if masked and able.mask:
            inputs["mask"] = _mask(rng, b, t, s)
        if blind:
            inputs["mask"][0, 0] = True
            inputs["mask"][-1, -1] = False
        yield name, inputs, [(b, t, e)]


def _mask(rng: np.random.Generator, b: int, t: int, s: int) -> Array:
    """Random, but with both values on every line along every axis, where the sizes allow."""
    mask = rng.random((b, t, s)) < 0.55
    for _ in range(50):
        before = mask.copy()
        for axis in (axis for axis in range(3) if mask.shape[axis] > 1):
            alike = mask.all(axis, keepdims=True) | ~mask.any(axis, keepdims=True)
            draw = rng.random(mask.shape)
            mask ^= alike & (draw == draw.max(axis, keepdims=True))
        if (mask == before).all():
            break
    return mask | (s == 1)


def _embedding(problem: Problem, able: Abilities, rng: np.random.Generator) -> Drawn:
    plan = [  # name, (B, S, V, H)
        ("inner ids", (2, 3, 11, 5)),
        ("repeated ids", (3, 4, 7, 2)),
        ("equal sizes", (4, 4, 4, 4)),
        ("the first and last ids", (2, 5, 6, 3)),
        ("a flat list of ids", (1, 6, 5, 3)),
        ("one id", (1, 1, 3, 2)),
        ("the last ids of a large table", (2, 3, 300, 1)),
    ]
    for name, (b, s, v, h) in plan:
        b, s, v, h = _sizes(able, batch=b, steps=s, rows=v, width=h)
        check_count((v + b * s) * h)
        # Inner ids stay in the table when they are off by one, so that mistake gives numbers.
        pool = np.arange(1, v - 1) if v > 2 else np.arange(v)
        if name == "repeated ids":
            pool = rng.permutation(pool)[: max(1, b * s // 4)]
        if "last" in name:
            pool = np.array([v - 1, 0, v // 2] if "first" in name else np.arange(v)[::-1][:9])
        ids = rng.permutation(np.resize(pool if "last" in name else rng.permutation(pool), b * s))
        flat = "flat" in name and not {"batch", "steps"} & set(able.sizes or ())
        ids = ids.astype(np.int64).reshape((s,) if flat else (b, s))
        yield name, {"table": rng.standard_normal((v, h)), "ids": ids}, [(*ids.shape, h)]
