"""Our float64 error beside PyTorch's, against a 50-digit evaluation with mpmath.

    python -m benchmarks.precision [--seeds N]

The exact side is written entry by entry from the equations, and shares no code with either. Its
gradients are central differences along a random direction, good to 25 digits.
"""

import argparse

import autograd.numpy as anp
import numpy as np
import torch
from autograd import grad
from mpmath import mp, mpf

import npseq2seq as ns

UNIT = 2.0**-53
DIGITS = 50


def exact_step(weights, x, h, reset_after=True):
    w_i, w_h, b_i, b_h = weights
    size = len(h)

    def gate(row):
        return 1 / (
            1 + mp.exp(-(mp.fdot(w_i[row], x) + b_i[row] + mp.fdot(w_h[row], h) + b_h[row]))
        )

    r, z = [gate(j) for j in range(size)], [gate(size + j) for j in range(size)]
    new = []
    for j, row in enumerate(range(2 * size, 3 * size)):
        if reset_after:
            hidden = r[j] * (mp.fdot(w_h[row], h) + b_h[row])
        else:
            hidden = mp.fdot(w_h[row], [a * b for a, b in zip(r, h, strict=True)]) + b_h[row]
        n = mp.tanh(mp.fdot(w_i[row], x) + b_i[row] + hidden)
        new.append((1 - z[j]) * n + z[j] * h[j])
    return new


def exact_gru(arrays, lengths, layers, ways):
    """Outputs then final states, flat. `arrays` holds the weights, x and h0."""
    *weights, x, h0 = arrays
    outputs, h_n = np.full((*x.shape[:2], ways * h0.shape[2]), mpf(0)), h0.copy()
    for b, length in enumerate(lengths):
        sequence = list(x[b, :length])
        for layer in range(layers):
            above = [[] for _ in sequence]
            for way in range(ways):
                cell = layer * ways + way
                for t in reversed(range(length)) if way else range(length):
                    own = weights[4 * cell : 4 * cell + 4]
                    h_n[cell, b] = exact_step(own, sequence[t], h_n[cell, b])
                    above[t].extend(h_n[cell, b])
            sequence = above
        outputs[b, :length] = sequence
    return np.concatenate([outputs.ravel(), h_n.ravel()])


def exact_attention(q, k, v, mask):
    context = []
    for query, visible in zip(q, mask, strict=True):
        powers = [mp.exp(mp.fdot(query, key)) * int(m) for key, m in zip(k, visible, strict=True)]
        context += [mp.fdot(powers, column) / (mp.fsum(powers) or 1) for column in v.T]
    return np.array(context)


def uniform_weights(module, rng):
    bound = 2 * module.hidden_size**-0.5
    return {name: rng.uniform(-bound, bound, p.shape) for name, p in module.named_parameters()}


def cell_case(rng, size, reset_after=True):
    module = torch.nn.GRUCell(size, size)
    params = uniform_weights(module, rng)

    def named(a):
        return dict(zip(params, a, strict=False))

    return (
        [*params.values(), rng.standard_normal(size), rng.uniform(-1, 1, size)],
        lambda a: np.array(exact_step(a[:4], a[4], a[5], reset_after)),
        lambda a: ns.gru_cell(named(a), a[4], a[5], reset_after=reset_after),
        (lambda a: torch.func.functional_call(module, named(a), tuple(a[4:])))
        if reset_after
        else None,
    )


def gru_case(rng, size, steps, layers, ways):
    module = torch.nn.GRU(size, size, layers, batch_first=True, bidirectional=ways == 2).double()
    params, lengths = uniform_weights(module, rng), [steps, steps // 2]

    def ours(a):
        results = ns.gru(dict(zip(params, a, strict=False)), *a[-2:], lengths=np.array(lengths))
        return anp.concatenate([anp.ravel(results[0]), anp.ravel(results[1])])

    def theirs(a):
        packed = torch.nn.utils.rnn.pack_padded_sequence(a[-2], lengths, batch_first=True)
        named = dict(zip(params, a, strict=False))
        outputs, h_n = torch.func.functional_call(module, named, (packed, a[-1]))
        outputs = torch.nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True)[0]
        return torch.cat([outputs.flatten(), h_n.flatten()])

    x, h0 = rng.standard_normal((2, steps, size)), rng.uniform(-1, 1, (layers * ways, 2, size))
    return [*params.values(), x, h0], lambda a: exact_gru(a, lengths, layers, ways), ours, theirs


