"""Write sample pickles: `python -m tests.runtime.write_pickles DIRECTORY`.

Each file maps a name to a pickled model, an input, and the outputs that the release then computed.
Those in `version_1` were written by commit 4b691f2, and must never be written again.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import ulna
from tests.onnx import make
from tests.tflite import make as make_tflite
from ulna import Quantization, nn

X = make.make_random_array(2, 3)
IMAGE = make.make_random_array(1, 4, 4, 2)


def load_external_data(directory):
    operands = {
        "x": make.make_dynamic(X[:1], 1, 3),
        "w": make.make_constant(make.make_random_array(3, 2)),
    }
    proto = make.make_proto([make.make_node("MatMul", "x w", "y")], operands, ["y"])
    path = directory / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    options = {"backend": ["reference", "cpu"], "threads": 3, "precision": "float16"}
    return ulna.load(path, shapes={"x": (None, 3)}, **options)


def load_accumulator():
    """Return a TFLite model whose variable has already been changed by one call."""
    op = make_tflite.make_op

    def get_handle():
        return op("VAR_HANDLE", out=make_tflite.Tensor("RESOURCE"), container="", sharedName="sum")

    first_value = op("ASSIGN_VARIABLE", get_handle(), np.ones_like(X), out=[])
    start = op(
        "CALL_ONCE", out=[], initSubgraphIndex=make_tflite.Subgraph([], effects=[first_value])
    )
    previous = op("READ_VARIABLE", get_handle(), out=make_tflite.Tensor(X.dtype, shape=X.shape))
    new_value = op("ADD", previous, make_tflite.Input(X, name="x"))
    update = op("ASSIGN_VARIABLE", get_handle(), new_value, out=[])
    model = ulna.load(
        make_tflite.make_file(make_tflite.Subgraph([new_value], effects=(start, update))),
        backend="reference",
    )
    model(X)
    return model


def compile_every_layer():
    x = ulna.Input("x", ("batch", 4, 4, 2))
    activations = ["relu", "relu6", "sigmoid", "tanh", "hard_sigmoid", "hard_swish", "silu", "gelu"]
    binary_layers = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu"]
    quantized = nn.quantize(x, Quantization(0.05, 3))
    weights = nn.constant(np.int8([[1, 2], [3, -4]]), Quantization([0.1, 0.2], 0, axis=0))
    dense = nn.fully_connected(quantized, weights, [5, 6], quantization=Quantization(0.1, -2))
    outputs = [
        *(getattr(nn, name)(x) for name in activations),
        *(getattr(nn, name)(x, [0.5, -2]) for name in binary_layers),
        nn.matmul(x, make.make_random_array(2, 3)),
        nn.conv2d(
            x, make.make_random_array(3, 3, 3, 2), [1, 2, 3], padding="same", activation="relu"
        ),
        nn.depthwise_conv2d(x, make.make_random_array(1, 2, 2, 2), stride=2),
        nn.max_pool2d(x, 2),
        nn.average_pool2d(x, (2, 1), stride=1),
        nn.clip(x, -0.5, 0.25),
        nn.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)], 7),
        nn.softmax(x, 1),
        nn.mean(x, (1, 2)),
        nn.resize(x, (3, 5)),
        nn.flatten(nn.transpose(x, (0, 3, 1, 2))),
        nn.concatenate([x, x], 2),
        dense,
        nn.dequantize(dense),
    ]
    return ulna.compile(outputs, backend="reference")


def make_samples(directory):
    """Return each model or predictor with its input, by name."""
    negation = make.make_model(
        [make.make_node("Neg", "x", "y")], {"x": make.make_dynamic(X, "n", 3)}, ["y"]
    )
    predictor = ulna.Predictor(ulna.load(negation.content, backend="reference"), {"x": "column"})
    return {
        "network": (compile_every_layer(), {"x": IMAGE}),
        "external_data": (load_external_data(directory), {"x": X}),
        "variables": (load_accumulator(), {"x": X}),
        "predictor": (predictor, {"column": X}),
    }


def run_sample(sample, feed):
    return sample(feed) if isinstance(sample, ulna.Predictor) else sample.run(feed)


def write_samples(output_directory):
    for protocol in 1, 5:  # Protocols 0 and 1 construct objects differently from the later ones.
        with tempfile.TemporaryDirectory() as directory:
            samples = {
                name: (pickle.dumps(sample, protocol), feed, run_sample(sample, feed))
                for name, (sample, feed) in make_samples(Path(directory)).items()
            }
        (output_directory / f"protocol_{protocol}.pickle").write_bytes(pickle.dumps(samples))


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
