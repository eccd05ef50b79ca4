"""Static quantization keeps a model's meaning, in ONNX Runtime and in Ulna, on unseen inputs."""

import weakref

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ulna
from tests.quantization import models
from tests.quantization.models import draw_array, draw_feeds, draw_weights, measure_error
from ulna.quantization import files
from ulna.quantization.calibration import MAX_RETAINED_FEED_COUNT

MAX_ERROR = 0.03


def quantize_all_layers(source, destination, *shape):
    """Return the report, after checking the error on inputs that calibration did not see."""
    report = ulna.quantize(source, destination, draw_feeds(16, *shape), float_budget=0, threads=1)
    assert measure_error(source, destination, draw_feeds(4, *shape, seed=1)) < MAX_ERROR
    assert report.float_layers == []
    return report


def test_result_is_accurate_at_another_batch_and_image_size(block):
    feeds = draw_feeds(2, 3, 3, 14, 11, seed=1)
    assert measure_error(block.source, block.destination, feeds) < MAX_ERROR


def test_every_layer_runs_as_one_integer_kernel(block):
    steps = ulna.load(block.destination).profile(block.feeds[0], runs=1).to_dict()["steps"]
    assert [step["integer"] for step in steps if step["multiply_adds"]] == [True] * 5


def test_equalization_folds_into_the_layer_before_a_relu(block):
    op_types = models.count_op_types(block.destination)
    assert op_types["Mul"] == 3  # The graph's input, the residual and the pooled features.
    assert op_types["Clip"] == 0


def test_result_is_deterministic(block, destination):
    ulna.quantize(block.source, destination, block.feeds, float_budget=0, threads=2)
    assert destination.read_bytes() == block.destination.read_bytes()


LAYERS = {
    "conv_1d": ("Conv <dilations = [2], pads = [3, 1]> (x, w, b)", (6, 4, 3), (2, 4, 30)),
    "conv_3d": ('Conv <auto_pad = "SAME_LOWER"> (x, w)', (6, 4, 2, 3, 2), (1, 4, 5, 5, 5)),
    "grouped": ("Conv <group = 2> (x, w, b)", (6, 2, 3, 3), (1, 4, 9, 9)),
    "depth_multiplier": ("Conv <group = 3> (x, w, b)", (6, 1, 3, 3), (1, 3, 9, 9)),
    "transposed": ("ConvTranspose <strides = [2, 2]> (x, w, b)", (4, 6, 3, 3), (1, 4, 7, 7)),
    "gemm": ("Gemm <alpha = 0.5, beta = 2.0> (x, w, b)", (20, 6), (8, 20)),
    "matmul_in_two_blocks": ("MatMul(x, w)", (701, 6), (2, 5, 701)),
    "matmul_of_vector": ("MatMul(x, w)", (20, 6), (20,)),
}  # fmt: skip


@pytest.mark.parametrize(("node", "weight_shape", "shape"), LAYERS.values(), ids=LAYERS)
def test_layer_types(node, weight_shape, shape, tmp_path, destination):
    output_dims = ", ".join("?" * len(shape))
    text = f"(float{list(shape)} x) => (float[{output_dims}] y) {{ y = {node} }}"
    source = models.save_model(tmp_path, text, w=draw_weights(*weight_shape), b=draw_array(6))
    assert len(quantize_all_layers(source, destination, *shape).layers) == 1


@pytest.mark.parametrize("opset", [9, 12, 21])
def test_batch_norm_and_affine_nodes_fold_into_constant_node_weights(opset, tmp_path, destination):
    text = """(float[1, 4, 8, 8] x) => (float[1, 6, 6, 6] y) {
        w = Transpose <perm = [1, 0, 2, 3]> (stored)
        a = Conv(x, w)
        b = BatchNormalization(a, gamma, beta, mean, variance)
        c = Mul(factor, b)
        d = Sub(factor, c)
        e = Div(d, factor)
        y = Add(e, by_column)
    }"""
    source = models.save_model(
        tmp_path,
        text,
        opset,
        **{name: draw_array(6, seed=x) for x, name in enumerate(["gamma", "beta", "mean"])},
        variance=np.exp(draw_array(6)),
        factor=np.exp(draw_array(6, 1, 1)),
        by_column=draw_array(6, seed=9),
    )
    model = onnx.load(source)
    weights = numpy_helper.from_array(draw_weights(4, 6, 3, 3))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["stored"], value=weights))
    onnx.save(model, source)

    quantize_all_layers(source, destination, 1, 4, 8, 8)

    op_types = models.count_op_types(destination)
    assert op_types.keys() == {"Mul", "QuantizeLinear", "DequantizeLinear", "Conv", "Add"}


