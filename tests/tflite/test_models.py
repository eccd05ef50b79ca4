"""Trained models, compared with LiteRT."""

import copy

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests import data
from tests.tflite import make, oracle

HYBRID_MODEL = "mlperf_kws_float32_hybrid.tflite"
PERSON_MODEL = "person_detect.tflite"
QUANTIZED_MODELS = [
    name for name in data.list_models(".tflite", "quantised", "other") if name != HYBRID_MODEL
]


def make_input_arrays(name, model):
    return list(data.make_feed(name, model.inputs, "grace_hopper.bmp").values())


def isolate_operators(subgraph):
    """Make every non-constant operand a new input, and every result an output.

    Return the index of the tensor that each new input replaces.
    """
    outputs = [int(index) for operator in subgraph.operators for index in operator.outputs]
    activations = {*subgraph.inputs, *outputs}
    original_indices = []
    subgraph.inputs = []
    subgraph.outputs = outputs
    for operator in subgraph.operators:
        operator.inputs = list(operator.inputs)
        for operand_index, tensor_index in enumerate(operator.inputs):
            if tensor_index in activations:
                original_indices.append(tensor_index)
                operator.inputs[operand_index] = len(subgraph.tensors)
                subgraph.inputs.append(len(subgraph.tensors))
                subgraph.tensors.append(copy.copy(subgraph.tensors[tensor_index]))
    return original_indices


@pytest.mark.parametrize("backend", oracle.BACKENDS)
@pytest.mark.parametrize("name", data.list_models(".tflite", "float"))
def test_float_model_is_within_the_error_bound(name, backend):
    content = data.get_path(name).read_bytes()
    model = ulna.load(content, backend=backend)
    arrays = make_input_arrays(name, model)

    expected_outputs = oracle.run_interpreter(
        oracle.make_interpreter(content, xnnpack=True), arrays
    )

    for actual, expected in zip(oracle.run_model(model, arrays), expected_outputs, strict=True):
        data.assert_close(actual, expected)


@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_each_operator_of_a_quantized_model_is_within_one_level(name):
    path = data.get_path(name)
    model_table = make.parse_model(path.read_bytes())
    (subgraph,) = model_table.subgraphs
    for tensor in subgraph.tensors:
        if (
            name == PERSON_MODEL and len(tensor.shape) == 1
        ):  # LiteRT rejects the axis of these biases.
            tensor.quantization.quantizedDimension = 0
    content = make.serialize_model(model_table)
    interpreter = oracle.make_interpreter(content, experimental_preserve_all_tensors=True)
    oracle.run_interpreter(
        interpreter, make_input_arrays(name, ulna.load(path, backend="reference"))
    )

    original_indices = isolate_operators(subgraph)
    model = ulna.load(make.serialize_model(model_table), backend="reference")
    results = model(*map(interpreter.get_tensor, original_indices))

    for index, actual in zip(subgraph.outputs, results, strict=True):
        quantization = subgraph.tensors[index].quantization
        tolerance = 1 if quantization and quantization.scale is not None else 0
        oracle.assert_arrays_match(actual, interpreter.get_tensor(index), tolerance)


@pytest.mark.parametrize("backend", oracle.BACKENDS)
def test_hybrid_model_matches_its_dequantized_equivalent(backend):
    content = data.get_path(HYBRID_MODEL).read_bytes()
    float_model = make.parse_model(content)
    for tensor in float_model.subgraphs[0].tensors:
        if tensor.type == schema.TensorType.INT8:
            buffer = float_model.buffers[tensor.buffer]
            buffer.data = (buffer.data.view(np.int8) * tensor.quantization.scale).view(np.uint8)
            tensor.type = schema.TensorType.FLOAT32
            tensor.quantization = None
    model = ulna.load(content, backend=backend)
    arrays = [
        make_input_arrays(HYBRID_MODEL, model)[0] / 50
    ]  # Larger values would saturate the softmax.

    (expected,) = oracle.run_interpreter(
        oracle.make_interpreter(make.serialize_model(float_model)), arrays
    )

    data.assert_close(model(*arrays), expected)


@pytest.mark.parametrize("backend", oracle.BACKENDS)
def test_person_detect_classifies_its_sample_images(backend):
    model = ulna.load(data.get_path(PERSON_MODEL), backend=backend)

    def compute_person_score(image_name):
        # The pixels of the sample images are already the model's int8 values.
        (image,) = data.make_feed(PERSON_MODEL, model.inputs, image_name).values()
        return model(image ^ np.int8(-128))[0, 1]

    assert compute_person_score("person.bmp") > 50 > 0 > compute_person_score("no_person.bmp")
