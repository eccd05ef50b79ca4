"""Cases beyond the ONNX node tests: earlier opsets, constant operands and `com.microsoft` ops."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_node,
    make_random_array,
    make_single_node_model,
)

IMAGE = make_random_array(2, 4, 5, 6)
TOKENS = make_random_array(2, 5, 8)
BYTES = make_random_array(2, 4, 5, 6, dtype=np.uint8)
ROIS = np.float32([[0, 1, 4, 3.5], [-2, 0.5, 9, 1], [3, 3, 3, 3]])
MASK = np.int32([[1, 1, 1, 0, 0], [1] * 5])


def make_weights(*shape, **options):
    return make_constant(make_random_array(*shape, **options))


def make_floats(*values):
    return make_constant(values, np.float32)


def make_quantization_parameters(scale, zero_point, dtype=np.uint8):
    return make_constant(scale, np.float32), make_constant(zero_point, dtype)


def make_microsoft_case(op, *operands, **options):
    return make_single_node_model(f"com.microsoft::{op}", *operands, opset=17, **options)


def parametrize_cases(**cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


make_opset9_case = partial(make_single_node_model, opset=9)
DYNAMIC_IMAGE = make_dynamic(IMAGE, None, 4, None, None)


@parametrize_cases(
    batch_norm_7=make_single_node_model(
        "BatchNormalization", IMAGE, *[make_constant(IMAGE[0] ** 2)] * 4, spatial=0, opset=7
    ),
    clip=make_opset9_case("Clip", DYNAMIC_IMAGE, min=-0.5),
    concat_with_empty=make_opset9_case("Concat", IMAGE, IMAGE[:, :0], axis=1),
    dft=make_single_node_model("DFT", make_random_array(2, 6, 3, 1), opset=17),
    dropout=make_opset9_case("Dropout", DYNAMIC_IMAGE, ratio=0.3),
    grid_sample=make_single_node_model(
        "GridSample", DYNAMIC_IMAGE, make_random_array(2, 3, 7, 2), mode="bilinear", opset=16
    ),
    group_norm_21=make_single_node_model(
        "GroupNormalization", DYNAMIC_IMAGE, make_weights(4), make_weights(4, seed=1), num_groups=2
    ),
    hardmax=make_opset9_case("Hardmax", DYNAMIC_IMAGE, axis=2),
    log_softmax=make_opset9_case("LogSoftmax", DYNAMIC_IMAGE),
    one_hot=make_opset9_case(
        "OneHot", np.array([[0, 2]]), make_constant(3), make_floats(-1, 5), axis=1
    ),
    pad=make_opset9_case("Pad", DYNAMIC_IMAGE, pads=[0, 0, 1, -1, 0, 0, 2, 3], value=1.5),
    reduce_sum=make_opset9_case("ReduceSum", DYNAMIC_IMAGE, axes=[1, -1], keepdims=0),
    resize_down=make_single_node_model(
        "Resize", DYNAMIC_IMAGE, make_floats(1, 1, 0.6, 0.75), opset=10
    ),
    resize_linear=make_single_node_model(
        "Resize", DYNAMIC_IMAGE, make_floats(1, 1, 1.5, 0.5), mode="linear", opset=10
    ),
    resize_sizes=make_single_node_model(
        "Resize",
        DYNAMIC_IMAGE,
        make_floats(),
        make_floats(),
        make_constant([2, 4, 10, 3]),
        opset=11,
    ),
    roi_align=make_single_node_model(
        "RoiAlign", DYNAMIC_IMAGE, ROIS, np.array([1, 0, 1]), output_height=2, opset=10
    ),
    scatter=make_opset9_case(
        "Scatter", IMAGE, np.array([[[[3, 1]]]]), make_random_array(1, 1, 1, 2), axis=2
    ),
    slice=make_opset9_case("Slice", DYNAMIC_IMAGE, starts=[1, -4], ends=[1000, -1], axes=[1, 3]),
    softmax=make_opset9_case("Softmax", DYNAMIC_IMAGE, axis=2),
    split=make_opset9_case("Split", DYNAMIC_IMAGE, axis=1, split=[1, 3], outputs=2),
    squeeze=make_opset9_case("Squeeze", make_dynamic(IMAGE[:1, :, :1])),
    top_k=make_opset9_case("TopK", DYNAMIC_IMAGE, k=2, axis=1, outputs=2),
    unsqueeze=make_opset9_case("Unsqueeze", DYNAMIC_IMAGE, axes=[0, 4]),
    upsample_7=make_single_node_model(
        "Upsample", DYNAMIC_IMAGE, scales=[1.0, 1.0, 2.0, 1.5], opset=7
    ),
    upsample_9=make_opset9_case("Upsample", DYNAMIC_IMAGE, make_floats(1, 1, 2, 3), mode="linear"),
)
def test_old_opset_matches_onnxruntime(case):
    oracle.assert_matches_onnxruntime(case)


@parametrize_cases(
    conv_transpose=make_single_node_model(
        "ConvTranspose",
        DYNAMIC_IMAGE,
        make_weights(4, 2, 3, 3),
        strides=[2, 2],
        output_shape=[10, 12],
    ),
    depth_to_space=make_single_node_model(
        "DepthToSpace",
        make_dynamic(make_random_array(1, 12, 2, 3), 1, 12, None, None),
        blocksize=2,
        mode="CRD",
    ),
    expand=make_single_node_model(
        "Expand", make_dynamic(make_random_array(3, 1), None, 1), make_constant([2, 1, 4])
    ),
    gather_elements=make_single_node_model(
        "GatherElements", DYNAMIC_IMAGE, np.array([[[[-1, 0], [2, 3]]]]), axis=1
    ),
    gather_nd=make_single_node_model(
        "GatherND", DYNAMIC_IMAGE, np.array([[[3, -1]], [[0, 2]]]), batch_dims=1
    ),
    gemm=make_single_node_model(
        "Gemm",
        make_dynamic(make_random_array(3, 2)),
        make_weights(5, 3),
        make_weights(1, 5),
        transA=1,
        transB=1,
        beta=2.0,
    ),
    lrn=make_single_node_model("LRN", DYNAMIC_IMAGE, size=3, alpha=0.5),
    mean_of_integers=make_single_node_model(
        "ReduceMean", np.int32([[2**24 + 1, 2**24 + 1], [-3, 0]]), make_constant([1])
    ),
    non_zero=make_single_node_model("NonZero", make_dynamic(IMAGE > 0)),
    scatter_nd=make_single_node_model(
        "ScatterND", IMAGE, make_constant([[[1, -1]], [[0, 2]]]), make_random_array(2, 1, 5, 6)
    ),
    stft=make_single_node_model(
        "STFT",
        make_dynamic(make_random_array(2, 50, 1), None, None, 1),
        make_constant(5),
        make_weights(16),
    ),
    stft_complex=make_single_node_model(
        "STFT", make_random_array(2, 50, 2), make_constant(5), make_weights(16), onesided=0
    ),
    tile=make_single_node_model("Tile", DYNAMIC_IMAGE, make_constant([1, 2, 1, 3])),
    trilu=make_single_node_model("Trilu", DYNAMIC_IMAGE, make_constant(-1), upper=0),
)
def test_constant_operands_and_dynamic_dims_match_onnxruntime(case):
    oracle.assert_matches_onnxruntime(case)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    case = make_single_node_model("GridSample", IMAGE, make_random_array(2, 7, 9, 2) * 2, **options)
    oracle.assert_matches_onnxruntime(case, ["reference"])


make_int8_weights = partial(make_weights, dtype=np.int8)


@parametrize_cases(
    attention=make_microsoft_case(
        "Attention", TOKENS, make_weights(8, 24), make_weights(24), MASK, num_heads=2
    ),
    attention_causal=make_microsoft_case(
        "Attention",
        TOKENS,
        make_weights(8, 24),
        make_weights(24),
        MASK.sum(1, np.int32),
        num_heads=2,
        unidirectional=1,
    ),
    attention_heads=make_microsoft_case(
        "MultiHeadAttention", TOKENS, -TOKENS, TOKENS**2, make_weights(24), MASK, num_heads=2
    ),
    attention_quantized=make_microsoft_case(
        "QAttention",
        make_random_array(2, 5, 8, dtype=np.uint8),
        make_int8_weights(8, 24),
        make_weights(24),
        make_floats(0.01),
        make_floats(0.01),
        MASK,
        make_constant(120, np.uint8),
        num_heads=2,
    ),
    bias_gelu=make_microsoft_case("BiasGelu", TOKENS, make_weights(8)),
    conv=make_microsoft_case(
        "FusedConv",
        IMAGE,
        make_weights(4, 4, 1, 1),
        make_weights(4),
        activation="Clip",
        activation_params=[0.0, 2.0],
    ),
    dynamic_matmul=make_microsoft_case(
        "DynamicQuantizeMatMul",
        TOKENS,
        make_int8_weights(8, 3),
        *make_quantization_parameters([0.1, 0.2, 0.3], [0, 1, -2], np.int8),
        make_weights(3),
    ),
    embed=make_microsoft_case(
        "EmbedLayerNormalization",
        MASK * 2,
        MASK,
        make_weights(3, 8),
        make_weights(9, 8),
        make_weights(2, 8),
        make_weights(8),
        make_weights(8, seed=1),
        MASK,
        outputs=2,
    ),
    fast_gelu=make_microsoft_case("FastGelu", TOKENS, make_weights(8)),
    gelu=make_microsoft_case("Gelu", TOKENS),
    gemm=make_microsoft_case(
        "FusedGemm",
        TOKENS[0],
        make_weights(8, 3),
        make_weights(3),
        activation="LeakyRelu",
        activation_alpha=0.1,
    ),
    integer_to_float=make_microsoft_case(
        "MatMulIntegerToFloat",
        BYTES,
        make_int8_weights(6, 3),
        make_floats(0.1),
        make_floats(0.2),
        np.array(7, np.uint8),
    ),
    layer_norm_before_its_opset=make_single_node_model(
        "LayerNormalization", TOKENS, make_weights(8), make_weights(8), opset=12
    ),
    matmul=make_microsoft_case("FusedMatMul", TOKENS, TOKENS, transB=1, alpha=0.5),
    matmul_nbits=make_microsoft_case(
        "MatMulNBits",
        make_random_array(2, 40),
        make_weights(3, 3, 8, dtype=np.uint8),
        make_weights(9),
        K=40,
        N=3,
        bits=4,
        block_size=16,
    ),
    matmul_nbits_with_zero_points=make_microsoft_case(
        "MatMulNBits",
        make_random_array(2, 48),
        make_weights(3, 3, 8, dtype=np.uint8),
        make_weights(9),
        make_weights(6, dtype=np.uint8),
        K=48,
        N=3,
        bits=4,
        block_size=16,
    ),
    quick_gelu=make_microsoft_case("QuickGelu", TOKENS),
    rms_norm=make_single_node_model(
        "SimplifiedLayerNormalization", TOKENS, make_weights(8), opset=14
    ),
    skip_layer_norm=make_microsoft_case(
        "SkipLayerNormalization", TOKENS, TOKENS**2, *(make_weights(8, seed=n) for n in range(3))
    ),
    skip_rms_norm=make_microsoft_case(
        "SkipSimplifiedLayerNormalization", TOKENS, TOKENS**2, make_weights(8)
    ),
)
def test_fused_op_matches_onnxruntime(case):
    oracle.assert_matches_onnxruntime(case)


QUANTIZED_INPUT = (BYTES, *make_quantization_parameters(0.05, 120))
OUTPUT_PARAMETERS = make_quantization_parameters(0.07, 110)
SECOND_INPUT = (
    make_random_array(2, 4, 5, 6, dtype=np.uint8, seed=1),
    *make_quantization_parameters(0.02, 3),
)
BIAS = make_constant([100, -2000, 3], np.int32)


@parametrize_cases(
    add=make_microsoft_case("QLinearAdd", *QUANTIZED_INPUT, *SECOND_INPUT, *OUTPUT_PARAMETERS),
    average_pool=make_microsoft_case(
        "QLinearAveragePool",
        *QUANTIZED_INPUT,
        *OUTPUT_PARAMETERS,
        kernel_shape=[2, 3],
        pads=[1] * 4,
        count_include_pad=1,
    ),
    average_pool_with_overhang=make_microsoft_case(
        "QLinearAveragePool",
        *QUANTIZED_INPUT,
        *OUTPUT_PARAMETERS,
        kernel_shape=[2, 3],
        strides=[2, 2],
        ceil_mode=1,
        count_include_pad=1,
    ),
    concat=make_microsoft_case(
        "QLinearConcat", *OUTPUT_PARAMETERS, *QUANTIZED_INPUT, *SECOND_INPUT, axis=1
    ),
    conv=make_single_node_model(
        "QLinearConv",
        *QUANTIZED_INPUT,
        make_int8_weights(3, 4, 3, 3),
        *make_quantization_parameters([1e-3, 2e-3, 3e-3], [0] * 3, np.int8),
        *OUTPUT_PARAMETERS,
        BIAS,
        pads=[1] * 4,
    ),
    gemm=make_microsoft_case(
        "QGemm",
        BYTES[0, 0],
        *QUANTIZED_INPUT[1:],
        make_int8_weights(3, 6),
        *make_quantization_parameters([1e-3, 2e-3, 3e-3], [0] * 3, np.int8),
        BIAS,
        *OUTPUT_PARAMETERS,
        transB=1,
        alpha=0.5,
    ),
    global_pool=make_microsoft_case(
        "QLinearGlobalAveragePool", *QUANTIZED_INPUT, *OUTPUT_PARAMETERS, channels_last=1
    ),
    leaky_relu=make_microsoft_case(
        "QLinearLeakyRelu", *QUANTIZED_INPUT, *OUTPUT_PARAMETERS, alpha=0.2
    ),
    matmul=make_single_node_model(
        "QLinearMatMul",
        *QUANTIZED_INPUT,
        make_constant(make_random_array(6, 3, dtype=np.uint8)),
        *make_quantization_parameters(0.003, 130),
        *OUTPUT_PARAMETERS,
    ),
    mul=make_microsoft_case("QLinearMul", *QUANTIZED_INPUT, *SECOND_INPUT, *OUTPUT_PARAMETERS),
    sigmoid=make_microsoft_case(
        "QLinearSigmoid", *QUANTIZED_INPUT, *make_quantization_parameters(1 / 256, 0)
    ),
    softmax=make.make_model(
        [make_node("com.microsoft::QLinearSoftmax", "x s z t u", "y", axis=1, opset=13)],
        dict(
            zip("xsztu", (*QUANTIZED_INPUT, *make_quantization_parameters(1 / 256, 0)), strict=True)
        ),
        ["y"],
    ),
    where=make_microsoft_case(
        "QLinearWhere", IMAGE > 0, *QUANTIZED_INPUT, *SECOND_INPUT, *OUTPUT_PARAMETERS
    ),
)
def test_quantized_op_matches_onnxruntime(case):
    oracle.assert_matches_onnxruntime(case, integer_tolerance=1)
    np.testing.assert_array_equal(oracle.run_ulna(case, "cpu"), oracle.run_ulna(case, "reference"))


@pytest.mark.parametrize("backend", oracle.BACKENDS)
def test_quantized_matmul_with_signed_weights_is_exact(backend):
    """NumPy is the oracle: on AVX2, ONNX Runtime saturates pairs of uint8 by int8 products."""
    weights = make_int8_weights(6, 3)
    case = make_single_node_model(
        "QLinearMatMul",
        *QUANTIZED_INPUT,
        weights,
        *make_quantization_parameters(0.003, 2, np.int8),
        *OUTPUT_PARAMETERS,
    )
    accumulators = (BYTES.astype(np.int64) - 120) @ (weights.value.astype(np.int64) - 2)
    multiplier = np.float32(0.05) * np.float32(0.003) / np.float32(0.07)
    expected = np.clip(np.rint(accumulators.astype(np.float32) * multiplier) + 110, 0, 255)
    np.testing.assert_array_equal(oracle.run_ulna(case, backend)[0], expected)


def test_quantized_lstm_equals_float_lstm_with_dequantized_weights():
    quantized_weights = [make_random_array(1, depth, 12, dtype=np.int8) for depth in (8, 3)]
    scale = np.linspace(0.001, 0.004, 12, dtype=np.float32)[None]
    parameters = make_quantization_parameters(scale, np.ones((1, 12)), np.int8) * 2
    quantized = make_microsoft_case(
        "DynamicQuantizeLSTM",
        TOKENS,
        *map(make_constant, quantized_weights),
        *[None] * 5,
        *parameters,
        hidden_size=3,
    )
    decoded = (
        make_constant(((x - np.float32(1)) * scale).swapaxes(1, 2)) for x in quantized_weights
    )
    float_case = make_single_node_model("LSTM", TOKENS, *decoded, hidden_size=3)
    oracle.assert_agrees(oracle.run_ulna(quantized), oracle.run_onnxruntime(float_case))


@pytest.mark.parametrize("scale", [np.inf, np.nan, [1, 2, 3]])
def test_invalid_scale_is_rejected_at_load(scale):
    case = make_single_node_model("DequantizeLinear", BYTES, make_constant(scale, np.float32))
    with pytest.raises(ulna.ModelError, match=r"must be finite|3 scales .* do not fit axis 1"):
        ulna.load(case.content)


def test_half_precision_model_computes_in_float32_on_cpu():
    nodes = [
        make_node("Mul", "x big", "a"),
        make_node("Conv", "a w", "b"),
        make_node("Div", "b big", "y"),
    ]
    x = IMAGE.astype(np.float16)
    w = make_random_array(3, 4, 1, 1, dtype=np.float16)
    operands = {"x": x, "w": make_constant(w), "big": make_constant(60000, np.float16)}
    model = ulna.load(make.make_model(nodes, operands, ["y"]).content)
    expected = np.einsum("nchw,oc->nohw", x, w[..., 0, 0], dtype=np.float64).astype(np.float16)
    np.testing.assert_allclose(model(x), expected, rtol=1e-3, strict=True)
    assert {step.backend for step in model.steps if "Conv" in step.ops} == {"cpu"}


def test_explicit_cast_to_half_precision_rounds(backend):
    nodes = [
        make_node("Cast", "x", "a", to=TensorProto.FLOAT16),
        make_node("Cast", "a", "y", to=TensorProto.FLOAT),
    ]
    (y,) = oracle.run_ulna(make.make_model(nodes, {"x": IMAGE}, ["y"]), backend)
    np.testing.assert_array_equal(y, IMAGE.astype(np.float16))


@parametrize_cases(
    gather=make_single_node_model("Gather", IMAGE, np.array([2])),
    elements=make_single_node_model("GatherElements", IMAGE, np.array([[[[5]]]]), axis=2),
    nd=make_single_node_model("GatherND", IMAGE, np.array([[0, 4]])),
    scatter=make_single_node_model("ScatterND", IMAGE, np.array([[0, -5]]), IMAGE[0, :1]),
)
def test_index_outside_its_axis_is_an_error(case, backend):
    with pytest.raises(ulna.InputError, match="is outside an axis"):
        oracle.run_ulna(case, backend)


def test_rare_op_is_a_reference_step():
    case = make_single_node_model("Det", make_random_array(2, 3, 3))
    assert [(x.backend, x.ops) for x in ulna.load(case.content).steps] == [("reference", ("Det",))]
    oracle.assert_matches_onnxruntime(case)
