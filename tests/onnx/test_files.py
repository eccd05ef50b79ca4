"""Loading of ONNX files: external data, paths, invalid files and unsupported features."""

import io
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import ulna
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_node, make_random_array, make_single_node_model

X = make_random_array(2, 3)
WEIGHTS = make_random_array(3, seed=1)


def make_add_model(weights=WEIGHTS):
    return make.make_proto(
        [make_node("Add", "x weights", "y")], {"x": X, "weights": make_constant(weights)}, ["y"]
    )


def serialize_with_external_weights(**entries):
    model = make_add_model()
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


def test_external_weights_load_through_links_from_any_directory(tmp_path, monkeypatch, backend):
    blobs = tmp_path / "blobs"
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    (blobs / "1").write_bytes(serialize_with_external_weights(location="model.data"))
    (blobs / "2").write_bytes(WEIGHTS.tobytes())
    (snapshot / "model.onnx").symlink_to("../../blobs/1")
    (snapshot / "model.data").symlink_to("../../blobs/2")
    monkeypatch.chdir(tmp_path)

    assert_array_equal(ulna.load("snapshots/main/model.onnx", backend=backend)(X), X + WEIGHTS)
    (blobs / "2").write_bytes((-WEIGHTS).tobytes())
    assert_array_equal(ulna.load("snapshots/main/model.onnx", backend=backend)(X), X - WEIGHTS)


def test_external_weights_past_4_gib(tmp_path, backend):
    with (tmp_path / "sparse.data").open("wb") as stream:
        stream.seek(5 << 30)
        stream.write(WEIGHTS.tobytes())
    content = serialize_with_external_weights(location="sparse.data", offset=5 << 30, length=12)
    (tmp_path / "model.onnx").write_bytes(content)
    assert_array_equal(ulna.load(tmp_path / "model.onnx", backend=backend)(X), X + WEIGHTS)


def test_external_attributes_and_narrow_types(tmp_path):
    nodes = [make_node("Constant", "", "c", value=WEIGHTS), make_node("Where", "mask c x", "y")]
    model = make.make_proto(nodes, {"x": X, "mask": make_constant([True, False, True])}, ["y"])
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **options)
    assert_array_equal(ulna.load(tmp_path / "model.onnx")(X), np.where([1, 0, 1], WEIGHTS, X))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "{root}/outside"}, "not inside the model's directory"),
        ({"location": "../outside"}, "not inside the model's directory"),
        ({"location": "data", "offset": 4}, "which has 12"),
        ({"location": "data", "offset": -4}, "which has 12"),
        ({"location": "data", "length": 8}, "damaged"),
        ({"location": "data", "offset": "far"}, "damaged"),
        ({"location": "missing"}, "cannot be read"),
    ],
)
def test_bad_external_location_is_rejected_by_tensor_name(tmp_path, entries, message):
    (tmp_path / "model").mkdir()
    for path in "outside", "model/data":
        (tmp_path / path).write_bytes(WEIGHTS.tobytes())
    entries = entries | {"location": entries["location"].format(root=tmp_path)}
    (tmp_path / "model/model.onnx").write_bytes(serialize_with_external_weights(**entries))
    with pytest.raises(ulna.ModelError, match=f"tensor 'weights'.*{message}"):
        ulna.load(tmp_path / "model/model.onnx")


@pytest.mark.parametrize("size", ["batch", "?", -1, "-1", None])
def test_every_notation_of_a_dynamic_dim_is_accepted(size, backend):
    model = ulna.load(
        make_single_node_model("Neg", make.make_dynamic(X, size, size)).content, backend=backend
    )
    assert model.inputs[0].shape == (("batch",) * 2 if size == "batch" else (None, None))
    for x in X, X.T, make_random_array(5, 5):
        assert_array_equal(model(x), -x)


def test_input_of_unknown_rank(backend):
    model = ulna.load(
        make_single_node_model("Softmax", make.DynamicInput(X, None)).content, backend=backend
    )
    for x in np.zeros(4, np.float32), np.zeros((2, 3, 4), np.float32):
        assert_array_equal(model(x), x + 0.25, strict=True)


