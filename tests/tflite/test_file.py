"""Tensor names, signatures, the encodings of constants, and metadata."""

import io
import struct
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import ulna
from tests import data
from tests.tflite import make, oracle
from tests.tflite.make import Subgraph, Tensor, make_op
from tests.tflite.samples import make_sparse_constant
from tests.tflite.tensors import FLOAT, INT8, draw_uniform
from ulna.formats import custom
from ulna.formats.file import ModelFile
from ulna.formats.tflite import TfliteSource
from ulna.formats.tflite.metadata import Normalization, parse_metadata


def make_named_output(name):
    return Tensor(np.float32, name=name)


def test_specs_and_steps_use_the_names_in_the_file():
    x = INT8.make_input(1, 5, dynamic_axes=[0], name="eingabe ä")
    y = make_op("DEQUANTIZE", make_op("NEG", x), out=make_named_output("出力"))
    model = ulna.load(make.make_file(y))

    (input_spec,) = model.inputs
    assert (input_spec.name, input_spec.shape, input_spec.dtype) == (
        "eingabe ä",
        (None, 5),
        np.int8,
    )
    assert input_spec.quantization == ulna.Quantization(x.scale, x.zero_point)
    (output_spec,) = model.outputs
    assert (output_spec.name, output_spec.shape) == ("出力", (None, 5))
    assert output_spec.quantization is None
    assert [name for step in model.steps for name in step.ops] == ["NEG", "DEQUANTIZE"]


def test_any_tensor_can_be_requested_in_its_storage_type():
    x = INT8.make_input(2, 6, name="x")
    weights = INT8.make_weights(4, 6)
    hidden = make_op("FULLY_CONNECTED", x, weights, None, out=INT8.make_output(-4, 4))
    weights.name = "weights"
    hidden.name = "hidden"
    y = make_op("DEQUANTIZE", make_op("RELU", hidden), out=make_named_output("y"))
    model = ulna.load(make.make_file(y))

    results = model.run({"x": x.value}, outputs=["hidden", "weights", "y"])

    oracle.assert_arrays_match(results["hidden"], ulna.load(make.make_file(hidden))(x.value))
    oracle.assert_arrays_match(results["weights"], weights.value)
    np.testing.assert_array_equal(results["y"], model(x.value))
    with pytest.raises(ulna.InputError, match="'missing'"):
        model.run({"x": x.value}, outputs=["missing"])


def test_empty_and_duplicate_names_are_made_unique():
    x = FLOAT.make_input(3, name="")
    y = make_op(
        "ABS", make_op("NEG", x, out=make_named_output("same")), out=make_named_output("same")
    )
    model = ulna.load(make.make_file(y))

    results = model.run({"tensor#0": x.value}, outputs=["same", "same#1"])

    np.testing.assert_array_equal(list(results.values()), [abs(x.value), -x.value])


def test_dead_operators_are_not_imported():
    x = FLOAT.make_input(3, name="x")
    unused = make_op("UnknownOp", x, custom=b"", out=make_named_output("unused"))
    model = ulna.load(make.make_file(Subgraph([make_op("NEG", x)], effects=[unused])))

    np.testing.assert_array_equal(model(x.value), -x.value)
    with pytest.raises(ulna.UnsupportedError, match="UnknownOp"):
        model.run({"x": x.value}, outputs=["unused"])


def test_signature_selects_a_subgraph_and_renames_its_tensors():
    x = FLOAT.make_input(3)
    negated = make_op("NEG", x)
    lhs = FLOAT.make_input(3, seed=1)
    rhs = FLOAT.make_input(3, seed=2)
    difference = make_op("SUB", lhs, rhs)
    main_subgraph = Subgraph([negated])
    signatures = {
        "negate": (main_subgraph, {"x": x}, {"y": negated}),
        "subtract": (Subgraph([difference]), {"amount": rhs, "start": lhs}, {"result": difference}),
    }
    content = make.make_file(main_subgraph, signatures=signatures)
    feed = {"start": lhs.value, "amount": x.value}

    actual = ulna.load(content, signature="subtract").run(feed)

    expected = oracle.make_interpreter(content).get_signature_runner("subtract")(**feed)
    np.testing.assert_equal(actual, expected)
    assert [spec.name for spec in ulna.load(content).inputs] == ["t0"]
    with pytest.raises(ulna.InputError, match=r"'add'.*'negate', 'subtract'"):
        ulna.load(content, signature="add")