def test_channels_of_very_different_magnitude_keep_their_precision(tmp_path, destination):
    magnitudes = np.geomspace(0.01, 10, 16, dtype=np.float32)
    text = """(float[1, 4, 12, 12] x) => (float[1, 8, 12, 12] y) {
        a = Conv(x, first)
        b = Relu(a)
        y = Conv(b, second)
    }"""
    first = draw_weights(16, 4, 1, 1) * magnitudes.reshape(-1, 1, 1, 1)
    second = draw_weights(8, 16, 1, 1) / magnitudes.reshape(-1, 1, 1)
    source = models.save_model(tmp_path, text, first=first, second=second)
    quantize_all_layers(source, destination, 1, 4, 12, 12)


def test_dead_channels_and_zero_filters(tmp_path, destination):
    text = """(float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {
        a = Conv(x, first, bias)
        b = Relu(a)
        c = Conv <group = 4> (b, second, bias)
        nothing = Mul(x, zero)
        d = Conv(nothing, first, bias)
        y = Add(c, d)
    }"""
    first = draw_weights(4, 4, 1, 1) * np.float32([1, 0, 1, 1e-30]).reshape(-1, 1, 1, 1)
    second = np.float32([1, 1e6, 0, 1]).reshape(-1, 1, 1, 1)
    bias = np.float32([0, -1, 0.5, 0])
    source = models.save_model(
        tmp_path, text, first=first, second=second, bias=bias, zero=np.float32(0)
    )
    quantize_all_layers(source, destination, 1, 4, 8, 8)


def test_pooling_resizing_and_concatenation_run_on_integers(tmp_path, destination):
    text = """(float[1, 4, 8, 8] x) => (float[1, 8, 8, 8] y) {
        a = Conv(x, first)
        b = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        c = Resize(b, , scales)
        d = Concat <axis = 1> (c, x, x)
        y = Conv(d, second)
    }"""
    source = models.save_model(
        tmp_path,
        text,
        first=10 * draw_weights(6, 4, 1, 1),
        second=draw_weights(8, 14, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
    )
    quantize_all_layers(source, destination, 1, 4, 8, 8)

    nodes = onnx.load(destination).graph.node
    producers = {node.output[0]: node.op_type for node in nodes}
    selections = [x for x in nodes if x.op_type in ("MaxPool", "Resize", "Concat")]
    assert [producers[node.input[0]] for node in selections] == ["DequantizeLinear"] * 3


def test_subgraphs_integer_inputs_and_intermediate_outputs_are_kept(tmp_path, destination):
    text = """(float[4, 8] x, int64[4] ids, bool flag) => (float[4, 8] y, float[4, 8] hidden) {
        rows = Gather(w, ids)
        sum = Add(x, rows)
        a = MatMul(sum, w)
        hidden = Relu(a)
        b = MatMul(hidden, w)
        y = If(flag) <
            then_branch = g1 () => (float[4, 8] hidden_equalized) {
                hidden_equalized = MatMul(b, w)
            },
            else_branch = g2 () => (float[4, 8] negated) { negated = Neg(a) }
        >
    }"""
    source = models.save_model(tmp_path, text, w=draw_weights(8, 8))
    feeds = [
        feed | {"ids": (np.arange(4) + index) % 8, "flag": np.array(index % 2 == 0)}
        for index, feed in enumerate(draw_feeds(20, 4, 8))
    ]

    report = ulna.quantize(source, destination, feeds[:16], float_budget=0)

    assert [layer.is_float for layer in report.layers] == [False, False]
    assert measure_error(source, destination, feeds[16:]) < MAX_ERROR


def test_layers_inside_functions_are_quantized(tmp_path, destination):
    text = "(float[8, 16] x) => (float[8, 4] y) { y = local.Dense(x, w) }"
    function = """<domain: "local", opset_import: ["": 17]>
        Dense (a, b) => (d) { c = MatMul(a, b) d = Tanh(c) }"""
    source = models.save_model(tmp_path, text, functions=function, w=draw_weights(16, 4) / 2)
    assert len(quantize_all_layers(source, destination, 8, 16).layers) == 1


def test_external_data_is_read_and_written(tmp_path, destination, monkeypatch):
    text = "(float[8, 64] x) => (float[8, 32] y) { y = MatMul(x, w) }"
    source = models.save_model(tmp_path, text, opset=11, w=draw_weights(64, 32))
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights.bin")
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 0)

    report = quantize_all_layers(source, destination, 8, 64)

    (data_path,) = tmp_path.glob("quantized.onnx.*.data")
    assert report.reference.size_bytes == source.stat().st_size + 64 * 32 * 4
    assert report.candidate.size_bytes == destination.stat().st_size + data_path.stat().st_size


