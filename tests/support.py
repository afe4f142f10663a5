"""Small things that many tests need."""

import numpy as np
import torch
from autograd import make_vjp
from hypothesis import strategies as st

from npseq2seq.seq2seq.objective import Batch

seeds = st.integers(0, 2**31 - 1)
sizes = st.integers(1, 5)


def assert_close(ours, theirs, tolerance=1e-10, name=""):
    """Equal in structure and shape, and to an absolute tolerance, tensor by tensor."""
    if isinstance(theirs, dict):
        assert set(ours) == set(theirs)
        for key in theirs:
            assert_close(ours[key], theirs[key], tolerance, f"{name} {key}")
    elif isinstance(theirs, tuple | list):
        for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            assert_close(a, b, tolerance, f"{name} {position}")
    elif theirs is None:
        assert ours is None
    else:
        theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else theirs
        assert np.shape(ours) == np.shape(theirs), name
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=tolerance, equal_nan=False, err_msg=name
        )


def pull_back(f, args, seed=0):
    """f(*args), a random cotangent for it, and autograd's gradient for each argument."""
    vjp, value = make_vjp(lambda packed: f(*packed))(tuple(args))
    rng = np.random.default_rng(seed)

    def like(array):
        return rng.normal(size=np.shape(array)).astype(array.dtype)

    cotangent = tuple(map(like, value)) if isinstance(value, tuple) else like(value)
    return value, cotangent, vjp(cotangent)


def torch_backward(outputs, cotangents):
    if not isinstance(outputs, tuple):
        outputs, cotangents = (outputs,), (cotangents,)
    torch.autograd.backward(outputs, [torch.as_tensor(c) for c in cotangents])


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def random_batch(seed, rows=3, source=(5, 11), target=(4, 13)):
    """Ragged rows that end in EOS, with random ids in the padding. A side is (width, words)."""
    rng = np.random.default_rng(seed)
    arrays = []
    for width, words in (source, target):
        ids = rng.integers(0, words, (rows, width))
        lengths = rng.integers(1, width + 1, rows)
        ids[np.arange(rows), lengths - 1] = 1
        arrays += [ids, lengths]
    return Batch(*arrays)