def attention_case(rng, size, keys, spread):
    mask = rng.random((4, keys)) < 0.7
    mask[-1] = False
    q, k, v = (rng.standard_normal((rows, size)) for rows in (4, keys, keys))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return (
        [q * spread / size**0.5, k, v],
        lambda a: exact_attention(*a, mask),
        lambda a: anp.ravel(ns.attention(*a, mask=mask)[0]),
        lambda a: sdpa(*a, attn_mask=torch.tensor(mask), scale=1.0).flatten(),
    )


def embedding_case(rng):
    ids = rng.integers(0, 5, 40)
    return (
        [rng.standard_normal((5, 8))],
        lambda a: np.array([entry for i in ids for entry in a[0][i]]),
        lambda a: anp.ravel(ns.embedding(a[0], ids)),
        lambda a: torch.nn.functional.embedding(torch.tensor(ids), a[0]).flatten(),
    )


@mp.workdps(DIGITS)
def errors(case, rng):
    """{library: (value error, gradient error)}, in units of 2⁻⁵³.

    The value error is the largest, over the largest exact value. The gradient error is that of
    its product with a random direction, over the root of the sum of that product's squared terms.
    """
    arrays, exact, ours, theirs = case
    widen = np.vectorize(mpf, otypes=[object])
    values = exact([widen(a) for a in arrays])
    cotangent = rng.standard_normal(len(values))
    direction = [rng.standard_normal(a.shape) for a in arrays]
    step = mpf(10) ** -20
    ahead, behind = (
        exact([widen(a) + widen(d) * shift for a, d in zip(arrays, direction, strict=True)])
        for shift in (step, -step)
    )
    slope = mp.fdot(cotangent, ahead - behind) / (2 * step)

    results = {"ours": (ours(arrays), grad(lambda a: anp.dot(ours(a), cotangent))(arrays))}
    if theirs:
        tensors = [torch.tensor(a, requires_grad=True) for a in arrays]
        output = theirs(tensors)
        gradients = torch.autograd.grad(output, tensors, torch.tensor(cotangent))
        results["PyTorch"] = output.detach().numpy(), [g.numpy() for g in gradients]
    found, along = {}, np.concatenate([d.ravel() for d in direction])
    for library, (output, gradients) in results.items():
        flat = np.concatenate([g.ravel() for g in gradients])
        value_error = max(abs(widen(output) - values)) / max(abs(values))
        gradient_error = abs(mp.fdot(flat, along) - slope) / np.linalg.norm(flat * along)
        found[library] = float(value_error / UNIT), float(gradient_error / UNIT)
    return found


CASES = {
    "embedding, 40 ids of 5": embedding_case,
    "GRU cell, H = 64": lambda rng: cell_case(rng, 64),
    "GRU cell, reset before, H = 64": lambda rng: cell_case(rng, 64, reset_after=False),
    "GRU, H = 8, 100 steps": lambda rng: gru_case(rng, 8, 100, 1, 1),
    "GRU, H = 8, 10 steps, 2 layers, both ways": lambda rng: gru_case(rng, 8, 10, 2, 2),
    "attention, D = 64, 20 keys": lambda rng: attention_case(rng, 64, 20, 1),
    "attention, scores spread by 30": lambda rng: attention_case(rng, 64, 20, 30),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    print("| Case | Values: ours | PyTorch | Gradients: ours | PyTorch |")
    for name, make in CASES.items():
        runs = [errors(make(rng), rng) for rng in map(np.random.default_rng, seeds)]
        cells = [
            f"{max(run[library][kind] for run in runs):.1f}" if library in runs[0] else "n/a"
            for kind in (0, 1)
            for library in ("ours", "PyTorch")
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
