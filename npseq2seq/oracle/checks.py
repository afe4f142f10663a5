"""The four checks.

Each calls `fn` on seeded probes, with NumPy arrays in our layout, and returns a `Verdict`.
They share these arguments:

    vjp     vjp(cotangent, *args) returns a tuple shaped like args, None for what is not checked
    dtype   the precision that fn computes in: float64, float32, float16 or bfloat16
    sizes   the sizes that fn is fixed to, by name; the others vary
    seed    chooses the probes' values
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from npseq2seq.errors import InputError
from npseq2seq.oracle.candidate import observe
from npseq2seq.oracle.judge import judge
from npseq2seq.oracle.probes import Abilities, make_probes
from npseq2seq.oracle.problem import Observation, Probe, Problem
from npseq2seq.oracle.verdict import Verdict

Function: TypeAlias = Callable[..., Any]


def check_gru_cell(
    fn: Function,
    *,
    vjp: Function | None = None,
    dtype: Any = "float64",
    reset_after: bool = True,
    sizes: Mapping[str, int] | None = None,
    bias: bool = True,
    seed: int = 0,
) -> Verdict:
    """Check fn(params, x, h) → h', for x (B, I), h (B, H) and the keys of torch.nn.GRUCell.

    `sizes` may fix batch, input and hidden. With `bias=False`, params holds no biases.
    """
    problem = Problem("gru_cell", dtype, reset_after)
    return judge(problem, _observe(problem, Abilities(sizes, bias), seed, fn, vjp))


def check_gru(
    fn: Function,
    *,
    vjp: Function | None = None,
    dtype: Any = "float64",
    reset_after: bool = True,
    layers: int = 1,
    bidirectional: bool = False,
    sizes: Mapping[str, int] | None = None,
    bias: bool = True,
    initial_state: bool = True,
    lengths: bool = True,
    seed: int = 0,
) -> Verdict:
    """Check fn(params, x, h0, lengths) → outputs (B, S, D·H), h_n (layers·D, B, H).

    x is (B, S, I), and params has the keys of torch.nn.GRU. h0 and lengths are None in some
    probes, and in all with `initial_state=False` and `lengths=False`. `sizes` may fix batch,
    steps, input and hidden. The cotangent of `vjp` is a pair, as the results are.
    """
    problem = Problem("gru", dtype, reset_after, layers, bidirectional)
    able = Abilities(sizes, bias, initial_state, lengths)
    return judge(problem, _observe(problem, able, seed, fn, vjp))


def check_attention(
    fn: Function,
    *,
    vjp: Function | None = None,
    dtype: Any = "float64",
    scale: float | str = 1.0,
    sizes: Mapping[str, int] | None = None,
    mask: bool = True,
    masked_rows: bool = True,
    seed: int = 0,
) -> Verdict:
    """Check fn(q, k, v, mask) → context, for q (B, T, D), k (B, S, D) and v (B, S, Dv).

    The mask is (B, T, S) and True means attend. It is None in some probes, and in all with
    `mask=False`. With `masked_rows=False` every row sees a key. `scale` is a number, or "sqrt"
    for 1/√D. `sizes` may fix batch, queries, keys, key_size and value_size.
    """
    problem = Problem("attention", dtype, scale=scale)
    able = Abilities(sizes, mask=mask, masked_rows=masked_rows)
    return judge(problem, _observe(problem, able, seed, fn, vjp))


def check_embedding(
    fn: Function,
    *,
    vjp: Function | None = None,
    dtype: Any = "float64",
    sizes: Mapping[str, int] | None = None,
    invalid_ids: bool = False,
    seed: int = 0,
) -> Verdict:
    """Check fn(table, ids) → vectors, for a table (V, H) and ids (B, S) or (S,).

    `sizes` may fix batch, steps, rows and width. With `invalid_ids`, fn must also raise for the
    ids −1 and V.
    """
    problem = Problem("embedding", dtype)
    observations = _observe(problem, Abilities(sizes), seed, fn, vjp)
    valid = observations[0].probe
    rows = len(valid.inputs["table"])
    for bad in (-1, rows) if invalid_ids else ():
        ids = valid.inputs["ids"].copy()
        ids.flat[-1] = bad
        probe = Probe(f"the id {bad}", valid.inputs | {"ids": ids}, valid.cotangents)
        accepted = observe(problem, probe, fn, None).outputs
        faults = [f"fn accepted the id {bad} in a table of {rows} rows"] if accepted else []
        observations.append(Observation(probe, faults=faults))
    return judge(problem, observations)


def _observe(
    problem: Problem, able: Abilities, seed: int, fn: Function, vjp: Function | None
) -> list[Observation]:
    if not callable(fn) or not (vjp is None or callable(vjp)):
        name, value = ("vjp", vjp) if callable(fn) else ("fn", fn)
        raise InputError(f"{name} must be a function; got {type(value).__name__}")
    observations = [observe(problem, p, fn, vjp) for p in make_probes(problem, able, seed)]
    if vjp is not None and not any(seen.gradients or seen.faults for seen in observations):
        observations[0].faults.append("vjp returned no gradient that could be checked")
    return observations
