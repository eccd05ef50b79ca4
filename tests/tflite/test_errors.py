"""Errors for files that are unsupported or corrupt."""

import collections
import random
import warnings

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests import data
from tests.tflite import make, oracle
from tests.tflite.make import Subgraph, Tensor, make_op
from tests.tflite.samples import make_conv_relu_model, make_mixed_operator_file
from tests.tflite.tensors import FLOAT, INT8

POOL_OPTIONS = {"strideH": 1, "strideW": 1, "filterHeight": 1, "filterWidth": 1}


def test_one_error_lists_all_unsupported_features():
    x = FLOAT.make_input(3)
    for name in "FlexErf", "edgetpu-custom-op", "Warp", "Warp":
        x = make_op(name, x, custom=b"")
    callee = Subgraph([make_op("SKIP_GRAM", FLOAT.make_input(3))])
    x = make_op("STABLEHLO_COMPOSITE", x, decompositionSubgraphIndex=callee)
    x = make_op("DEQUANTIZE", make_op("CAST", x, out=Tensor("FLOAT8_E5M2")), out=np.float32)

    with pytest.raises(ulna.UnsupportedError) as caught:
        ulna.load(make.make_file(x))

    expected = [
        "FlexErf, at node 0 't1'\n    help: convert the model with TFLITE_BUILTINS",
        "Edge TPU, at node 1 't2'\n    help: load the model that it was compiled from",
        "Warp, at node 2 't3' and 1 more\n    help: define it in Python with ulna.register_op",
        "operator SKIP_GRAM",
        "the type FLOAT8_E5M2",
    ]
    assert [text for text in expected if text not in str(caught.value)] == []


def test_two_dimensional_blocks_are_refused_by_name():
    model = make.make_model(
        make_op("FULLY_CONNECTED", FLOAT.make_input(1, 4), INT8.make_weights(2, 4), None)
    )
    parameters = model.subgraphs[0].tensors[1].quantization
    parameters.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    parameters.details = schema.BlockwiseQuantizationT(blockShape=[2, 2])
    with pytest.raises(ulna.UnsupportedError, match="blockwise"):
        ulna.load(make.serialize_model(model))


def test_supported_operator_with_a_newer_version_runs():
    model = make.make_model(make_op("NEG", FLOAT.make_input(1)))
    model.operatorCodes[0].version = 99
    assert ulna.load(make.serialize_model(model))(np.float32([2])) == -2


@pytest.mark.parametrize(
    ("scale", "zero_point", "message"),
    [
        (0, 0, "positive and finite, not 0"),
        (-1, 0, "positive and finite, not -1"),
        (np.inf, 0, "not inf"),
        ([1, np.nan], 0, "not nan"),
        ([1, 2, 3], 0, "3 scales do not fit axis 0"),
        (1, 200, "200 is outside int8"),
        (None, 0, "has no quantization scale"),
    ],
)
def test_invalid_quantization_is_an_error_only_if_it_is_used(scale, zero_point, message):
    x = make.Input(np.int8([[1, 2], [3, 4]]), scale, zero_point)
    with pytest.raises(ulna.ModelError, match=f"DEQUANTIZE at node 0.*{message}"):
        ulna.load(make.make_file(make_op("DEQUANTIZE", x, out=np.float32)))
    assert ulna.load(make.make_file(make_op("RESHAPE", x, [4])))(x.value).tolist() == [1, 2, 3, 4]


def test_overflowing_accumulator_scale_saturates_without_a_warning():
    x = make.Input(np.int8([[1, 2]]), 1e30)
    weights = make.Constant(np.int8([[3, 4]]), 1e30)
    y = make_op("FULLY_CONNECTED", x, weights, make.Constant([5], 1), out=Tensor(np.int8, 1))
    with warnings.catch_warnings(action="error"):
        assert ulna.load(make.make_file(y))(x.value) == 127


def test_quantized_layer_with_zero_output_channels():
    x = INT8.make_input(2, 3)
    weights = make.Constant(np.zeros((0, 3), np.int8), scale=1)
    model = ulna.load(make.make_file(make_op("FULLY_CONNECTED", x, weights, None)))
    assert model(x.value).shape == (2, 0)


@pytest.mark.parametrize(
    ("table_path", "field", "value", "message"),
    [
        ("operators.0", "inputs", [0, 99, 2], "tensor 99"),
        ("operators.0", "inputs", [0, -2, 2], "tensor -2"),
        ("operators.0", "inputs", [0], "input 1 is missing"),
        ("operators.0", "inputs", [4, 1, 2], "used before it has a value"),
        ("operators.0", "outputs", [3, 3], "has 2 outputs"),
        ("operators.0", "opcodeIndex", 7, "operator code 7"),
        ("operators.0", "builtinOptions", schema.Conv2DOptionsT(), "positive kernel, stride"),
        ("tensors.1", "buffer", 50, "buffer 50"),
        ("tensors.1", "shape", [3, 2, 2, 20], "needs 960 bytes, but has 96"),
        ("tensors.1", "shape", [3, -2, -2, 2], "cannot have the shape"),
        ("tensors.1", "shape", [1 << 30] * 4, "limits.memory"),
        ("tensors.0", "shape", [1] * 99, "limits.rank"),
        ("tensors.3", "type", schema.TensorType.BOOL, "produces float32"),
    ],
)
def test_error_names_the_invalid_field(table_path, field, value, message):
    model = make_conv_relu_model()
    list_name, index = table_path.split(".")
    setattr(getattr(model.subgraphs[0], list_name)[int(index)], field, value)
    with pytest.raises(ulna.UlnaError, match=message):
        ulna.load(make.serialize_model(model))


