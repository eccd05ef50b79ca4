"""Reads a file as the input of a minimal model."""

import numpy as np

import ulna
from ulna import nn
from ulna.tools.io.feeds import InputLoader
from ulna.tools.io.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def read_input(
    path, shape=(1, 6, 8, 3), dtype="float32", quantization=None, scale="0..255", **options
):
    """`scale` and `options` are fields of `Preprocessing`."""
    model = ulna.compile(
        nn.flatten(ulna.Input("x", shape, dtype, quantization)), backend="reference"
    )
    return InputLoader(model, Preprocessing(scale, **options)).read_file(path, model.inputs[0])["x"]
