"""Pickles name nothing internal, and those of version 1 keep opening."""

import io
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests import data
from tests.onnx import oracle
from tests.runtime import write_pickles

VERSION_1_FILES = sorted((Path(__file__).parent / "version_1").iterdir())
SAMPLE_NAMES = ["network", "external_data", "variables", "predictor"]


def assert_same_outputs(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-5, atol=1e-6, strict=True)


def read_sample(name, path=VERSION_1_FILES[-1]):
    return pickle.loads(path.read_bytes())[name]


@pytest.mark.parametrize("path", VERSION_1_FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_version_1_pickle_opens_and_pickles_again(path, name):
    content, feed, expected = read_sample(name, path)
    sample = pickle.loads(content)
    for restored in pickle.loads(pickle.dumps(sample)), sample:
        assert_same_outputs(write_pickles.run_sample(restored, feed), expected)


def test_version_1_pickle_keeps_its_options():
    original = pickle.loads(read_sample("external_data")[0])
    for model in original, pickle.loads(pickle.dumps(original)):
        engine = model.engine
        assert [backend.name for backend in engine.backend_list.backends] == ["reference", "cpu"]
        assert (engine.options.threads, engine.options.precision) == (3, "float16")
        assert model.inputs[0].shape == (None, 3)
        assert engine.file.use_cache
    assert not pickle.loads(read_sample("variables")[0]).engine.file.use_cache


def test_stored_mnist_pickle_matches_onnx_runtime():
    path = data.DATA_DIRECTORY / "stored/mnist.pickle"
    data.require(path.exists(), f"{path} does not exist")
    model = pickle.loads(path.read_bytes())
    feed = {model.inputs[0].name: np.random.default_rng(0).random((1, 1, 28, 28), np.float32)}
    expected = oracle.create_session(data.get_path("mnist.onnx").read_bytes()).run(None, feed)
    oracle.assert_agrees(list(model.run(feed).values()), expected)


def test_new_pickles_name_only_the_public_function(tmp_path):
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    samples = write_pickles.make_samples(tmp_path)
    del samples["predictor"]
    for model, feed in samples.values():
        restored = RecordingUnpickler(io.BytesIO(pickle.dumps(model))).load()
        assert (restored.inputs, restored.outputs) == (model.inputs, model.outputs)
        assert_same_outputs(restored.run(feed), model.run(feed))
    assert {name for name in names if not name.startswith("numpy")} == {"ulna.restore_model"}


class LabeledPredictor(ulna.Predictor):
    def __init__(self, model, label):
        super().__init__(model, {"x": "column"})
        self.label = label


def test_predictor_pickle_has_no_private_name_and_keeps_subclass_attributes():
    model = ulna.compile(ulna.Input("x", (None, 3)) + 1, backend="reference")
    content = pickle.dumps(ulna.Predictor(model), protocol=0)
    assert not re.search(rb"V_model|V_columns|ulna\.tools", content)

    restored = pickle.loads(pickle.dumps(LabeledPredictor(model, "increment")))
    assert restored.label == "increment"
    (output,) = restored({"column": write_pickles.X}).values()
    np.testing.assert_array_equal(output, write_pickles.X + 1)


def test_newer_format_is_refused():
    with pytest.raises(ulna.ModelError, match="format version 99"):
        ulna.restore_model(99, {})


def test_version_1_pickles_open_after_classes_and_modules_are_renamed(tmp_path):
    package = shutil.copytree(
        Path(ulna.__file__).parent, tmp_path / "ulna", ignore=shutil.ignore_patterns("*.pyc")
    )
    classes = "FileOrigin|ModelFile|Network|Piece|Port|Settings|Signature|Layer|PRelu"
    modules = ["formats.file", "nn.network", "runtime.model", "tools.batch.predictor"]
    pattern = "|".join([classes, *(rf"ulna\.{module}" for module in modules)])
    for path in set(package.rglob("*.py")) - {package / "_pickle_v1.py"}:
        path.write_text(re.sub(rf"\b({pattern})\b", r"\1_renamed", path.read_text()))
    for module in modules:
        path = package / f"{module.replace('.', '/')}.py"
        path.rename(path.with_stem(f"{path.stem}_renamed"))
    source = """if True:
        import pathlib, pickle, sys, numpy
        for path in sys.argv[1:]:
            for content, feed, expected in pickle.loads(pathlib.Path(path).read_bytes()).values():
                sample = pickle.loads(content)
                for name, actual in getattr(sample, "run", sample)(feed).items():
                    numpy.testing.assert_allclose(actual, expected[name], rtol=1e-5, atol=1e-6)
        print(sys.modules["ulna"].Model.__module__)
    """
    command = [sys.executable, "-c", source, *VERSION_1_FILES]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(command, text=True, env=environment, timeout=120)
    assert output.strip() == "ulna.runtime.model_renamed"