def test_external_data_is_read_through_the_links_of_a_hugging_face_cache(tmp_path, destination):
    text = "(float[8, 64] x) => (float[8, 32] y) { y = MatMul(x, w) }"
    source = models.save_model(tmp_path, text, w=draw_weights(64, 32))
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights.bin")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name in source.name, "weights.bin":
        (snapshot / name).symlink_to(tmp_path / name)

    ulna.quantize(snapshot / source.name, destination, mode="dynamic")

    assert measure_error(source, destination, draw_feeds(2, 8, 64)) < MAX_ERROR


@pytest.mark.parametrize("has_integer_output", [False, True])
def test_the_most_sensitive_layer_stays_in_float(has_integer_output, tmp_path, destination):
    """The first layer takes the small difference of two large channels."""
    output = "int64[1, 1, 8, 8] index" if has_integer_output else "float[1, 32, 8, 8] y"
    text = f"""(float[1, 2, 8, 8] x) => ({output}) {{
        [difference] a = Conv(x, first)
        [large] y = Conv <pads = [1, 1, 1, 1]> (a, second)
        index = ArgMax <axis = 1> (y)
    }}"""
    first = draw_array(16, 1, 1, 1) * np.float32([1, -1]).reshape(2, 1, 1)
    source = models.save_model(tmp_path, text, first=first, second=draw_weights(32, 16, 3, 3))
    feeds = [{"x": x["x"] + 100 * x["x"][:, :1]} for x in draw_feeds(8, 1, 2, 8, 8)]

    report = ulna.quantize(source, destination, feeds)

    assert report.float_layers == ["difference"]
    assert report.layers[0].isolated_snr_db < 15 < 30 < report.layers[1].isolated_snr_db


def test_excluded_layers_stay_in_float(block, destination):
    exclude = ["stem", "depthwise"]
    report = ulna.quantize(block.source, destination, block.feeds, float_budget=0, exclude=exclude)
    assert report.float_layers == exclude
    assert measure_error(block.source, destination, block.feeds) < MAX_ERROR


def test_a_generator_is_read_once_and_its_feeds_are_released(tmp_path, destination):
    text = "(float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }"
    source = models.save_model(tmp_path, text, w=draw_weights(8, 8))
    references = []
    live_counts = []

    def generate_feeds():
        for index in range(50):
            array = draw_array(index % 3, 8, seed=index)  # Some feeds are empty.
            references.append(weakref.ref(array))
            live_counts.append(sum(reference() is not None for reference in references))
            yield {"x": array}

    report = ulna.quantize(source, destination, generate_feeds())

    assert len(references) == 50
    assert max(live_counts) <= 4
    assert report.feed_count == MAX_RETAINED_FEED_COUNT
