"""Ops and attribute values that few models use, compared with ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import ulna
from tests.data import assert_close
from tests.onnx import make, oracle
from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_node,
    make_random_array,
    make_single_node_model,
)


def assert_matches_on_cpu(case):
    oracle.assert_matches_onnxruntime(case, ["cpu"])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int8, object])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": 1}, {"axis": -1}])
def test_unique(dtype, axis):
    values = np.random.default_rng(0).integers(-1, 1, (9, 2, 1)) * 3 + np.arange(2)
    values = values.astype(str).astype(object) if dtype is object else values.astype(dtype)
    for is_sorted, make_operand in itertools.product([0, 1], [make_dynamic, make_constant]):
        assert_matches_on_cpu(
            make_single_node_model(
                "Unique", make_operand(values), outputs=4, sorted=is_sorted, **axis
            )
        )


def test_unique_of_an_empty_tensor():
    assert_matches_on_cpu(
        make_single_node_model("Unique", make_dynamic(np.zeros(0, np.float32)), outputs=4)
    )


@pytest.mark.parametrize("condition", [[1, 0, 1], [0, 1], [0, 0, 0], [1, 0, 1, 1, 1, 0, 1], []])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
def test_compress(condition, axis):
    case = make_single_node_model(
        "Compress", make_dynamic(make_random_array(2, 3)), np.array(condition, bool), **axis
    )
    assert_matches_on_cpu(case)


@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product([0, 1], [0, 1])))
def test_cumulative_product(exclusive, reverse):
    attributes = {"exclusive": exclusive, "reverse": reverse, "opset": 26}
    assert_matches_on_cpu(
        make_single_node_model("CumProd", make_random_array(3, 4), np.array([-1]), **attributes)
    )
    case = make_single_node_model(
        "CumProd", np.int32([[1, 2], [3, -4], [5, 6]]), make_constant(0), **attributes
    )
    assert_matches_on_cpu(case)
    case = make_single_node_model(
        "CumProd", make_random_array(0, 2), make_constant(0), **attributes
    )
    assert_matches_on_cpu(case)


@pytest.mark.parametrize(
    ("component_count", "inverse", "onesided"),
    [(1, 0, 0), (2, 0, 0), (1, 1, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)],
)
@pytest.mark.parametrize("length", [None, 4, 7, 16])
def test_dft(component_count, inverse, onesided, length):
    size = length // 2 + 1 if length and inverse and onesided else 6
    x = make_random_array(2, size, size, component_count)
    attributes = {"inverse": inverse, "onesided": onesided}
    length = length and np.array(length)
    assert_matches_on_cpu(make_single_node_model("DFT", x, length, opset=17, **attributes))
    assert_matches_on_cpu(make_single_node_model("DFT", x, length, np.array(1), **attributes))
    x = make_dynamic(x.astype(np.float64), None, None, None, component_count)
    case = make_single_node_model(
        "DFT", x, None if length is None else make_constant(length), **attributes
    )
    assert_matches_on_cpu(case)


@pytest.mark.parametrize("length", [4, 7, 16])
def test_inverse_onesided_dft_pads_or_truncates_the_spectrum(length):
    x = make_random_array(2, 6, 2)
    case = make_single_node_model("DFT", x, make_constant(length), inverse=1, onesided=1)
    (actual,) = oracle.run_ulna(case)
    assert_close(actual[..., 0], np.fft.irfft(x[..., 0] + 1j * x[..., 1], length))


@pytest.mark.parametrize(
    "parameters",
    [(8, 16, 8192, 0, 4096), (80, 400, 16000, 0, 8000), (128, 2048, 44100, 27.5, 16000)],
)
@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32])
def test_mel_weight_matrix(parameters, dtype):
    operands = [np.array(x, "i8" if n < 3 else "f4") for n, x in enumerate(parameters)]
    assert_matches_on_cpu(
        make_single_node_model("MelWeightMatrix", *operands, output_datatype=dtype)
    )
    case = make_single_node_model(
        "MelWeightMatrix", *map(make_constant, operands), output_datatype=dtype
    )
    assert_matches_on_cpu(case)


@pytest.mark.parametrize(
    ("image", "block", "position_count", "attributes"),
    [
        ([5, 6], [2, 3], 16, {}),
        ([5, 6], [2, 2], 9, {"strides": [2, 2], "dilations": [1, 2], "pads": [1, 0, 0, 1]}),
        ([7], [3], 4, {"strides": [2], "pads": [1, 1]}),
        ([3, 4, 3], [2, 1, 2], 16, {}),
    ],
)
def test_col2im(image, block, position_count, attributes):
    columns = make_dynamic(make_random_array(2, 3 * int(np.prod(block)), position_count))
    for make_operand in make_constant, np.array:
        assert_matches_on_cpu(
            make_single_node_model(
                "Col2Im", columns, make_operand(image), make_operand(block), **attributes
            )
        )


@pytest.mark.parametrize(
    ("size", "output_size", "attributes"),
    [
        ((5, 6), (4, 4), {}),
        ((5, 6), (3, 3), {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}),
        ((5, 6), (4, 4), {"group": 2, "offset_group": 4}),
        ((1, 3), (1, 1), {"pads": [0, 0, 1, 0], "offset_group": 2}),
    ],
)
def test_deform_conv(size, output_size, attributes):
    tap_count = 6 * attributes.get("offset_group", 1)
    image = make_random_array(2, 4, *size)
    weights = make_random_array(6, 4 // attributes.get("group", 1), 2, 3)
    offsets = make_random_array(2, 2 * tap_count, *output_size)
    mask = make_random_array(2, tap_count, *output_size)
    assert_matches_on_cpu(
        make_single_node_model("DeformConv", image, weights, offsets, **attributes)
    )
    operands = (
        make_dynamic(image),
        make_constant(weights),
        make_dynamic(2 * offsets),
        make_constant(make_random_array(6)),
        make_dynamic(mask),
    )
    assert_matches_on_cpu(make_single_node_model("DeformConv", *operands, **attributes))


@pytest.mark.parametrize("scale", [1.0, 0.5, 0.3])
@pytest.mark.parametrize("pooled_shape", [[1, 1], [3, 2], [7, 7]])
def test_max_roi_pool(scale, pooled_shape):
    generator = np.random.default_rng(0)
    regions = np.c_[generator.integers(0, 2, 40), generator.integers(-8, 40, (40, 4)) / 2]
    operands = (
        make_dynamic(make_random_array(2, 3, 9, 11) - 1),
        make_dynamic(regions.astype(np.float32), None, 5),
    )
    case = make_single_node_model(
        "MaxRoiPool", *operands, pooled_shape=pooled_shape, spatial_scale=scale
    )
    assert_matches_on_cpu(case)


@pytest.mark.parametrize(
    ("mode", "starts"), [("linear", None), ("linear", [2, 1]), ("circular", [3, 9])]
)
def test_tensor_scatter(mode, starts):
    starts = starts and np.array(starts)
    cache = make_random_array(2, 3, 4, 5)
    case = make_single_node_model(
        "TensorScatter", cache, make_random_array(2, 3, 2, 5), starts, mode=mode, opset=24
    )
    assert_matches_on_cpu(case)
    case = make_single_node_model(
        "TensorScatter",
        cache,
        make_random_array(2, 1, 4, 5),
        starts,
        mode=mode,
        axis=1,
        opset=24,
    )
    assert_matches_on_cpu(case)


@pytest.mark.parametrize("start", [-1, 3])
def test_tensor_scatter_rejects_an_index_out_of_range(start):
    case = make_single_node_model(
        "TensorScatter",
        make_random_array(1, 4, 2),
        make_random_array(1, 2, 2),
        np.array([start]),
        opset=24,
    )
    with pytest.raises(ulna.InputError, match=f"index {start}"):
        oracle.run_ulna(case)


@pytest.mark.parametrize(
    ("dtype", "target"), [("f4", TensorProto.INT32), ("f2", TensorProto.UINT16), ("i1", 2)]
)
def test_bit_cast(dtype, target):
    nodes = [make_node("Transpose", "x", "t"), make_node("BitCast", "t", "y", to=target)]
    assert_matches_on_cpu(
        make.make_model(nodes, {"x": make_random_array(3, 4, dtype=dtype)}, ["y"], opset=26)
    )


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
@pytest.mark.parametrize("saturate", [0, 1])
def test_cast_to_e8m0(round_mode, saturate):
    x = np.float32([1, 1.1, 1.5, 1.75, 0.3, 1e-30, 1e30, 0, 1e-40, 3e38, np.inf, np.nan])
    attributes = {"to": TensorProto.FLOAT8E8M0, "round_mode": round_mode, "saturate": saturate}
    nodes = [
        make_node("Cast", "x", "e", **attributes),
        make_node("Cast", "e", "y", to=TensorProto.DOUBLE),
    ]
    case = make.make_model(nodes, {"x": x}, ["y"], opset=25)
    (expected,) = oracle.run_onnxruntime(case)
    np.testing.assert_array_equal(oracle.run_ulna(case)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ii", [(3, 3)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("iii->i", [(3, 3, 3)]),
        ("iij,jkk->ik", [(2, 2, 3), (3, 4, 4)]),
    ],
)
def test_einsum_with_a_diagonal(equation, shapes):
    operands = [make_random_array(*shape) for shape in shapes]
    case = make_single_node_model("Einsum", *map(make_dynamic, operands), equation=equation)
    (actual,) = oracle.run_ulna(case, "cpu")
    assert_close(actual, np.asarray(np.einsum(equation, *operands)))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "region", [[0.1, 0.2, 0.9, 0.7], [-0.3, 0.4, 1.2, 1.7], [0.9, 1, 0.1, 0], [0, 0, 1, 1]]
)
def test_crop_and_resize(mode, region):
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 10.0,
    }
    x = make_random_array(2, 3, 6, 7)
    region = np.float32(region)
    case = make_single_node_model(
        "Resize",
        make_dynamic(x),
        region,
        None,
        make_constant([9, 1]),
        axes=[2, 3],
        **attributes,
    )
    assert_matches_on_cpu(case)
    region = np.float32([0, 0, *region[:2], 1, 1, *region[2:]])
    case = make_single_node_model(
        "Resize", x, make_constant(region), make_constant([1, 1, 0.7, 2], "f"), **attributes
    )
    assert_matches_on_cpu(case)
    assert_matches_on_cpu(
        make_single_node_model("Resize", x, region, None, np.array([2, 3, 4, 5]), **attributes)
    )


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("attributes", [{}, {"momentum": 0.3, "epsilon": 0.1}])
def test_batch_normalization_in_training_mode(shape, attributes):
    operands = (
        make_random_array(*shape),
        *(np.abs(make_random_array(3, seed=seed)) for seed in range(4)),
    )
    case = make_single_node_model(
        "BatchNormalization", *operands, outputs=3, training_mode=1, **attributes
    )
    # Ulna runs first, because ONNX Runtime updates its inputs in place.
    actual = oracle.run_ulna(case, "cpu")
    oracle.assert_agrees(actual, oracle.run_onnxruntime(case))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_grid_sample_of_integers_and_of_four_axes(mode):
    image = make_random_array(1, 2, 3, 4, 5, dtype=np.int8)
    grid = make_random_array(1, 2, 2, 3, 3) / 2
    case = make_single_node_model("GridSample", image.astype(np.float32), grid, mode=mode)
    (expected,) = oracle.run_onnxruntime(case)

    (integers,) = oracle.run_ulna(make_single_node_model("GridSample", image, grid, mode=mode))
    wider_grid = np.insert(grid, 0, 0, axis=-1)[..., None, :]
    (wider,) = oracle.run_ulna(
        make_single_node_model("GridSample", case.feed["x0"][..., None], wider_grid, mode=mode)
    )

    np.testing.assert_array_equal(integers, expected.astype(np.int8), strict=True)
    assert_close(wider[..., 0], expected)


@pytest.mark.parametrize(
    ("activation", "parameter_names"),
    {
        "Celu": ["alpha"],
        "Elu": ["alpha"],
        "HardSigmoid": ["alpha", "beta"],
        "LeakyRelu": ["alpha"],
        "ParametricSoftplus": ["alpha", "beta"],
        "ScaledTanh": ["alpha", "beta"],
        "Selu": ["alpha", "gamma"],
        "Softplus": [],
        "Softsign": [],
        "ThresholdedRelu": ["alpha"],
    }.items(),
)
def test_fused_gemm_activation(activation, parameter_names):
    values = {"alpha": 0.7, "beta": 0.4, "gamma": 1.3}
    parameters = {f"activation_{name}": values[name] for name in parameter_names}
    operands = make_random_array(5, 4), make_constant(make_random_array(4, 6))
    case = make_single_node_model(
        "com.microsoft::FusedGemm", *operands, activation=activation, **parameters
    )
    assert_matches_on_cpu(case)


def test_unknown_attributes_are_ignored_only_where_onnxruntime_ignores_them():
    operands = make_random_array(2, 4), make_random_array(4)
    assert_matches_on_cpu(
        make_single_node_model("LayerNormalization", *operands, opset=16, exporter_note=1)
    )
    case = make_single_node_model(
        "SimplifiedLayerNormalization", *operands, opset=17, exporter_note=1
    )
    assert_matches_on_cpu(case)
    assert_matches_on_cpu(make_single_node_model("Relu", operands[0], __exporter_note=1))
    with pytest.raises(ulna.UnsupportedError, match="exporter_note"):
        ulna.load(
            make_single_node_model(
                "LayerNormalization", *operands, opset=17, exporter_note=1
            ).content
        )
