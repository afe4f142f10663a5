"""Right and wrong ports in PyTorch, which share no code with the oracle or its catalogue.

A port has a seeded style (its algebra, its order of summing, where it rounds) and a set of planted
causes, each in a seeded form. Its gradients come from PyTorch's autograd.
"""

import itertools
import math
import random

import numpy as np
import torch

CELL = [
    "gate-order",
    "bias-gate-order",
    "reset-before",
    "reset-after",
    "reset-unused",
    "update-flipped",
    "hidden-bias-missing",
    "hidden-bias-outside-reset",
    "weights-transposed",
    "gate-activation",
    "candidate-activation",
    "bptt-truncated",
]
SEQUENCE = [
    "initial-state-ignored",
    "state-not-carried",
    "outputs-reversed",
    "padding-not-skipped",
    "reverse-starts-in-padding",
    "state-order",
]
MASKS = ["mask-ignored", "mask-inverted", "mask-multiplied", "mask-added", "mask-after-softmax"]
PLANTABLE = {
    "gru_cell": CELL,
    "gru": CELL + SEQUENCE,
    "attention": [
        "softmax-axis",
        "scale",
        *MASKS,
        "softmax-overflow",
        "masked-row",
        "softmax-diagonal-only",
    ],
    "embedding": ["index-offset", "repeats-not-summed"],
}
BACKWARD = {"bptt-truncated", "softmax-diagonal-only", "repeats-not-summed"}
ORDERS = list(itertools.permutations(range(3)))[1:]