def test_any_path_in_any_locale(tmp_path, backend):
    path = tmp_path / "мои модели" / "模型 1.tflite"  # The extension is wrong, too.
    path.parent.mkdir()
    path.write_bytes(serialize_with_external_weights(location="веса.data"))
    path.with_name("веса.data").write_bytes(WEIGHTS.tobytes())
    for source in path, str(path):
        assert_array_equal(ulna.load(source, backend=backend)(X), X + WEIGHTS)
    script = f"import sys, ulna; ulna.load(sys.argv[1], backend={backend!r})"
    subprocess.run(
        [sys.executable, "-c", script, path], env=os.environ | {"LC_ALL": "C"}, check=True
    )


def make_zip_archive(**members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>", "web page"),
        (b"", "empty"),
        (bytes(1000), "zeros"),
        (make_zip_archive(**{"archive/data.pkl": "."}), "PyTorch"),
        (pickle.dumps({"weights": 1}, 2), "PyTorch"),
        (make_zip_archive(**{"metadata.json": '{"keras_version": "3"}'}), "Keras"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (make_zip_archive(**{"model.onnx": ""}), "archive"),
        (b'\x10\0\0\0\0\0\0\0{"weight": {}}  ', "safetensors"),
        (b"Entry not found", "text"),
        (bytes(range(255, 0, -1)), "neither an ONNX nor a TFLite model"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_error_names_the_type_of_a_file_that_is_not_a_model(content, message):
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(content)


def test_file_truncated_at_any_byte_is_rejected():
    content = make_add_model().SerializeToString()
    for length in range(3, len(content)):
        with pytest.raises(ulna.ModelError, match="incomplete or damaged ONNX file"):
            ulna.load(content[:length])


def test_all_unsupported_features_are_listed_at_once():
    inner = make.make_graph([make_node("acme::Hidden", "x", "z")], {}, ["z"])
    nodes = [
        make_node("Pad", "x pads", "a", "border", mode="mirror"),
        make_node("acme::Warp", "a", "b", "head/warp"),
        make_node("acme::Warp", "b", "c"),
        make_node("If", "c", "d", then_branch=inner, else_branch=inner),
        make_node("Relu", "x", "e", slope=2.0),
        make_node("acme::Unused", "x", "unused"),
    ]
    case = make.make_model(nodes, {"x": X, "pads": make_constant([0] * 4)}, ["d", "e"])
    with pytest.raises(ulna.UnsupportedError) as caught:
        ulna.load(case.content)
    assert str(caught.value).splitlines() == [
        "cannot load the model: it uses features that are not supported",
        "  operator acme::Warp, at node 1 'head/warp' and 1 more",
        "    help: define it in Python with ulna.register_op",
        "  operator acme::Hidden, at node 3",
        "    help: define it in Python with ulna.register_op",
        "  Pad with mode='mirror', at node 0 'border'",
        "    help: the supported values are constant, edge, reflect, wrap",
        "  Relu with the attribute 'slope', at node 4",
    ]


def test_op_from_before_opset_7_is_not_read_by_later_rules():
    with pytest.raises(ulna.UnsupportedError, match=r"(?s)Add of opset 6.*version_converter"):
        ulna.load(make_single_node_model("Add", X, X, opset=6).content)


def test_known_ops_run_under_newer_ir_and_opset_versions(backend):
    model = make_add_model()
    model.ir_version = 99
    model.opset_import[0].version = 99
    assert_array_equal(ulna.load(model.SerializeToString(), backend=backend)(X), X + WEIGHTS)


def test_initializer_listed_as_an_input_is_a_constant():
    model = make_add_model()
    model.graph.input.append(make.make_value_info("weights", np.float32, [3]))
    helper.set_model_props(model, {"author": "me"})
    loaded = ulna.load(model.SerializeToString())
    assert ([spec.name for spec in loaded.inputs], loaded.metadata) == (["x"], {"author": "me"})
    assert_array_equal(loaded(X), X + WEIGHTS)


def test_sparse_initializer():
    model = make_add_model()
    values = numpy_helper.from_array(np.float32([5]), model.graph.initializer.pop().name)
    indices = numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert_array_equal(ulna.load(model.SerializeToString())(X), X + np.float32([0, 5, 0]))


def test_nodes_need_not_be_sorted_topologically():
    case = make.make_model(
        [make_node("Neg", "a", "y"), make_node("Abs", "x", "a")], {"x": X}, ["y"]
    )
    assert_array_equal(oracle.run_ulna(case)[0], -abs(X))


def test_unknown_output_name_is_an_input_error():
    with pytest.raises(ulna.InputError, match="no tensor called 'z'"):
        ulna.load(make_add_model().SerializeToString()).run({"x": X}, ["z"])
