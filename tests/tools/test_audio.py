"""Audio decoding and resampling."""

import wave

import numpy as np
import pytest
import soundfile

import ulna
from tests.tools.inputs import read_input
from ulna.tools.io import audio


def make_tone(rate, frequency=440):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(rate // 10) / rate)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_stereo_audio_of_any_bit_depth_is_downmixed(tmp_path, width):
    left = np.rint(make_tone(8000) * 2.0 ** (8 * width - 1)).astype("<i4") + 128 * (width == 1)
    right = np.full_like(left, 128 * (width == 1))
    with wave.open(str(tmp_path / "audio.wav"), "wb") as writer:
        writer.setparams((2, width, 8000, 0, "NONE", ""))
        writer.writeframes(
            np.stack([left, right], 1).view(np.uint8).reshape(-1, 4)[:, :width].tobytes()
        )
    np.testing.assert_allclose(
        audio.read_audio(tmp_path / "audio.wav"), make_tone(8000) / 2, atol=0.004
    )


def test_resampling_removes_frequencies_above_nyquist(tmp_path):
    soundfile.write(
        tmp_path / "audio.wav", make_tone(44100) + make_tone(44100, 12000), 44100, "FLOAT"
    )
    actual = audio.read_audio(tmp_path / "audio.wav", 16000)
    assert actual.shape == (1600,)
    np.testing.assert_allclose(actual[200:-200], make_tone(16000)[200:-200], atol=1e-5)


def test_resampling_does_not_wrap_around(tmp_path):
    soundfile.write(tmp_path / "audio.wav", np.repeat([0, 0.5], 4410), 44100, "FLOAT")
    np.testing.assert_allclose(audio.read_audio(tmp_path / "audio.wav", 16000)[:1000], 0, atol=1e-6)


@pytest.mark.parametrize("file_rate", [1, 2**30])
def test_extreme_resampling_ratio_is_refused(tmp_path, file_rate):
    soundfile.write(tmp_path / "audio.wav", np.zeros(20), file_rate)
    with pytest.raises(ulna.InputError, match=f"from {file_rate} Hz to 16000 Hz"):
        audio.read_audio(tmp_path / "audio.wav", 16000)


def test_audio_requires_a_sample_rate(tmp_path):
    soundfile.write(tmp_path / "audio.wav", make_tone(44100), 44100)
    with pytest.raises(ulna.InputError, match="--sample-rate"):
        read_input(tmp_path / "audio.wav", (1, None))
    assert read_input(tmp_path / "audio.wav", (1, None), sample_rate=16000).shape == (1, 1600)


@pytest.mark.parametrize(
    ("suffix", "container", "codec"),
    [
        (".opus", "OGG", "OPUS"),
        (".oga", "OGG", "VORBIS"),
        (".aifc", "AIFF", "FLOAT"),
        (".au", "AU", "PCM_16"),
        (".caf", "CAF", "PCM_16"),
    ],
)
def test_audio_formats(tmp_path, suffix, container, codec):
    path = tmp_path / f"audio{suffix}"
    soundfile.write(path, make_tone(48000), 48000, codec, format=container)
    (actual,) = read_input(path, (1, None), sample_rate=16000)
    np.testing.assert_allclose(actual[200:-200], make_tone(16000)[200:-200], atol=0.05)


def test_audio_is_truncated_or_padded_to_static_length(tmp_path):
    soundfile.write(path := tmp_path / "audio.wav", [0.25, 0.5, -0.5], 8000)
    assert read_input(path, (1, 2), sample_rate=8000).tolist() == [[0.25, 0.5]]
    assert read_input(path, (4, 1), sample_rate=8000).tolist() == [[0.25], [0.5], [-0.5], [0]]
    assert read_input(path, (None, None), "int16", sample_rate=8000).tolist() == [
        [8192, 16384, -16384]
    ]
    with pytest.raises(ulna.InputError, match="not that of a waveform"):
        read_input(path, (1, 49, 10))
