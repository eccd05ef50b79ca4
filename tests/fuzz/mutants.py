"""A mutated model must raise a `UlnaError`, or compute the same on `cpu` as on `reference`."""

import copy
import random
import warnings

import numpy as np
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import ulna
from tests import data
from tests.onnx import mutate as onnx_mutate
from tests.onnx.test_damaged import SEEDS
from tests.tflite import make as tflite_make
from tests.tflite import mutate as tflite_mutate
from tests.tflite.samples import make_conv_relu_model, make_mixed_operator_file
from ulna.tools.io import random_inputs

_BYTE_MUTATION_PROBABILITY = 0.25
_RANDOM_OP_PREFIXES = ("Random", "Bernoulli", "Dropout")


def make_synthetic_models():
    return [
        *(case.content for case in SEEDS.values()),
        make_mixed_operator_file(),
        tflite_make.serialize_model(make_conv_relu_model()),
    ]


def generate_node_test_models():
    """Yield the models of ONNX's deterministic node tests.

    Each input but the first gets an initializer, so that the nodes reach the compiled kernels.
    """
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        arrays, _ = case.data_sets[0]
        if "expanded" in case.name or not all(isinstance(array, np.ndarray) for array in arrays):
            continue
        if any(node.op_type.startswith(_RANDOM_OP_PREFIXES) for node in case.model.graph.node):
            continue
        model = copy.deepcopy(case.model)  # Other tests use the same object.
        for value_info, array in zip(model.graph.input[1:], arrays[1:], strict=False):
            model.graph.initializer.append(numpy_helper.from_array(array, value_info.name))
        yield model.SerializeToString()


def read_trained_models():
    return [data.get_path(name).read_bytes() for name in data.list_models()]


def generate_mutant(corpus, seed):
    """Return a model of `corpus` in which some bytes or some fields are replaced."""
    rng = random.Random(seed)
    content = rng.choice(corpus)
    if rng.random() < _BYTE_MUTATION_PROBABILITY:
        return onnx_mutate.mutate_bytes(content, rng)
    if content[4:8] == b"TFL3":
        return tflite_mutate.mutate_fields(content, rng)
    return onnx_mutate.mutate_fields(content, rng)


def classify_outcome(content):
    """An error from one backend only is a difference, unless it is a backend's memory limit."""
    results = []
    for backend in "cpu", "reference":
        try:
            model = ulna.load(content, backend=backend, threads=2)
            results.append(model.run(random_inputs.make_random_feed(model)))
        except ulna.LimitError:
            return "refused"
        except ulna.UlnaError:
            continue
    if len(results) < 2:
        return "differs" if results else "refused"
    actual, expected = results
    agrees = all(map(_are_outputs_equal, actual.values(), expected.values(), strict=True))
    return "agrees" if agrees else "differs"


def _are_outputs_equal(actual, expected):
    """Compare floats within the error bound, and all other values exactly."""
    if not isinstance(expected, np.ndarray) or expected.dtype.hasobject:
        return repr(actual) == repr(expected)
    if expected.dtype.char not in "efdFD":
        return actual.shape == expected.shape and actual.tobytes() == expected.tobytes()
    is_finite = np.isfinite(expected)
    if actual.shape != expected.shape or np.any(np.isfinite(actual) != is_finite):
        return False
    max_magnitude = float(np.abs(expected[is_finite]).max(initial=1))
    tolerance = max(1e-4, 2 * np.finfo(expected.dtype).eps) * max_magnitude
    return np.allclose(actual[is_finite], expected[is_finite], rtol=0, atol=tolerance)
