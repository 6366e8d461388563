"""Each kind of network keeps its accuracy, and onnxruntime runs it on int8 kernels."""

import numpy as np
import onnx
import pytest
from graphs import build, operators, save
from programs import EXTERNAL
from quantized import kernels, least_snr, optimized, quantized, rows_for, small_net, snr

import bnfold

UNEVEN = np.logspace(-1.5, 1.5, 64)


def image(g, channels=64):
    return g.input("batch", channels, 14, 14)


def conv(g, x, kernel=3, ins=64, outs=64, **settings):
    return g.conv(x, (kernel, kernel), ins, outs, **settings)


def residual(g):
    x = g.Relu(conv(g, image(g)))
    x = g.MaxPool(x, kernel_shape=[2, 2])
    return conv(g, g.Relu(g.Add(x, g.bn(conv(g, g.Relu(conv(g, x))), 64))))


def inverted_residual(g):
    """72 channels are no multiple of 16, which the fast depthwise kernel needs."""
    y = g.Clip(conv(g, conv(g, image(g)), 1, outs=72), 0.0, 6.0)
    return conv(g, conv(g, g.Clip(conv(g, y, ins=72, outs=72, group=72), 0.0, 6.0), 1, ins=72))


def squeeze_and_excite(g):
    x = g.HardSwish(conv(g, image(g)))
    gate = g.HardSigmoid(conv(g, g.Relu(conv(g, g.ReduceMean(x, [2, 3]), 1, outs=8)), 1, ins=8))
    return conv(g, g.Mul(x, gate))


def dense_block(g):
    x = conv(g, image(g))
    for width in (64, 128):
        x = g.Concat(x, conv(g, g.Relu(g.bn(x, width)), ins=width), axis=1)
    return conv(g, g.AveragePool(g.Relu(g.bn(x, 192)), kernel_shape=[2, 2], strides=[2, 2]), ins=192)


def branches(g):
    x = image(g)
    for _ in range(2):
        x = g.Relu(g.Add(g.Add(g.bn(conv(g, x), 64), g.bn(conv(g, x, 1), 64)), g.bn(x, 64)))
    return x


def split_and_silu(g):
    def unit(x, ins):
        y = conv(g, x, ins=ins)
        return g.Mul(y, g.Sigmoid(y))

    left, right = g.Split(unit(image(g), 64), [32, 32], axis=1, outputs=2)
    return conv(g, g.Concat(left, right, unit(right, 32), axis=1), ins=128)


def gemms(g):
    return g.dense(g.bn(g.Relu(g.dense(g.input("batch", 256), 256, 256)), 256), 256, 256)


def transformer(g, shape=("batch", "tokens")):
    def linear(x, ins=128, outs=128):
        return g.Add(g.MatMul(x, g.normal(ins, outs) / np.sqrt(ins)), g.normal(outs))

    x = g.input(*shape, 128)
    y = g.LayerNormalization(x, g.positive(128), g.normal(128))
    weights = g.Softmax(g.MatMul(linear(y), g.Transpose(linear(y), perm=[0, 2, 1])))
    y = linear(g.LayerNormalization(g.Add(x, g.MatMul(weights, linear(y))), g.positive(128)), outs=512)
    return linear(g.Mul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), 0.5), ins=512)


def unknown_operator(g):
    return conv(g, g.LRN(conv(g, image(g)), size=3))


@pytest.mark.parametrize(
    "recipe", [residual, inverted_residual, dense_block, branches, split_and_silu, gemms, unknown_operator]
)
def test_every_layer_runs_in_int8(recipe, tmp_path):
    report = quantized(recipe, least=22)
    assert not report.float_layers and report.bytes_after < 0.4 * report.bytes_before
    assert not {"Conv", "FusedConv", "Gemm", "FusedGemm", "BatchNormalization"} & set(kernels(report.model, tmp_path))


