"""External data is read only from the model's directory or from the resolved model's."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ulna
from tests.onnx import make
from tests.onnx.make import make_node
from ulna.formats.file import ModelFile
from ulna.formats.onnx.tensors import inline_external_data

WEIGHTS = np.float32([1, 2, 3])
FEED = {"x": np.zeros(3, np.float32)}


def build_external_tensor():
    tensor = TensorProto(name="weights", data_type=TensorProto.FLOAT, dims=[3])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="data/weights.bin")
    return tensor


def build_model(site):
    """Return a model that computes `x + weights`, with the external tensor at `site`."""
    tensor = build_external_tensor()
    add = make_node("Add", "x weights", "y")
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(3)), [3])
    body = [make_node("Constant", "", "weights", value=tensor), add]
    functions = []
    match site:
        case "initializer" | "sparse_initializer":
            nodes = [add]
        case "attribute":
            nodes = body
        case "sparse_attribute":
            nodes = [make_node("Constant", "", "weights", sparse_value=sparse), add]
        case "function":
            opsets = [helper.make_opsetid("", make.OPSET)]
            functions = [helper.make_function("local", "Shift", ["x"], ["y"], body, opsets)]
            nodes = [make_node("local::Shift", "x", "y")]
        case "subgraph":
            branch = make.make_graph(body, {}, ["y"])
            nodes = [
                make_node("ReduceSum", "x", "total", keepdims=0),
                make_node("IsNaN", "total", "condition"),
                make_node("If", "condition", "result", then_branch=branch, else_branch=branch),
            ]
    model = make.make_proto(nodes, FEED, nodes[-1].output, functions=functions)
    if site == "initializer":
        model.graph.initializer.append(tensor)
    if site == "sparse_initializer":
        model.graph.sparse_initializer.append(sparse)
    return model


SITES = [
    "initializer",
    "sparse_initializer",
    "attribute",
    "sparse_attribute",
    "function",
    "subgraph",
]


def write_model(directory, site):
    (directory / "data").mkdir(parents=True)
    (directory / "data/weights.bin").write_bytes(WEIGHTS.tobytes())
    (directory / "model.onnx").write_bytes(build_model(site).SerializeToString())
    return directory / "model.onnx"


def replace_with_link(path, target):
    path.rename(target)
    path.symlink_to(target)


@pytest.mark.parametrize("link", ["data", "data/weights.bin"])
@pytest.mark.parametrize("site", SITES)
def test_link_out_of_the_directory_is_rejected_even_when_cached(tmp_path, site, link):
    path = write_model(tmp_path / "model", site)
    np.testing.assert_array_equal(ulna.load(path)(FEED["x"]), WEIGHTS)
    replace_with_link(path.parent / link, tmp_path / "model-sibling")

    with pytest.raises(ulna.ModelError, match=r"tensor 'weights'.*outside the model's directory"):
        ulna.load(path)
    with pytest.raises(ulna.ModelError, match=r"tensor 'weights'.*outside the model's directory"):
        inline_external_data(build_model(site), ModelFile.open(path))


@pytest.mark.parametrize("site", SITES)
def test_hugging_face_cache_loads_and_pickles(tmp_path, site):
    path = write_model(tmp_path / "snapshots/main", site)
    (tmp_path / "blobs").mkdir()
    replace_with_link(path, tmp_path / "blobs/1")
    replace_with_link(path.parent / "data/weights.bin", tmp_path / "blobs/2")

    pickled = pickle.dumps(ulna.load(path))
    inlined = build_model(site)
    inline_external_data(inlined, ModelFile.open(path))
    (tmp_path / "blobs/2").unlink()

    for model in pickle.loads(pickled), ulna.load(inlined.SerializeToString()):
        np.testing.assert_array_equal(model(FEED["x"]), WEIGHTS)
