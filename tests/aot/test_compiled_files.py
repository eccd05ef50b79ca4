"""Compiling to a `.ulna` file, and loading it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests import data
from tests.aot import models
from tests.onnx import make, oracle
from tests.onnx.make import make_constant, make_dynamic, make_node, make_random_array
from tests.runtime import sample
from ulna.compat import onnxruntime
from ulna.compat.litert.interpreter import Interpreter
from ulna.platform import cpu_features
from ulna.runtime import compiled_file

RUNTIME_ONLY_SCRIPT = """
import sys

class NumpyOnlyFinder:
    def find_spec(self, name, path, target):
        package = name.partition(".")[0]
        if package not in ("numpy", "ulna", *sys.stdlib_module_names) and package[0] != "_":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NumpyOnlyFinder())
import numpy, pickle, ulna

model = pickle.loads(pickle.dumps(ulna.load(sys.argv[1], threads=2)))
numpy.savez(sys.argv[3], **model.run(dict(numpy.load(sys.argv[2]))))
print([name for name in sys.modules if name.startswith(("ulna.codegen", "ulna.passes"))])
"""


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("ULNA_TARGET", raising=False)
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def mixed_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "mixed.ulna"
    ulna.compile_file(models.make_mixed_model(), path, targets=["x86-64", "cortex-a53"])
    return path


def compile_and_load(directory, content, **options):
    ulna.compile_file(content, directory / "model.ulna", **options)
    return ulna.load(directory / "model.ulna")


@pytest.mark.parametrize("rate", [16000, 8000, 1])
@pytest.mark.parametrize("offset", [-1, 1])
def test_every_branch_and_size_matches_onnx_runtime(mixed_path, rate, offset, tmp_path):
    model = ulna.load(mixed_path)
    session = oracle.create_session(models.make_mixed_model())
    for size in 3, 17:
        feed = models.make_mixed_feed(size, rate, offset)
        oracle.assert_agrees(list(model.run(feed).values()), session.run(None, feed))
    assert not (tmp_path / "cache").exists()


def test_default_target_gives_the_bytes_and_the_specs_of_load(tmp_path):
    content = sample.make_model_bytes()
    model = compile_and_load(tmp_path, content)
    expected = ulna.load(content)
    assert (model.inputs, model.outputs) == (expected.inputs, expected.outputs)
    np.testing.assert_array_equal(model(sample.make_image()), expected(sample.make_image()))


@pytest.mark.parametrize("interpreter", ["host", "arm"])
def test_file_runs_with_only_numpy(mixed_path, tmp_path, interpreter):
    python = sys.executable
    if interpreter == "arm":
        python = data.require(
            os.environ.get("ULNA_ARM_PYTHON"), "ULNA_ARM_PYTHON is not set; see .ci/arm-python"
        )
    feed = models.make_mixed_feed(9)
    np.savez(tmp_path / "feed.npz", **feed)
    paths = mixed_path, tmp_path / "feed.npz", tmp_path / "outputs.npz"
    environment = os.environ | {"PYTHONPATH": str(Path(ulna.__file__).parents[1])}
    stdout = subprocess.check_output([python, "-c", RUNTIME_ONLY_SCRIPT, *paths], env=environment)
    assert stdout.strip() == b"[]"
    expected = oracle.create_session(models.make_mixed_model()).run(None, feed)
    oracle.assert_agrees(list(np.load(paths[2]).values()), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_apply_after_loading_and_unpickling(mixed_path, threads):
    model = pickle.loads(pickle.dumps(ulna.load(mixed_path, threads=threads)))
    specialization = model.engine.get_generic_specialization()
    assert specialization.partitions[0].executable.program.threads == threads


def test_requested_shapes_come_before_the_dynamic_specialization(tmp_path):
    case = models.make_dense_model(8)
    model = compile_and_load(tmp_path, case.content, shapes=[{"x": (3, 8)}, {"x": (5, 8)}])
    session = oracle.create_session(case.content)
    for row_count, is_static in (3, True), (4, False), (5, True):
        x = make_random_array(row_count, 8)
        oracle.assert_agrees([model(x)], session.run(None, {"x": x}))
        specialization, _ = model.engine.get_specialization([x])
        assert isinstance(specialization.inputs[0].shape[0], int) == is_static


def test_shapes_other_than_the_declared_one_are_served_and_no_others(tmp_path):
    case = make.make_single_node_model("Neg", make_random_array(2, 3))
    model = compile_and_load(tmp_path, case.content, shapes=[{"x0": (4, 3)}, {"x0": (6, 3)}])
    assert [spec.shape for spec in model.outputs] == [("y0_0", 3)]
    for row_count in 4, 6:
        np.testing.assert_array_equal(model(x := make_random_array(row_count, 3)), -x)
    with pytest.raises(ulna.InputError, match=r"(?s)not compiled for .*\(5, 3\).*float32\[6, 3\]"):
        model(make_random_array(5, 3))
    assert ulna.load(tmp_path / "model.ulna", shapes={"x0": (4, 3)}).outputs[0].shape == (4, 3)


def test_failed_guard_is_named(tmp_path):
    x = make_dynamic(make_random_array(4))
    model = compile_and_load(tmp_path, make.make_single_node_model("Add", x, x).content)
    with pytest.raises(ulna.InputError, match=r"(?s)of shape \(4,\), \(1,\).*, but .*--shape"):
        model(make_random_array(4), make_random_array(1))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_range_whose_length_depends_on_the_data_needs_no_importer(tmp_path, dtype):
    case = make.make_single_node_model("Range", *np.array([0, 5, 1], dtype))
    model = compile_and_load(tmp_path, case.content)
    for bounds in (0, 5, 1), (9, -4, -3), (3, 3, 2), (4, 0, 1), (2**31 - 9, 2**31 - 1, 5):
        actual = model(*np.array(bounds, dtype))
        np.testing.assert_array_equal(actual, np.array(range(*bounds), dtype), strict=True)
    with pytest.raises(ulna.InputError, match="delta must not be zero"):
        model(*np.array([0, 5, 0], dtype))


def test_intermediate_tensor_is_refused(mixed_path):
    with pytest.raises(ulna.InputError, match=r"cannot compute \['pooled'\]"):
        ulna.load(mixed_path).run(models.make_mixed_feed(), ["pooled", "products"])


def test_op_that_needs_the_importer_is_refused_and_leaves_no_file(tmp_path):
    node = make_node("Det", "x", "y", "determinant")
    case = make.make_model([node], {"x": make_random_array(3, 3)}, ["y"])
    with pytest.raises(ulna.UnsupportedError, match="Det, at node 'determinant', needs the import"):
        ulna.compile_file(case.content, tmp_path / "model.ulna")
    assert list(tmp_path.iterdir()) == []


def test_best_runnable_target_is_selected(tmp_path, monkeypatch):
    path = tmp_path / "model.ulna"
    targets = ["avx2", "avx512", "cortex-a76", "neoverse-v1"]
    ulna.compile_file(models.make_dense_model(8).content, path, targets=targets)
    properties = compiled_file.CompiledFile.open(path, {}).container.properties["targets"]
    monkeypatch.setattr(compiled_file.cpu_info, "get_architecture", lambda: "aarch64")

    def set_host_features(*features):
        monkeypatch.setattr(cpu_features.cpu_info, "detect_arm_features", lambda: {*features})

    set_host_features("neon", "dotprod", "i8mm")
    assert compiled_file._select_target(properties, None)["name"] == "neoverse-v1"
    assert compiled_file._select_target(properties, "cortex-a76")["name"] == "cortex-a76"
    set_host_features("neon", "dotprod")
    assert compiled_file._select_target(properties, None)["name"] == "cortex-a76"
    set_host_features("neon")
    with pytest.raises(ulna.BackendError, match=r"(?s)a76: this CPU lacks dotprod.*for x86_64"):
        ulna.load(path)


def test_feature_detection_agrees_with_llvm():
    from ulna.backends.cpu.targets import registry

    host_targets = registry.list_host_targets()
    for target in registry.TARGETS.values():
        if target.architecture == host_targets[0].architecture:
            is_runnable = target.name in {host_target.name for host_target in host_targets}
            assert is_runnable == (not cpu_features.find_missing_features(target.features))
    assert cpu_features.find_missing_features(host_targets[-1].features) == []


def test_truncation_and_damage_are_detected_anywhere(tmp_path):
    path = tmp_path / "model.ulna"
    ulna.compile_file(models.make_dense_model(8).content, path)
    content = path.read_bytes()
    metadata = compiled_file.CompiledFile.open(path, {}).container.locations[-1]  # Read on demand.
    offsets = [*range(64), *range(64, len(content), 211), len(content) - 1]
    for offset in offsets:
        path.write_bytes(content[:offset])
        with pytest.raises(ulna.ModelError, match="truncated"):
            ulna.load(path)
        if not metadata.offset <= offset < metadata.offset + 64:
            path.write_bytes(
                content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :]
            )
            with pytest.raises(ulna.ModelError, match=r"damaged|truncated|not a compiled model"):
                ulna.load(path)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be replaced")
def test_mapped_file_may_be_replaced_or_touched_but_not_overwritten(tmp_path):
    path = tmp_path / "model.ulna"
    case = models.make_dense_model(520)
    replaced_model = compile_and_load(tmp_path, case.content)
    old_content = path.read_bytes()
    expected = replaced_model.run(case.feed)["y"]
    model = compile_and_load(tmp_path, models.make_dense_model(520, seed=1).content)
    np.testing.assert_array_equal(replaced_model.run(case.feed)["y"], expected)
    weights = model.engine.get_generic_specialization().partitions[0].executable.program.weights
    assert np.shares_memory(
        weights, np.frombuffer(model.engine.compiled_file.container.mapping, "B")
    )

    os.utime(path, (1, 1))
    assert not np.array_equal(model.run(case.feed)["y"], expected)
    for content in old_content, b"":
        path.write_bytes(content)
        with pytest.raises(ulna.ModelError, match="overwritten after it was loaded"):
            model.run(case.feed)


def test_equal_weights_are_stored_once(tmp_path):
    weights = make_constant(make_random_array(100_000))
    case = make.make_single_node_model("Add", make_random_array(100_000, seed=1), weights)
    ulna.compile_file(case.content, tmp_path / "model.ulna", targets=["avx2", "cortex-a76"])
    assert (tmp_path / "model.ulna").stat().st_size < 1.5 * weights.value.nbytes


def test_only_the_suffix_selects_native_code(mixed_path, tmp_path):
    content = mixed_path.read_bytes()
    (tmp_path / "model.onnx").write_bytes(content)
    for source in content, tmp_path / "model.onnx":
        with pytest.raises(ulna.ModelError, match="compiled model, which holds native code"):
            ulna.load(source)
    with pytest.raises(Exception, match="compiled model, which holds native code"):
        onnxruntime.InferenceSession(str(mixed_path))
    with pytest.raises(ValueError, match=r"(?i)model"):
        Interpreter(str(mixed_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "reference"}, "only on the cpu backend"),
        ({"precision": "float16"}, "compiled with precision='float32'"),
        ({"signature": "encode"}, "compiled with signature=None"),
        ({"shapes": {"codes": (3, 8)}}, "not compiled for inputs of shape"),
    ],
)
def test_options_that_contradict_the_file_are_refused(mixed_path, options, message):
    with pytest.raises(ulna.UlnaError, match=message):
        ulna.load(mixed_path, **options)
