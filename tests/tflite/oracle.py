"""Compares Ulna's results with LiteRT's."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import ulna
from tests import data
from tests.tflite import make

BACKENDS = ("reference", "cpu")


def make_interpreter(content, *, xnnpack=False, **options):
    """LiteRT's builtin kernels infer every shape, whereas XNNPACK trusts the shapes in the file."""
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(model_content=content, experimental_op_resolver_type=resolver, **options)


def run_interpreter(interpreter, arrays):
    """Resize the inputs to the shapes of `arrays`, and return the outputs for `arrays`."""
    input_details = interpreter.get_input_details()
    for details, array in zip(input_details, arrays, strict=True):
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for details, array in zip(input_details, arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]


def run_model(model, arrays):
    """Return the outputs of an Ulna model as a tuple, even if there is only one."""
    results = model(*arrays)
    return results if isinstance(results, tuple) else (results,)


def assert_arrays_match(actual, expected, tolerance=0):
    """Require floats to be within the documented bound, and integers within `tolerance`."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        data.assert_close(actual, expected)
    else:
        np.testing.assert_allclose(actual.astype(np.int64), expected, rtol=0, atol=tolerance)


def assert_matches_litert(*outputs, tolerance=None, calls=None, oracle_outputs=None, xnnpack=False):
    """Compare `outputs` on each of `BACKENDS` with LiteRT's, and return the model on `cpu`.

    `calls` lists the input arrays of each call, and defaults to one call with the example values.
    `tolerance` applies to integers: by default it is one quantization level for quantized outputs
    and 0 for others. If `oracle_outputs` is provided, LiteRT computes those tensors instead.
    """
    subgraph = make.make_subgraph(*outputs)
    content = make.make_file(subgraph)
    calls = calls or [[tensor.value for tensor in subgraph.inputs]]
    oracle_content = make.make_file(*oracle_outputs) if oracle_outputs else content
    interpreter = make_interpreter(oracle_content, xnnpack=xnnpack)
    expected_by_call = [run_interpreter(interpreter, arrays) for arrays in calls]
    if tolerance is None:
        tolerances = [0 if tensor.scale is None else 1 for tensor in subgraph.outputs]
    else:
        tolerances = [tolerance] * len(subgraph.outputs)
    for backend in BACKENDS:
        model = ulna.load(content, backend=backend, threads=1)
        for arrays, expected_outputs in zip(calls, expected_by_call, strict=True):
            comparisons = zip(run_model(model, arrays), expected_outputs, tolerances, strict=True)
            for actual, expected, output_tolerance in comparisons:
                assert_arrays_match(actual, expected, output_tolerance)
    return model
