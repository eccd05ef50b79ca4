"""Array files, and corrupt files of every format."""

import contextlib

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ulna
from tests.tools.inputs import PIXELS, read_input
from ulna.ir.types import TensorSpec
from ulna.tools.io import arrays


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".npy", ".npz", ".wav"])
@given(st.data())
def test_corrupt_file_is_decoded_or_rejected(tmp_path_factory, suffix, data):
    path = tmp_path_factory.mktemp("damaged") / f"file{suffix}"
    if suffix == ".wav":
        soundfile.write(path, np.zeros(20), 8000)
    elif suffix in arrays.SUFFIXES:
        arrays.write_arrays(path, {"x": PIXELS})
    else:
        Image.fromarray(PIXELS).save(path)
    content = bytearray(path.read_bytes())
    offsets = st.integers(0, len(content) - 1)
    content[data.draw(offsets)] = data.draw(st.integers(0, 255))
    path.write_bytes(content[: data.draw(st.none() | offsets)])

    with contextlib.suppress(ulna.InputError):
        shape = (1, 20) if suffix == ".wav" else (1, 6, 8, 3)
        assert read_input(path, shape, sample_rate=16000).shape == shape


def test_array_dtype_is_converted_only_if_values_are_preserved():
    def adapt_values(array, dtype, quantization=None):
        result = arrays.adapt_array(
            np.array(array), TensorSpec("x", (1, 2), np.dtype(dtype), quantization)
        )
        return result.tolist(), result.dtype

    assert adapt_values([0.5, 2], "float32") == ([[0.5, 2]], "float32")
    assert adapt_values([[1, 2]], "int32") == ([[1, 2]], "int32")
    assert adapt_values([[1, 300]], "uint8") == ([[1, 300]], "int64")
    assert adapt_values([[1.5, 2]], "int32") == ([[1.5, 2]], "float64")
    assert adapt_values([[1.25, 999]], "int8", ulna.Quantization(0.5, 3)) == ([[5, 127]], "int8")


def test_pickled_array_is_rejected(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ulna.InputError, match="NumPy arrays"):
        arrays.read_arrays(tmp_path / "objects.npy")


def test_npz_accepts_any_array_name(tmp_path):
    arrays_by_name = {"file": PIXELS, "a/b:0": PIXELS[0]}
    arrays.write_arrays(tmp_path / "out.npz", arrays_by_name)
    np.testing.assert_equal(dict(np.load(tmp_path / "out.npz")), arrays_by_name)