@pytest.mark.parametrize("recipe", [residual, inverted_residual, dense_block, branches, split_and_silu])
def test_the_integers_are_converted_only_at_the_ends(recipe, tmp_path):
    found = kernels(quantized(recipe, least=22).model, tmp_path)
    assert (found["QuantizeLinear"], found["DequantizeLinear"], found["Transpose"]) == (1, 1, 2)


def test_small_layers_stay_in_float_where_that_is_faster():
    report = quantized(squeeze_and_excite)
    assert report.int8_layers == 2 and {layer.reason for layer in report.float_layers} == {"float is faster"}


def test_a_recurrent_layer_is_listed_among_those_in_float():
    def recipe(g):
        x = g.Transpose(g.MatMul(g.input("batch", 16, 64), g.normal(64, 256) / 8), perm=[1, 0, 2])
        return g.GRU(x, g.normal(1, 24, 256) / 16, g.normal(1, 24, 8), hidden_size=8)

    assert ("GRU", "it is recurrent") in [(layer.op_type, layer.reason) for layer in quantized(recipe).float_layers]


@pytest.mark.parametrize("shape", [("batch", "tokens"), (8, 8)])
def test_a_transformer_keeps_only_its_attention_in_float(shape, tmp_path):
    report = quantized(lambda g: transformer(g, shape))
    assert report.int8_layers >= 3
    assert [layer.reason for layer in report.float_layers] == ["it has no weights"] * 2
    found = kernels(report.model, tmp_path)
    assert found["MatMulIntegerToFloat"] == report.int8_layers and not found["Erf"]


def test_a_gelu_between_int8_layers_with_uneven_channels_stays_fused(tmp_path):
    def recipe(g):
        y = g.Conv(image(g), g.normal(64, 64, 3, 3) * UNEVEN[:, None, None, None])
        y = g.Mul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), 0.5)
        return g.Conv(y, g.normal(64, 64, 3, 3) / UNEVEN[:, None, None])

    found = kernels(quantized(recipe).model, tmp_path)
    assert (found["QLinearConv"], found["Erf"]) == (2, 0)


@pytest.mark.parametrize("activation", ["Relu", "HardSwish", "SiLU"])
def test_channels_of_very_different_sizes_all_keep_their_digits(activation):
    def recipe(g):
        y = g.Conv(image(g), g.normal(64, 64, 3, 3) / 10 * UNEVEN[:, None, None, None])
        y = g.Mul(y, g.Sigmoid(y)) if activation == "SiLU" else getattr(g, activation)(y)
        return g.Conv(y, g.normal(64, 64, 3, 3) / UNEVEN[:, None, None])

    assert not quantized(recipe, least=28).float_layers


def test_a_model_that_cannot_gain_says_so_and_has_most_of_its_weights_in_int8():
    report = quantized(lambda g: g.dense(g.Tanh(g.dense(g.input("batch", 4), 4, 32)), 32, 32))
    assert "`bnfold fold` may give a faster file" in report.notes[0]
    assert report.int8_layers == 1 and report.bytes_after < 0.7 * report.bytes_before
    assert not quantized(gemms).notes


def test_a_layer_norm_takes_in_the_steps_of_its_uneven_channels():
    def recipe(g):
        y = g.LayerNormalization(g.input("batch", 16, 64), UNEVEN, g.normal(64) * UNEVEN)
        return g.MatMul(y, g.normal(64, 256) / UNEVEN[:, None])

    report = quantized(recipe, least=30)
    assert not report.float_layers and not operators(report.model)["Mul"]


def test_sums_of_products_cannot_saturate_without_vnni():
    """Such a CPU adds pairs of neighboring products in 16 bits."""
    report = quantized(lambda g: g.Conv(g.Abs(image(g)), g.rng.choice([-1, 1, 1], (64, 64, 3, 3)) / 100), least=20)
    (codes,) = (onnx.numpy_helper.to_array(each) for each in report.model.graph.initializer if len(each.dims) == 4)
    assert 255 * abs(np.moveaxis(codes, 1, -1).reshape(-1, 2).sum(1)).max() < 2**15


