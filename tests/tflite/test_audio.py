"""Compares TensorFlow's custom operators for audio features with LiteRT's."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ulna
from tests.tflite import make
from tests.tflite.make import Input, make_op
from tests.tflite.oracle import assert_matches_litert
from tests.tflite.tensors import draw_uniform

MFCC_OPTIONS = {
    "lower_frequency_limit": 20,
    "upper_frequency_limit": 4000,
    "filterbank_channel_count": 40,
    "dct_coefficient_count": 13,
}


def make_spectrogram(samples, window_size, stride, *, is_squared=True):
    options = {"window_size": window_size, "stride": stride, "magnitude_squared": is_squared}
    return make_op("AudioSpectrogram", samples, custom=bytes(flexbuffers.Dumps(options)))


def make_mfcc(spectrogram, sample_rate, **options):
    encoded_options = bytes(flexbuffers.Dumps(MFCC_OPTIONS | options))
    return make_op("Mfcc", spectrogram, sample_rate, custom=encoded_options)


@pytest.mark.parametrize(
    ("window_size", "stride", "is_squared"), [(20, 7, True), (16, 16, False), (5, 9, True)]
)
def test_spectrogram_matches_litert(window_size, stride, is_squared):
    samples = Input(draw_uniform(100, 2), dynamic_axes=[0])
    calls = [[draw_uniform(length, 2)] for length in (100, window_size, window_size - 1)]
    spectrogram = make_spectrogram(samples, window_size, stride, is_squared=is_squared)
    assert_matches_litert(spectrogram, calls=calls)


@pytest.mark.parametrize(
    ("sample_rate", "options"),
    [
        (make.Constant([16000]), {}),
        (Input(np.int32([8000])), {"lower_frequency_limit": 300.5, "dct_coefficient_count": 40}),
    ],
)
def test_mfcc_matches_litert(sample_rate, options):
    samples = draw_uniform(1600, 2)
    samples[:600] = 0  # The first frame is silent.
    spectrogram = make_spectrogram(Input(samples), window_size=480, stride=160)
    assert_matches_litert(make_mfcc(spectrogram, sample_rate, **options))


@pytest.mark.parametrize(
    ("sample_rate", "options", "message"),
    [
        (16000, {"dct_coefficient_count": 41}, "dct_coefficient_count is 41"),
        (16000, {"lower_frequency_limit": 5000}, "increasing"),
        (16000, {"filterbank_channel_count": "40"}, "must be a number"),
        (4000, {}, "half of the sample rate"),
        (0, {}, "must be positive"),
    ],
)
def test_invalid_mfcc_parameters_are_rejected(sample_rate, options, message):
    spectrogram = Input(np.ones((1, 2, 65), np.float32))
    content = make.make_file(make_mfcc(spectrogram, [sample_rate], **options))
    with pytest.raises(ulna.UlnaError, match=message):
        ulna.load(content)(spectrogram.value)
