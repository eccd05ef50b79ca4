"""Small float models, and ONNX Runtime as the oracle for their quantized versions."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

import ulna


def draw_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def draw_weights(*shape, seed=0):
    """Return weights that roughly preserve the variance of their input."""
    return draw_array(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def draw_feeds(count, *shape, seed=0):
    return [{"x": draw_array(*shape, seed=1000 * seed + index + 1)} for index in range(count)]


def save_model(directory, text, opset=17, functions="", **constants):
    """Write the graph `text`, in ONNX's textual syntax, with `constants` as initializers."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]>'
    model = parser.parse_model(f"{header} main {text} {functions}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    path = directory / "float.onnx"
    onnx.save(model, path)
    return path


def save_block(directory):
    """Write an inverted residual block with a stem and a classifier, for `[N, 3, H, W]` inputs."""
    text = """(float[N, 3, H, W] x) => (float[N, 10] y) {
        [stem] a = Conv <pads = [1, 1, 1, 1]> (x, stem_weights, stem_bias)
        [expand] b = Conv(a, expand_weights)
        c = Clip(b, zero, six)
        [depthwise] d = Conv <group = 32, pads = [1, 1, 1, 1]> (c, depthwise_weights)
        e = Relu(d)
        [project] f = Conv(e, project_weights)
        g = Add(f, a)
        h = GlobalAveragePool(g)
        i = Flatten(h)
        [classifier] y = Gemm <transB = 1> (i, classifier_weights)
    }"""
    return save_model(
        directory,
        text,
        stem_weights=draw_weights(16, 3, 3, 3),
        stem_bias=draw_array(16),
        expand_weights=3 * draw_weights(32, 16, 1, 1),
        depthwise_weights=draw_weights(32, 1, 3, 3),
        project_weights=draw_weights(16, 32, 1, 1),
        classifier_weights=draw_weights(10, 16),
        zero=np.float32(0),
        six=np.float32(6),
    )


def run_onnxruntime(path, feeds):
    """Return all outputs for all feeds as one vector, at ONNX Runtime's default settings."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([np.ravel(x) for feed in feeds for x in session.run(None, feed)])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def measure_error(source, destination, feeds):
    """Validate `destination`, and return its larger error on ONNX Runtime and on Ulna."""
    onnx.checker.check_model(destination, full_check=True)
    expected = run_onnxruntime(source, feeds)
    model = ulna.load(destination, threads=1)
    ulna_outputs = np.concatenate([x.ravel() for feed in feeds for x in model.run(feed).values()])
    outputs = run_onnxruntime(destination, feeds), ulna_outputs
    return max(compute_relative_error(actual, expected) for actual in outputs)


def count_op_types(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)
