"""Contract tests of LiteRT's `CompiledModel` and `TensorBuffer`."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.compat.models import OFFSETS, X, make_tflite_content
from tests.tflite import make
from tests.tflite.make import Input, Subgraph, Tensor, make_op


@pytest.fixture
def api(litert_package_name):
    return import_module(f"{litert_package_name}.compiled_model")


@pytest.fixture
def model(api):
    return api.CompiledModel.from_buffer(make_tflite_content(dynamic_axes=[0]))


def run_signature(model, *arrays, signature_index=0):
    inputs = model.create_input_buffers(signature_index)
    outputs = model.create_output_buffers(signature_index)
    for buffer, array in zip(inputs, arrays, strict=True):
        buffer.write(array)
    model.run_by_index(signature_index, inputs, outputs)
    return [read_buffer(buffer) for buffer in outputs]


def read_buffer(buffer):
    details = buffer.get_tensor_details()
    return buffer.read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"])


def test_file_runs_with_options_and_environment(api, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(make_tflite_content())
    options = api.Options(api.HardwareAccelerator.CPU, api.CpuOptions(num_threads=2))

    with (
        api.Environment.create() as environment,
        api.CompiledModel.from_file(str(path), environment=environment, options=options) as model,
    ):
        assert_array_equal(run_signature(model, X)[0], OFFSETS - X, strict=True)
        assert model.is_fully_accelerated()
        assert not model.is_non_cpu_fully_accelerated()


def test_run_by_name_reads_host_memory(api, model):
    x = api.TensorBuffer.create_from_host_memory(X)
    y = model.create_output_buffer_by_name("subtract", "y")
    model.run_by_name("subtract", {"x": x}, {"y": y})
    assert_array_equal(read_buffer(y), OFFSETS - X)


def test_signature_and_tensor_details_are_reported(model):
    names = {"inputs": ["x"], "outputs": ["y"]}
    tensor_type = {"dtype": "float32", "shape": [2, 3]}
    requirements = {"buffer_size": X.nbytes, "supported_types": [1]}

    assert model.get_num_signatures() == 1
    assert model.get_signature_list() == {"subtract": names}
    assert model.get_signature_by_index(0) == {"key": "subtract", **names}
    assert (model.get_signature_index("subtract"), model.get_signature_index("absent")) == (0, -1)
    input_details = model.get_input_tensor_details("subtract")
    assert input_details == {"x": {"name": "t0", "index": 0, **tensor_type}}
    output_details = model.get_output_tensor_details("subtract")
    assert output_details == {"y": {"name": "t3", "index": 3, **tensor_type}}
    assert model.get_input_buffer_requirements(0) == requirements
    assert model.get_output_buffer_requirements(0) == requirements


def test_file_without_signatures_has_a_placeholder(api):
    y = make_op("NEG", Input(X), out=Tensor(X.dtype, shape=X.shape))
    model = api.CompiledModel.from_buffer(make.make_file(y))

    assert list(model.get_signature_list()) == ["<placeholder signature>"]
    assert_array_equal(run_signature(model, X), [-X])


def test_buffers_are_in_the_order_of_the_subgraph(api):
    left = Input(X)
    right = Input(X)
    outputs = [
        make_op(op, left, right, out=Tensor(X.dtype, shape=X.shape)) for op in ("SUB", "ADD")
    ]
    primary = Subgraph([make_op("NEG", Input(X), out=Tensor(X.dtype, shape=X.shape))])
    signatures = {
        "pair": (Subgraph(outputs), {"a": right, "b": left}, {"d": outputs[1], "s": outputs[0]}),
        "negate": (primary, {"x": primary.inputs[0]}, {"y": primary.outputs[0]}),
    }
    model = api.CompiledModel.from_buffer(make.make_file(primary, signatures=signatures))

    expected = {"key": "pair", "inputs": ["b", "a"], "outputs": ["s", "d"]}
    assert model.get_signature_by_index(0) == expected
    assert_array_equal(run_signature(model, X, 4 * X), [X - 4 * X, X + 4 * X])
    assert_array_equal(run_signature(model, X, signature_index=1), [-X])


def test_resize_changes_the_shapes_of_new_buffers(model):
    model.resize_input_tensor(0, [1, 3])
    assert_array_equal(run_signature(model, X[:1])[0], OFFSETS - X[:1], strict=True)
    model.resize_input_tensor_by_name("subtract", "x", [2, 3])
    assert_array_equal(run_signature(model, X)[0], OFFSETS - X, strict=True)
    with pytest.raises(RuntimeError):
        model.resize_input_tensor(0, [2, 4])


def test_buffer_copies_a_prefix_and_rejects_overflow(model):
    buffer = model.create_input_buffer_by_name("subtract", "x")
    buffer.write(X)
    buffer.write(OFFSETS)

    assert_array_equal(buffer.read(4, np.float32), [*OFFSETS, X[1, 0]])
    with pytest.raises(RuntimeError):
        buffer.read(X.size + 1, np.float32)
    with pytest.raises(RuntimeError):
        buffer.write(np.ones(X.size + 1, np.float32))
    with pytest.raises(ValueError, match="float64"):
        buffer.write(np.ones(2))


def test_invalid_files_and_missing_buffers_are_rejected(api, model, tmp_path):
    with pytest.raises(RuntimeError):
        api.CompiledModel.from_file(str(tmp_path / "absent.tflite"))
    with pytest.raises(RuntimeError):
        api.CompiledModel.from_buffer(b"<!doctype html><title>Not found</title>")
    with pytest.raises(RuntimeError):
        model.run_by_index(0, [], model.create_output_buffers(0))
    with pytest.raises(RuntimeError):
        model.run_by_name("subtract", {}, {})
