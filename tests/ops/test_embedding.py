import numpy as np
import pytest
import torch
from autograd import elementwise_grad

import npseq2seq as ns
from tests.support import assert_close, leaf, pull_back, torch_backward

TABLE = np.arange(1.0, 7.0).reshape(3, 2)


@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize("shape", [(), (9,), (3, 7)])
def test_agrees_with_pytorch(shape, padding_idx):
    rng = np.random.default_rng(0)
    table, ids = rng.normal(size=(4, 5)), rng.integers(0, 4, shape)
    value, cotangent, (gradient,) = pull_back(
        lambda table: ns.embedding(table, ids, padding_idx=padding_idx), [table]
    )
    table = leaf(table)
    expected = torch.nn.functional.embedding(torch.tensor(ids), table, padding_idx)
    torch_backward(expected, cotangent)
    assert_close((value, gradient), (expected, table.grad))


def test_a_repeated_id_sums_its_gradients():
    assert elementwise_grad(ns.embedding)(TABLE, [1, 1, 1])[:, 0].tolist() == [0, 3, 0]


def test_the_padding_row_is_returned_but_not_trained():
    assert_close(ns.embedding(TABLE, [0, 1, 0], padding_idx=0), TABLE[[0, 1, 0]])
    gradient = elementwise_grad(ns.embedding)(TABLE, [0, 1, 0], padding_idx=0)
    assert gradient[:, 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("ids", "got"), [([-1], "id -1"), ([0, 3], "id 3"), ([1.0], "float64"), ([True], "bool")]
)
def test_a_bad_id_is_named_with_the_size_of_the_table(ids, got):
    with pytest.raises(ns.InputError, match=f"ids: .* 3 rows, got .*{got}"):
        ns.embedding(TABLE, ids)