def test_dynamic_dimensions_stay_dynamic():
    report = quantized(recipe := lambda g: conv(g, g.Relu(conv(g, g.input("batch", 64, "height", "width")))))
    model = build(recipe)
    assert least_snr(model, report.model, rows_for(model, 3, size=13)) > 25


def test_set_shape_fixes_the_result():
    report = bnfold.quantize(model := build(small_net), data=rows_for(model), set_shape="2,3,16,16")
    assert optimized(report.model).get_inputs()[0].shape == [2, 3, 16, 16]
    assert least_snr(model, report.model, rows_for(model, 2, seed=1)) > 25


def test_external_data_gives_the_same_model(tmp_path):
    source, rows = save(model := build(small_net), tmp_path / "model.onnx", **EXTERNAL), rows_for(model)
    result = bnfold.quantize(source, tmp_path / "int8.onnx", data=rows).output
    assert least_snr(bnfold.quantize(model, data=rows).model, result, rows) > 100


def test_the_same_call_gives_the_same_bytes():
    assert quantized(dense_block).model.SerializeToString() == quantized(dense_block).model.SerializeToString()


def test_scores_beside_boxes_keep_their_own_accuracy():
    def recipe(g):
        y = g.Relu(conv(g, image(g)))
        return g.Concat(g.Mul(conv(g, y, outs=4), 300.0), g.Sigmoid(conv(g, y, outs=4)), axis=1)

    report, rows = quantized(recipe), rows_for(model := build(recipe), 8, seed=1)
    assert [each.tensor.partition("[")[2] for each in report.outputs] == [":, 0:4]", ":, 4:8]"]
    assert snr(*(optimized(each).run(None, {"x0": rows})[0][:, 4:] for each in (report.model, model))) > 25


def test_labels_are_judged_by_the_logits_before_them():
    model = build(lambda g: g.ArgMax(gemms(g), axis=1))
    (fidelity,) = bnfold.quantize(model, data=rows_for(model)).outputs
    assert fidelity.tensor == model.graph.node[-1].input[0] and fidelity.snr_db > 25


def test_a_stricter_limit_returns_the_noisiest_layer_to_float():
    def recipe(g):
        quiet = g.Mul(g.Tanh(conv(g, g.Cos(image(g)), name="quiet")), 0.01)
        return g.Add(quiet, g.Sin(conv(g, "x0", name="loud")))

    assert not quantized(recipe).float_layers
    (layer,) = quantized(recipe, least=50, min_snr=55).float_layers
    assert (layer.name, layer.reason) == ("loud", "int8 would add too much noise")


def test_keep_leaves_a_layer_in_float_and_tells_of_a_pattern_that_matches_nothing():
    report = quantized(small_net, keep=["mid*", "absent"])
    assert ("middle", "--keep asks for it") in [(layer.name, layer.reason) for layer in report.float_layers]
    assert any("'absent' matches no node" in note for note in report.notes)
    assert operators(report.model)["QuantizeLinear"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (build(lambda g: g.Relu(image(g))), "has no Conv, Gemm or MatMul"),
        (build(small_net, dtype=np.float16), "float16"),
        (build(lambda g: g.ConvTranspose(image(g), g.normal(64, 4, 2, 2))), "no int8 ConvTranspose"),
    ],
)
def test_a_model_with_nothing_to_quantize_is_refused_with_the_reason(model, cause):
    with pytest.raises(bnfold.BadInput, match=cause):
        bnfold.quantize(model, data=rows_for(model))


def test_a_model_past_the_limit_of_one_file_is_refused(monkeypatch, tmp_path):
    source = save(model := build(small_net), tmp_path / "model.onnx", **EXTERNAL)
    monkeypatch.setattr("bnfold.limits.PROTOBUF_BYTES", 20_000)
    with pytest.raises(bnfold.BadInput, match="more than `quantize` takes"):
        bnfold.quantize(source, tmp_path / "int8.onnx", data=rows_for(model))


def test_a_quantized_model_is_refused():
    with pytest.raises(bnfold.BadInput, match="quantized already"):
        bnfold.quantize(model := quantized(small_net).model, data=rows_for(model))