class Port:
    """`fn` and `vjp` for ns.oracle, and the `options` to check them with."""

    def __init__(self, operator, causes=(), dtype="float64", seed=0, **options):
        self.operator, self.causes, self.seed = operator, set(causes), seed
        self.given = getattr(torch, dtype)
        wide = torch.float64 if dtype == "float32" else torch.promote_types(self.given, torch.float)
        self.inner = self.pick("rounding", [self.given, self.given, wide])
        self.options = {"dtype": dtype}
        if operator.startswith("gru"):
            after = "reset-before" in causes or self.pick("reset", [True, True, False])
            if "hidden-bias-outside-reset" in causes:
                after = True
            self.options["reset_after"] = after and "reset-after" not in causes
        if operator == "gru":
            both = bool({"reverse-starts-in-padding", "state-order"} & self.causes)
            self.options["bidirectional"] = both or self.pick("ways", [False, True])
            self.options["layers"] = self.pick("layers", [1, 1, 2])
        if operator == "attention":
            self.options["scale"] = self.pick("asked", [1.0, "sqrt"])
        self.options |= options

    def pick(self, what, choices):
        """The same choice on every call, whichever other causes are planted."""
        return random.Random(f"{self.seed} {what}").choice(choices)

    def fn(self, *args):
        with torch.no_grad():
            return self._run(self._tensors(args))

    def vjp(self, cotangent, *args):
        args = self._tensors(args)
        outputs = self._run(args)
        pairs = zip(outputs, cotangent) if self.operator == "gru" else [(outputs, cotangent)]  # noqa: B905
        for output, weight in pairs:
            if output.requires_grad:
                output.backward(torch.tensor(weight).to(self.given), retain_graph=True)

        def gradient(arg):
            if isinstance(arg, dict):
                return {key: gradient(value) for key, value in arg.items()}
            if arg is None or not arg.is_floating_point():
                return None
            return torch.zeros_like(arg) if arg.grad is None else arg.grad.to(self.given)

        return tuple(map(gradient, args))

    def _tensors(self, value):
        if isinstance(value, dict):
            return {key: self._tensors(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._tensors, value))
        if value is None or value.dtype.kind != "f":
            return None if value is None else torch.tensor(value)
        return torch.tensor(np.array(value)).to(self.inner).requires_grad_()

    def _run(self, args):
        result = getattr(self, self.operator)(*args)
        if isinstance(result, tuple):
            return tuple(part.to(self.given) for part in result)
        return result.to(self.given)

    def matmul(self, a, b):
        if self.pick("sums", ["library", "library", "loop"]) == "library":
            return a @ b
        terms = a.unsqueeze(-1) * b.unsqueeze(-3)  # each partial sum is rounded, last term first
        return sum(reversed(terms.unbind(-2)))

    def sigmoid(self, x):
        if "gate-activation" in self.causes:
            slope = self.pick("slope", [0.2, 1 / 6, 0.25, 0.125, 0.31, 0.5])
            steep = self.pick("steep", [0.5, 2.0, 1.702, 0.75, 1.3, 3.0])
            kind = self.pick("gate", ["hard", "hard", "steep", "steep", "tanh"])
            if kind == "hard":
                return (x * slope + 0.5).clamp(0, 1)
            return torch.sigmoid(steep * x) if kind == "steep" else x.tanh()
        return x.sigmoid() if self.pick("sigmoid", [0, 1]) else (1 + (x / 2).tanh()) / 2

    def tanh(self, x):
        if "candidate-activation" in self.causes:
            return self.pick(
                "n", [torch.relu, torch.sigmoid, torch.clone, lambda y: y.clamp(-1, 1)]
            )(x)
        return x.tanh() if self.pick("tanh", [0, 1, 1]) else 2 * (2 * x).sigmoid() - 1

    def gru_cell(self, p, x, h, suffix=""):
        has, size = self.causes.__contains__, h.shape[-1]
        w = {side: p[f"weight_{side}{suffix}"] for side in ("ih", "hh")}
        b = {side: p.get(f"bias_{side}{suffix}", x.new_zeros(3 * size)) for side in ("ih", "hh")}
        if has("weights-transposed"):
            for side in self.pick("sides", [["hh"], ["ih"], ["ih", "hh"]]):
                if self.pick("transpose", ["blocks", "buffer"]) == "buffer":
                    w[side] = w[side].reshape(-1, 3 * size).T
                else:
                    w[side] = torch.cat([block.reshape(-1, size).T for block in w[side].chunk(3)])

        def shuffled(arrays, order):
            return {k: torch.cat([a.chunk(3)[i] for i in order]) for k, a in arrays.items()}

        if has("bias-gate-order"):
            b = shuffled(b, self.pick("bias order", ORDERS))
        if has("gate-order"):
            w, b = (shuffled(arrays, self.pick("order", ORDERS)) for arrays in (w, b))
        if has("hidden-bias-missing"):
            kept = self.pick("kept", [0, 2 * size])
            b["hh"] = torch.cat([b["hh"][:kept], h.new_zeros(3 * size - kept)])
        if has("bptt-truncated"):
            h = h.detach()

        from_x = self.matmul(x, w["ih"].T) + b["ih"]
        if self.pick("fused", [False, True]):
            joint = torch.cat([w["ih"], w["hh"]], 1)[: 2 * size]
            gates = self.matmul(torch.cat([x, h], 1), joint.T) + (b["ih"] + b["hh"])[: 2 * size]
        else:
            gates = (from_x + (self.matmul(h, w["hh"].T) + b["hh"]))[:, : 2 * size]
        r, z = self.sigmoid(gates).chunk(2, 1)
        r = torch.ones_like(r) if has("reset-unused") else r
        w_n, b_n = w["hh"][2 * size :].T, b["hh"][2 * size :]
        if has("reset-before") or not (self.options["reset_after"] or has("reset-after")):
            from_h = self.matmul(r * h, w_n) + b_n
        elif has("hidden-bias-outside-reset"):
            from_h = r * self.matmul(h, w_n) + b_n
        else:
            from_h = r * (self.matmul(h, w_n) + b_n)
        n = self.tanh(from_x[:, 2 * size :] + from_h)
        old, new = (n, h) if has("update-flipped") else (h, n)
        return new + z * (old - new) if self.pick("blend", [0, 1]) else z * old + (1 - z) * new

    def gru(self, p, x, h0, lengths):
        has, (batch, steps, _) = self.causes.__contains__, x.shape
        ways = ["", "_reverse"][: 1 + self.options["bidirectional"]]
        layers = self.options["layers"]
        if h0 is None or has("initial-state-ignored"):
            h0 = x.new_zeros(layers * len(ways), batch, p["weight_hh_l0"].shape[1])
        if lengths is None or has("padding-not-skipped"):
            lengths = torch.full((batch,), steps)
        finals = []
        for layer in range(layers):
            halves = []
            for way in ways:
                h = start = h0[len(finals)]
                outputs = {}
                for t in reversed(range(steps)) if way else range(steps):
                    given = start if has("state-not-carried") else h
                    new = self.gru_cell(p, x[:, t], given, f"_l{layer}{way}")
                    real = (t < lengths).unsqueeze(1)
                    h = new if way and has("reverse-starts-in-padding") else new.where(real, h)
                    outputs[t] = h * real
                appended = has("outputs-reversed") and self.pick("reversed", [0, 1])
                halves.append(
                    torch.stack([outputs[t] for t in (outputs if appended else range(steps))], 1)
                )
                finals.append(h)
            x = torch.cat(halves, 2)
        if has("outputs-reversed") and not (appended and len(ways) > 1):
            x = x.flip(1)
        if has("state-order"):
            kind = self.pick("states", ["outputs", "backwards", "by direction"])
            if kind == "outputs":
                x = x.roll(x.shape[2] // 2, 2)
            elif kind == "by direction" and layers > 1:
                finals = finals[::2] + finals[1::2]
            else:
                finals.reverse()
        return x, torch.stack(finals)

    def attention(self, q, k, v, mask):
        has, size = self.causes.__contains__, q.shape[-1]
        scale = 1 / math.sqrt(size) if self.options["scale"] == "sqrt" else self.options["scale"]
        if has("scale"):
            other = 1.0 if self.options["scale"] == "sqrt" else size**-0.5
            scale = self.pick("scale", [other, other, 1 / size, size**0.5, 0.125, 1.5, size**-0.25])
        early = self.pick("scale first", [False, True])
        s = self.matmul(q * scale, k.mT) if early else self.matmul(q, k.mT) * scale
        if mask is None or has("mask-ignored"):
            return self.matmul(self.softmax(s), v)
        mask = ~mask if has("mask-inverted") else mask
        if has("mask-multiplied"):
            weights = self.softmax(s * mask)
        elif has("mask-added"):
            weights = self.softmax(s + mask)
        elif has("mask-after-softmax"):
            weights = self.softmax(s)
        else:
            lowest = max(-1e9, torch.finfo(s.dtype).min)
            fill = self.pick("fill", [-math.inf, lowest])
            if has("masked-row"):
                weights = self.softmax(s.masked_fill(~mask, fill))
            else:
                sees = mask.any(-1, keepdim=True)
                weights = self.softmax(s.masked_fill(~mask & sees, fill)) * sees
        return self.matmul(weights * mask if has("mask-after-softmax") else weights, v)

    def softmax(self, s):
        axis = self.pick("axis", [0, 1, "all", "one"]) if "softmax-axis" in self.causes else 2
        lines = {"all": s.reshape(-1), "one": s.unsqueeze(0)}.get(axis, s)
        axis = axis if isinstance(axis, int) else 0
        if "softmax-overflow" in self.causes:
            weights = lines.exp() / lines.exp().sum(axis, keepdim=True)
        elif self.pick("softmax", ["library", "by hand"]) == "library":
            weights = lines.softmax(axis)
        else:
            powers = (lines - lines.detach().amax(axis, keepdim=True)).exp()
            weights = powers * powers.sum(axis, keepdim=True).reciprocal()
        weights = weights.reshape(s.shape)
        return (
            _LikeSigmoid.apply(s, weights.detach())
            if "softmax-diagonal-only" in self.causes
            else weights
        )

    def embedding(self, table, ids):
        if "index-offset" in self.causes:
            ids = ids + self.pick("offset", [-1, 1])
            edge = self.pick("edge", ["wrap", "clip", "raise"])
            ids = {"wrap": ids % len(table), "clip": ids.clamp(0, len(table) - 1)}.get(edge, ids)
        if "repeats-not-summed" in self.causes:
            return _Overwriting.apply(table, ids)
        if "index-offset" in self.causes or self.pick("lookup", [0, 1]):
            return table[ids]
        return torch.nn.functional.one_hot(ids, len(table)).to(table.dtype) @ table


class _LikeSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, weights):
        ctx.weights = weights
        return weights.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.weights * (1 - ctx.weights), None


class _Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.ids, ctx.rows = ids.flatten(), len(table)
        return table[ids]

    @staticmethod
    def backward(ctx, upstream):
        gradient = upstream.new_zeros(ctx.rows, upstream.shape[-1])
        for row, part in zip(ctx.ids, upstream.flatten(0, -2), strict=True):
            gradient[row] = part
        return gradient, None
