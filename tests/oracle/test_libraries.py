"""Real implementations, and their layouts of the weights."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import npseq2seq as ns
from npseq2seq.oracle import check_attention, check_gru, check_gru_cell, from_layout, to_layout


def weights(**options):
    torch.manual_seed(0)
    return {key: a.numpy() for key, a in torch.nn.GRU(3, 5, **options).state_dict().items()}


def onnx_gru(**attributes):
    def run(params, x, h0, lengths):
        feeds = {"X": x.transpose(1, 0, 2), **to_layout(params, "onnx"), "initial_h": h0}
        feeds["sequence_lens"] = None if lengths is None else lengths.astype(np.int32)
        feeds = {name: array for name, array in feeds.items() if array is not None}
        names = [n * (n in feeds) for n in ("X", "W", "R", "B", "sequence_lens", "initial_h")]
        make = onnx.helper
        node = make.make_node(
            "GRU", names, ["Y", "H"], hidden_size=feeds["R"].shape[2], **attributes
        )
        inputs = [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ]
        outputs = [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "YH"]
        graph = make.make_graph([node], "gru", inputs, outputs)
        model = make.make_model(graph, opset_imports=[make.make_opsetid("", 14)], ir_version=8)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        y, h_n = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
        return y.transpose(2, 0, 1, 3).reshape(*x.shape[:2], -1), h_n

    return run


def test_onnx_runtime_at_its_defaults_resets_before():
    verdict = check_gru(onnx_gru(), dtype="float32")
    assert verdict.causes == {"reset-before"}
    assert "linear_before_reset=1" in str(verdict) and "a convention" in str(verdict)
    assert check_gru(onnx_gru(), dtype="float32", reset_after=False, bias=False)


def test_onnx_runtime_conforms_once_told():
    run = onnx_gru(linear_before_reset=1, direction="bidirectional")
    assert check_gru(run, dtype="float32", bidirectional=True)


def torch_gru(packed, layers=1, bidirectional=False):
    def run(params, x, h0, lengths):
        sizes = x.shape[2], params["weight_hh_l0"].shape[1], layers
        module = torch.nn.GRU(*sizes, batch_first=True, bidirectional=bidirectional).double()
        module.load_state_dict({key: torch.tensor(array) for key, array in params.items()})
        x, h0, rnn = torch.tensor(x), None if h0 is None else torch.tensor(h0), torch.nn.utils.rnn
        if lengths is None or not packed:
            return module(x, h0)
        outputs, h_n = module(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False), h0)
        return rnn.pad_packed_sequence(outputs, True, total_length=x.shape[1])[0], h_n

    return run


def test_pytorch_conforms_when_packed_and_runs_through_the_padding_when_not():
    assert check_gru(torch_gru(True, 2, True), layers=2, bidirectional=True)
    assert check_gru(torch_gru(False)).causes == {"padding-not-skipped"}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_scaled_dot_product_attention_differs_by_its_scale_alone(dtype):
    def run(q, k, v, mask):
        q, k, v = (torch.tensor(a).to(getattr(torch, dtype)) for a in (q, k, v))
        mask = None if mask is None else torch.tensor(mask)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)

    (finding,) = check_attention(run, dtype=dtype).findings
    assert finding.cause == "scale" and finding.convention and "Q Kᵀ / √d" in finding.computes
    assert check_attention(run, dtype=dtype, scale="sqrt")


@pytest.mark.parametrize("name", ["onnx", "keras", "flax"])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True}])
def test_a_round_trip_keeps_the_function_and_the_dtype(name, options):
    params, x = weights(**options), np.random.default_rng(0).random((2, 4, 3), np.float32)
    back = from_layout(to_layout(params, name), name)
    np.testing.assert_allclose(ns.gru(back, x)[0], ns.gru(params, x)[0], atol=1e-6)
    if name != "flax":  # which keeps only the sum of two biases
        assert back.keys() == params.keys()
        assert all(np.array_equal(back[key], params[key]) for key in params)


def test_a_cell_of_tensors_converts_and_comes_back():
    state = torch.nn.GRUCell(3, 5).half().state_dict()
    back = from_layout(list(to_layout(state, "keras").values()), "keras", cell=True)
    assert all(back[k].dtype == np.float16 and np.array_equal(back[k], state[k]) for k in state)


@pytest.mark.parametrize(
    ("convert", "words"),
    [
        (lambda p: to_layout(p, "jax"), "the layout must be"),
        (lambda p: to_layout({"weight": p["bias_ih_l0"]}, "onnx"), "expected the keys"),
        (
            lambda p: to_layout(p | {"bias_hh_l0": np.zeros(3)}, "onnx"),
            "bias_hh_l0: expected shape",
        ),
        (lambda p: to_layout(p, "flax", reset_after=False), "reset gate"),
        (lambda p: from_layout(to_layout(p, "keras"), "onnx"), "a dict of W, R"),
        (lambda p: from_layout(list(p.values())[:2], "keras"), "recurrent_kernel: expected shape"),
        (lambda p: from_layout([to_layout(p, "flax")] * 2, "flax"), "weight_ih_l1: expected shape"),
    ],
)
def test_wrong_weights_are_refused(convert, words):
    with pytest.raises(ns.InputError, match=words):
        convert(weights())


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return keras


@pytest.mark.frameworks
@pytest.mark.parametrize("reset_after", [True, False])
def test_keras_conforms(keras, reset_after):
    def run(params, x, h):
        cell = keras.layers.GRUCell(h.shape[1], reset_after=reset_after)
        cell.build(x.shape)
        cell.set_weights(list(to_layout(params, "keras", reset_after=reset_after).values()))
        return cell(x, [h])[0]

    assert check_gru_cell(run, dtype="float32", reset_after=reset_after)


@pytest.mark.frameworks
@pytest.mark.parametrize("reset_after", [True, False])
def test_the_weights_of_a_bidirectional_keras_layer_run_here_and_go_back(keras, reset_after):
    keras.utils.set_random_seed(0)
    options = {
        "return_sequences": True,
        "bias_initializer": "he_normal",
        "reset_after": reset_after,
    }
    layer = keras.layers.Bidirectional(keras.layers.GRU(5, **options))
    x = np.random.default_rng(0).random((2, 4, 3), np.float32)
    expected = layer(x)
    params = from_layout(layer.get_weights(), "keras")
    np.testing.assert_allclose(ns.gru(params, x, reset_after=reset_after)[0], expected, atol=2e-6)
    ways = to_layout(params, "keras", reset_after=reset_after)
    back = [*ways["forward"].values(), *ways["backward"].values()]
    assert all(map(np.array_equal, back, layer.get_weights()))


@pytest.mark.frameworks
def test_flax_conforms_and_its_weights_run_here():
    import jax
    from flax import linen

    def run(params, x, h):
        return linen.GRUCell(h.shape[1]).apply({"params": to_layout(params, "flax")}, h, x)[0]

    assert check_gru_cell(run, dtype="float32")
    layer = linen.RNN(linen.GRUCell(5, bias_init=linen.initializers.normal(1.0)))
    x = np.random.default_rng(0).random((2, 4, 3), np.float32)
    variables = layer.init(jax.random.key(0), x)
    outputs, _ = ns.gru(from_layout(variables, "flax"), x)
    np.testing.assert_allclose(outputs, layer.apply(variables, x), atol=2e-6)