@pytest.mark.parametrize("block_shape", [(1, 1), (1, 4), (2, 2)])
def test_sparse_constants(block_shape):
    weights = np.where(draw_uniform(6, 8, seed=1) > 1.2, draw_uniform(6, 8), 0)
    sparse_weights = make_sparse_constant(weights, block_shape)
    x = FLOAT.make_input(2, 8)
    oracle.assert_matches_litert(
        make_op("FULLY_CONNECTED", x, make_op("DENSIFY", sparse_weights), None)
    )
    oracle.assert_matches_litert(
        make_op("FULLY_CONNECTED", x, sparse_weights, None),
        oracle_outputs=[make_op("FULLY_CONNECTED", x, weights, None)],
    )


def test_buffer_appended_after_the_flatbuffer():
    x = FLOAT.make_input(5)
    offsets = draw_uniform(5, seed=1)
    model = make.make_model(make_op("ADD", x, offsets))
    model.buffers[1] = schema.BufferT(offset=4096, size=offsets.nbytes)
    content = make.serialize_model(model).ljust(4096, b"\0") + offsets.tobytes()

    (expected,) = oracle.run_interpreter(oracle.make_interpreter(content), [x.value])

    np.testing.assert_array_equal(ulna.load(content)(x.value), expected)
    with pytest.raises(ulna.ModelError, match="truncated"):
        ulna.load(content[:-1])


def test_parsed_tensors_match_litert_tensor_details():
    path = data.get_path("tf2_mobilenet_v2_1.0_224_ptq.tflite")
    source = TfliteSource(ModelFile.open(path))
    for details in oracle.make_interpreter(path.read_bytes()).get_tensor_details():
        tensor = source.subgraph.tensors[details["index"]]
        parameters = details["quantization_parameters"]
        assert (tensor.name, tensor.dtype) == (details["name"], details["dtype"])
        assert tensor.shape_signature == tuple(details["shape_signature"])
        np.testing.assert_array_equal(tensor.scales, parameters["scales"])
        np.testing.assert_array_equal(tensor.zero_points, parameters["zero_points"])
        assert tensor.quantized_dimension == parameters["quantized_dimension"]
        assert not tensor.is_constant or not tensor.read_value().flags.owndata


@pytest.mark.parametrize(
    ("options", "attributes"),
    [(flexbuffers.Dumps({"gain": 3}), {"gain": 3}), (b"\xff\3", {"options": b"\xff\3"}), (b"", {})],
)
def test_registered_op_receives_its_custom_options(options, attributes, monkeypatch):
    def repeat(x, **actual_attributes):
        assert actual_attributes == attributes
        return np.repeat(x, 2)

    monkeypatch.setattr(custom, "_registered", {})
    custom.register_op("Repeat", repeat)
    x = FLOAT.make_input(3)
    y = make_op("Repeat", x, custom=bytes(options), out=Tensor(np.float32, shape=(6,)))

    np.testing.assert_array_equal(
        ulna.load(make.make_file(make_op("NEG", y)))(x.value), -x.value.repeat(2)
    )


def test_metadata_is_text():
    model = ulna.load(data.get_path("mlperf_kws_int8.tflite"), backend="reference")
    assert model.metadata == {"min_runtime_version": "1.5.0"}


def test_detector_metadata_has_normalization_and_value_labels():
    metadata = parse_metadata(data.get_path("ssd_mobilenet_v1_coco_quant.tflite").read_bytes())

    assert metadata.normalizations == {0: Normalization(mean=(127.5,), std=(127.5,))}
    assert list(metadata.labels) == [1]
    labels = metadata.labels[1]
    assert (labels.names[0], len(labels.names), labels.by_value) == ("person", 90, True)


def test_classifier_metadata_has_axis_labels():
    (labels,) = parse_metadata(data.get_path("yamnet.tflite").read_bytes()).labels.values()
    assert (labels.names[0], len(labels.names), labels.by_value) == ("Speech", 521, False)


def test_file_without_metadata_has_no_labels():
    assert not parse_metadata(make.make_file(make_op("NEG", FLOAT.make_input(3)))).labels


def test_missing_label_archive_is_ignored_and_a_corrupt_one_is_an_error():
    content = data.get_path("yamnet.tflite").read_bytes()
    archive_offset = zipfile.ZipFile(io.BytesIO(content)).infolist()[0].header_offset
    assert not parse_metadata(content[:archive_offset]).labels

    corrupt_content = bytearray(content)
    struct.pack_into("q", corrupt_content, archive_offset + 99, -1)
    with pytest.raises(ulna.ModelError, match="labels"):
        parse_metadata(bytes(corrupt_content))