def make_call_tree(depth, calls_per_subgraph):
    """Return a `ModelT` that has `calls_per_subgraph ** depth` operators once it is inlined."""
    subgraph = Subgraph([make_op("NEG", FLOAT.make_input(1))])
    for _ in range(depth):
        x = FLOAT.make_input(1)
        for _ in range(calls_per_subgraph):
            x = make_op("STABLEHLO_COMPOSITE", x, decompositionSubgraphIndex=subgraph)
        subgraph = Subgraph([x])
    return make.make_model(subgraph)


@pytest.mark.parametrize(
    ("depth", "calls_per_subgraph", "limit"), [(40, 1, "nesting"), (30, 2, "nodes")]
)
def test_call_tree_over_a_limit_is_refused(depth, calls_per_subgraph, limit):
    with pytest.raises(ulna.LimitError, match=f"limits.{limit}"):
        ulna.load(make.serialize_model(make_call_tree(depth, calls_per_subgraph)))


def test_recursive_subgraph_is_refused():
    model = make_call_tree(2, 1)
    model.subgraphs[1].operators[0].builtinOptions2.decompositionSubgraphIndex = 0
    with pytest.raises(ulna.ModelError, match="calls itself"):
        ulna.load(make.serialize_model(model))


@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.99])
def test_truncated_file_is_refused(fraction):
    content = data.get_path("mlperf_kws_int8.tflite").read_bytes()
    with pytest.raises(ulna.ModelError, match="truncated"):
        ulna.load(content[: int(len(content) * fraction)])


def load_and_run(content, backend):
    """Return the model's outputs for inputs of ones, or the `UlnaError` that refuses the file."""
    try:
        model = ulna.load(content, backend=backend, threads=1)
        inputs = [
            np.ones([2 if size is None else size for size in spec.shape], spec.dtype)
            for spec in model.inputs
        ]
        return oracle.run_model(model, inputs)
    except ulna.UlnaError as error:
        return error


def test_quant_spec_is_refused_unless_it_is_empty():
    def build_model(quant_spec):
        operands = FLOAT.make_input(1, 3), FLOAT.make_weights(2, 3)
        return make.make_file(make_op("FULLY_CONNECTED", *operands, quantSpec=quant_spec))

    assert ulna.load(build_model([]), backend="reference").outputs[0].shape == (1, 2)
    with pytest.raises(ulna.UnsupportedError, match="quant_spec of FullyConnectedOptions"):
        ulna.load(build_model([1, 2, 3]))


@pytest.mark.parametrize(
    ("type_id", "message"),
    [
        (schema.BuiltinOptions.SoftmaxOptions, "unknown field id 1 of SoftmaxOptions"),
        (250, "unknown type 250"),
    ],
)
def test_options_from_a_newer_schema_are_refused(type_id, message):
    model = make.make_model(make_op("SOFTMAX", FLOAT.make_input(1, 3), beta=1))
    (operator,) = model.subgraphs[0].operators
    operator.builtinOptions = schema.FakeQuantOptionsT(min=1, max=2)  # Any table with two floats.
    operator.builtinOptionsType = type_id
    with pytest.raises(ulna.UnsupportedError, match=message):
        ulna.load(make.serialize_model(model))


@pytest.mark.parametrize(("backend", "count"), [("reference", 1500), ("cpu", 100)])
def test_mutated_bytes_produce_a_result_or_an_ulna_error(backend, count, monkeypatch):
    monkeypatch.setattr(ulna.limits, "memory", 1 << 20)
    content = make_mixed_operator_file()
    rng = random.Random(count)
    (expected,) = load_and_run(content, backend)
    outcomes = collections.Counter()
    for _ in range(count):
        mutant = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            new_byte = rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])
            mutant[rng.randrange(8, len(mutant))] = new_byte
        result = load_and_run(bytes(mutant), backend)
        if backend != "reference":
            assert_same_outcome(result, load_and_run(bytes(mutant), "reference"))
        if isinstance(result, ulna.UlnaError):
            assert str(result)
            outcomes["refused"] += 1
        else:
            is_unchanged = len(result) == 1 and np.array_equal(result[0], expected)
            outcomes["unchanged" if is_unchanged else "changed"] += 1
    assert outcomes.keys() == {"refused", "unchanged", "changed"}


def assert_same_outcome(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if not isinstance(expected, ulna.UlnaError):
        for actual_output, expected_output in zip(actual, expected, strict=True):
            oracle.assert_arrays_match(actual_output, expected_output)


@pytest.mark.parametrize(
    ("name", "operands", "options", "message"),
    [
        ("FAKE_QUANT", [], {"min": 0, "max": 1, "numBits": 20}, "num_bits is 20, .* 2 and 16"),
        ("GATHER", [[[0]]], {"axis": 1, "batchDims": 2}, "batch_dims is 2, .* 0 and 1"),
        ("MAX_POOL_2D", [], {"padding": 7, **POOL_OPTIONS}, "padding is 7, .*SAME.*VALID"),
        ("SPACE_TO_BATCH_ND", [[0], [[0, 0]]], {}, r"block_shape is \[0\], .* positive"),
    ],
)
def test_error_names_the_option_its_value_and_the_requirement(name, operands, options, message):
    y = make_op(name, FLOAT.make_input(1, 2, 2, 3), *operands, **options)
    with pytest.raises(ulna.ModelError, match=f"{name} at node 0 .*{message}"):
        ulna.load(make.make_file(y))
