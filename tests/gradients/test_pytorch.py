"""The adapter for PyTorch functions and modules."""

import pytest
import torch

from npseq2seq import gradcheck
from npseq2seq.errors import InputError
from npseq2seq.gradients import check_torch
from tests.gradients.functions import normal


def cube(backward):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * backward(*ctx.saved_tensors)

    return Cube


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_custom_function(dtype):
    x = torch.tensor(normal(2, 3), dtype=dtype)
    assert check_torch(cube(lambda x: 3 * x**2), (x,)).ok
    assert "wrong sign" in check_torch(cube(lambda x: -3 * x**2).apply, (x,)).reason


def test_double_backward():
    assert check_torch(cube(lambda x: 3 * x**2), (normal(3),), order=2).ok
    half_hidden = cube(lambda x: 3 * x * x.detach())
    assert check_torch(half_hidden, (normal(3),)).ok
    assert "order 2" in check_torch(half_hidden, (normal(3),), order=2).reason


def test_a_modules_parameters_and_inputs_are_checked():
    torch.manual_seed(0)
    gru = torch.nn.GRU(2, 3).double()
    gru.bias_ih_l0.requires_grad_(False)
    report = check_torch(gru, (normal(4, 1, 2),))
    assert report.ok
    names = ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"]
    assert [leaf.path for leaf in report.leaves] == [*((0, name) for name in names), (1,)]


def test_a_module_is_left_as_it_was():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.ELU(inplace=True), torch.nn.BatchNorm1d(2))
    x = torch.randn(5, 2)
    before = [value.clone() for value in (x, *module.state_dict().values())]
    assert check_torch(module, (x,)).ok
    assert all(map(torch.equal, before, (x, *module.state_dict().values())))
    assert not x.requires_grad and all(p.grad is None for p in module.parameters())


def test_requires_grad_chooses_the_inputs():
    x, fixed = torch.tensor(normal(3), requires_grad=True), torch.ones(3)
    report = check_torch(lambda x, y, ids: (x * y.detach())[ids], (x, fixed, torch.tensor([0, 0])))
    assert report.ok and [leaf.path for leaf in report.leaves] == [(0,)]


def test_a_detached_result_fails():
    assert "all zeros" in check_torch(lambda x: x.detach().sin(), (normal(3),)).reason


def test_dropout_is_not_repeatable():
    torch.manual_seed(0)
    assert "not repeatable" in check_torch(torch.nn.Dropout(), (normal(20),)).reason


def test_tensors_given_to_gradcheck_are_sent_to_the_adapter():
    with pytest.raises(InputError, match="check_torch"):
        gradcheck(torch.sin, (torch.ones(2),))
