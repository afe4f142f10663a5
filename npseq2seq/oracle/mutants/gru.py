"""A GRU whose steps can be replaced."""

from collections.abc import Callable
from typing import NamedTuple

import autograd.numpy as np
import numpy  # quicker, where nothing is differentiated
from autograd.tracer import getval

from npseq2seq.arrays import Array
from npseq2seq.oracle.precision import Arrays
from npseq2seq.oracle.problem import Problem


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


class Steps(NamedTuple):
    """The defaults are right."""

    # Reading the parameters. An order lists the stored block that is taken for r, z and n.
    read_ih: Callable[..., Array] = lambda weight: weight
    read_hh: Callable[..., Array] = lambda weight: weight
    read_bias_hh: Callable[..., Array] = lambda bias: bias
    order: tuple[int, ...] = (0, 1, 2)
    order_bias_ih: tuple[int, ...] = ()  # if empty, as the weights
    order_bias_hh: tuple[int, ...] = ()
    # One step.
    gate: Callable[..., Array] = sigmoid
    reset: Callable[..., Array] = lambda r: r
    other_reset: bool = False
    hidden_term: Callable[..., Array] = lambda r, product, bias: r * (product + bias)
    keeps_b_hn: bool = True
    candidate: Callable[..., Array] = np.tanh
    blend: Callable[..., Array] = lambda z, n, h: (1 - z) * n + z * h
    # The sequence. h0 and h_n are (layers·D, B, H); `ways` holds each direction's (B, S, H).
    initial: Callable[..., Array] = lambda h0: h0
    read_h0: Callable[..., Array] = lambda h0, layers: h0
    previous: Callable[..., Array] = lambda h, h0: h
    final: Callable[..., Array] = lambda h, h0: h
    stops_at_end: tuple[bool, bool] = (True, True)  # forward, reverse
    zeroes_padding: tuple[bool, bool] = (True, True)
    zeroes_last_layer: bool = False
    time_order: Callable[..., Array] = lambda ways, lengths, last: ways
    zeroes_afterwards: bool = False  # after time_order
    join: Callable[..., Array] = lambda ways, last: np.concatenate(ways, axis=-1)
    write_h_n: Callable[..., Array] = lambda h_n, layers: h_n
    # The backward pass.
    truncated: bool = False
    reaches_h0: bool = False  # though truncated
    crosses_padding: bool = True


def run(problem: Problem, steps: Steps, inputs: Arrays) -> Arrays:
    if problem.operator == "gru_cell":
        h = getval(inputs["h"]) if steps.truncated else inputs["h"]
        return {"h_next": _cell(problem, steps, inputs, "")(inputs["x"], h)}

    x, suffixes = inputs["x"], problem.suffixes
    batch, length = x.shape[:2]
    full = numpy.full(batch, length)
    lengths = inputs.get("lengths", full)
    live = (numpy.arange(length) < lengths[:, None])[..., None]  # (B, S, 1)
    zeros = numpy.zeros((len(suffixes), batch, inputs["weight_hh_l0"].shape[1]))
    h0 = steps.read_h0(steps.initial(inputs.get("h0", zeros)), problem.layers)
    h_n: list[Array] = []
    for layer in range(problem.layers):
        ways = []
        for way in range(problem.directions):
            cell = _cell(problem, steps, inputs, suffixes[len(h_n)])
            heeded = live if steps.stops_at_end[way] else live | True
            states, h = _scan(steps, cell, x, h0[len(h_n)], heeded, reverse=bool(way))
            ways.append(states)
            h_n.append(h)
        last = layer == problem.layers - 1
        ends = lengths if any(steps.stops_at_end) else full
        zeroed = [zeroes or (last and steps.zeroes_last_layer) for zeroes in steps.zeroes_padding]
        ways = steps.time_order(ways, ends, last) if steps.zeroes_afterwards else ways
        ways = [states * live if zeroed[way] else states for way, states in enumerate(ways)]
        ways = ways if steps.zeroes_afterwards else steps.time_order(ways, ends, last)
        x = steps.join(ways, last)
    stacked = np.concatenate([h[None] for h in h_n])
    return {"outputs": x, "h_n": steps.write_h_n(stacked, problem.layers)}


def _scan(
    steps: Steps, cell: Callable[..., Array], x: Array, h0: Array, live: Array, reverse: bool
) -> tuple[Array, Array]:
    """One direction: every state (B, S, H), and the last."""
    h, states = h0, []
    started, all_live = live[:, 0] & False, live.all()
    for t in range(x.shape[1])[:: -1 if reverse else 1]:
        previous = steps.previous(h, h0)
        if steps.truncated:
            previous = getval(previous) + (steps.reaches_h0 & ~started) * (h0 - getval(h0))
            started = started | live[:, t]
        new, held = cell(x[:, t], previous), h if steps.crosses_padding else getval(h)
        h = new if all_live else np.where(live[:, t], new, held)
        states.append(h)
    in_time = [state[:, None] for state in states[:: -1 if reverse else 1]]
    return np.concatenate(in_time, axis=1), steps.final(h, h0)


def _cell(problem: Problem, steps: Steps, params: Arrays, suffix: str) -> Callable[..., Array]:
    """One cell's step, (x, h) → h'."""
    size = params["weight_hh" + suffix].shape[1]

    def blocks(stacked: Array, order: tuple[int, ...] = ()) -> list[Array]:
        return [stacked[k * size : (k + 1) * size].T for k in order or steps.order]

    zeros = numpy.zeros(3 * size)
    w_ir, w_iz, w_in = blocks(steps.read_ih(params["weight_ih" + suffix]))
    w_hr, w_hz, w_hn = blocks(steps.read_hh(params["weight_hh" + suffix]))
    b_ir, b_iz, b_in = blocks(params.get("bias_ih" + suffix, zeros), steps.order_bias_ih)
    bias_hh = steps.read_bias_hh(params.get("bias_hh" + suffix, zeros))
    b_hr, b_hz, b_hn = blocks(bias_hh, steps.order_bias_hh)
    b_hn = b_hn * steps.keeps_b_hn

    def step(x: Array, h: Array) -> Array:
        r = steps.reset(steps.gate(x @ w_ir + b_ir + h @ w_hr + b_hr))
        z = steps.gate(x @ w_iz + b_iz + h @ w_hz + b_hz)
        if problem.reset_after != steps.other_reset:
            hidden = steps.hidden_term(r, h @ w_hn, b_hn)
        else:
            hidden = (r * h) @ w_hn + b_hn
        return steps.blend(z, steps.candidate(x @ w_in + b_in + hidden), h)

    return step
