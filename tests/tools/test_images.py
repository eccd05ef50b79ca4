"""Image decoding, resizing and normalization."""

import struct
import subprocess

import numpy as np
import pytest
from PIL import Image

import ulna
from tests.tools.inputs import PIXELS, read_input
from ulna.tools.io.preprocessing import ResizeMode

GRAY = np.repeat(PIXELS[..., :1], 3, axis=2)
PALETTED = Image.frombytes("P", (8, 6), bytes(range(48)))
PALETTED.putpalette(PIXELS.tobytes())


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "image.png")
    return tmp_path / "image.png"


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("opaque.png", Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        ("palette.png", PALETTED, PIXELS),
        ("palette.gif", PALETTED, PIXELS),
        ("cmyk.tiff", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ("gray.png", Image.fromarray(PIXELS[..., 0]), GRAY),
        ("gray with alpha.png", Image.fromarray(PIXELS[..., 0]).convert("LA"), GRAY),
        ("uint16.png", Image.fromarray(PIXELS[..., 0] * np.uint16(257)), GRAY),
        ("uint16.tiff", Image.fromarray((PIXELS[..., 0] * np.uint16(257)).astype(">u2")), GRAY),
        ("uint16.pgm", Image.fromarray(PIXELS[..., 0] * np.uint16(257)), GRAY),
        ("transparent.png", Image.new("RGBA", (8, 6), (9, 9, 9, 0)), np.full_like(PIXELS, 255)),
        ("bilevel.png", Image.new("1", (8, 6), 1), np.full_like(PIXELS, 255)),
    ],
)
def test_each_color_mode_converts_to_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_input(tmp_path / name)[0], expected)


def write_tiff(path, content, bit_count, sample_format=1, photometric=1):
    """Write an uncompressed 2x1 grayscale TIFF, in variants that Pillow cannot write."""
    tags = {256: 2, 257: 1, 258: bit_count, 262: photometric, 273: 8, 279: len(content)}
    tags[339] = sample_format
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI8sH", b"II", 42, 16, content, len(tags))
    path.write_bytes(header + entries + bytes(4))
    return path


@pytest.mark.parametrize(
    ("content", "bit_count", "photometric", "expected"),
    [
        (struct.pack("<HH", 200 * 257, 65535), 16, 1, [200, 255]),
        (struct.pack("<HH", 200 * 257, 65535), 16, 0, [55, 0]),
        (bytes.fromhex("800fff"), 12, 1, [128, 255]),
    ],
)
def test_unsigned_tiff_is_scaled(tmp_path, content, bit_count, photometric, expected):
    path = write_tiff(tmp_path / "image.tiff", content, bit_count, photometric=photometric)
    assert read_input(path, (1, 1, 2, 1)).ravel().tolist() == expected


@pytest.mark.parametrize("dtype", ["<i1", "<i2", "<i4", "<u4", "<f4"])
def test_tiff_without_a_defined_range_is_refused(tmp_path, dtype):
    values = np.array([100, 1], dtype)
    sample_format = 1 + "uif".index(values.dtype.kind)
    path = write_tiff(tmp_path / "image.tiff", values.tobytes(), 8 * values.itemsize, sample_format)
    with pytest.raises(ulna.InputError, match="no defined range"):
        read_input(path)


def test_16_bit_png_keeps_its_transparency(tmp_path):
    Image.fromarray(np.uint16([[514, 515]])).save(tmp_path / "image.png", transparency=515)
    assert read_input(tmp_path / "image.png", (1, 1, 2, 1)).ravel().tolist() == [2, 255]


@pytest.mark.parametrize("name", ["image.eps", "image.jpg"])
def test_eps_is_refused_without_starting_a_program(tmp_path, monkeypatch, name):
    commands = []
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: commands.append(command))
    Image.fromarray(PIXELS).save(tmp_path / name, "EPS")
    with pytest.raises(ulna.InputError, match="EPS may start an external program"):
        read_input(tmp_path / name)
    assert not commands


@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, -1)])
def test_exif_orientation_is_applied(tmp_path, orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(PIXELS, rotation_count)).save(tmp_path / "rotated.png", exif=exif)
    np.testing.assert_array_equal(read_input(tmp_path / "rotated.png")[0], PIXELS)


def test_image_layout_follows_input_shape(image_path):
    channels_first = PIXELS.transpose(2, 0, 1)
    np.testing.assert_array_equal(read_input(image_path, (None, 3, None, None)), [channels_first])
    np.testing.assert_array_equal(
        read_input(image_path, (2, 3, 6, 8), bgr=True), [channels_first[::-1]] * 2
    )
    np.testing.assert_array_equal(read_input(image_path, (6, 8, 3)), PIXELS)
    np.testing.assert_allclose(
        read_input(image_path, (1, 1, 6, 8))[0, 0], PIXELS @ [0.299, 0.587, 0.114], atol=0.6
    )
    with pytest.raises(ulna.InputError, match="not that of an image"):
        read_input(image_path, (1, 48))


def test_scale_presets_normalize_pixels(image_path):
    expected = {
        "0..1": PIXELS / 255,
        "-1..1": PIXELS / 255 * 2 - 1,
        "imagenet": (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    }
    for scale, values in expected.items():
        np.testing.assert_allclose(read_input(image_path, scale=scale)[0], values, atol=1e-6)


def test_pixels_are_quantized_for_integer_inputs(image_path):
    quantization = ulna.Quantization(0.02, -14)
    np.testing.assert_array_equal(
        read_input(image_path, dtype="uint8", quantization=ulna.Quantization(1), scale=None)[0],
        PIXELS,
    )
    signed = read_input(image_path, dtype="int8", quantization=quantization, scale=None)
    np.testing.assert_array_equal(signed[0], PIXELS.astype(int) - 128)
    scaled = read_input(image_path, dtype="int8", quantization=quantization, scale="0..1")
    np.testing.assert_allclose((scaled[0] + 14) * 0.02, PIXELS / 255, atol=0.0101)
    with pytest.raises(ulna.InputError, match="--scale"):
        read_input(image_path, dtype="int16", quantization=ulna.Quantization(0.01), scale=None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mean": (0.1, 0.2, 0.3), "std": (0.5,)}, (PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5),
        ({"mean": (127.5,), "std": (128,)}, (PIXELS - 127.5) / 128),
        ({"std": (255,)}, PIXELS / 255),
        ({"mean": (104, 117, 123), "bgr": True}, PIXELS[..., ::-1] - [104.0, 117, 123]),
        ({"mean": (0.5,), "std": (2,), "scale": "-1..1"}, (PIXELS / 127.5 - 1.5) / 2),
    ],
)
def test_mean_and_std_normalize_pixels(image_path, options, expected):
    actual = read_input(image_path, **({"scale": None} | options))
    np.testing.assert_allclose(actual[0], expected, atol=1e-5)


def test_mean_is_rejected_for_raw_integer_input(image_path):
    with pytest.raises(ulna.InputError, match="raw uint8 pixels"):
        read_input(image_path, dtype="uint8", mean=(128,))


@pytest.mark.parametrize(
    ("size", "crop_fraction", "expected"),
    [
        ((6, 4), None, PIXELS[:, 2:6]),
        ((2, 8), None, PIXELS[2:4]),
        ((2, 2), 1 / 3, PIXELS[2:4, 3:5]),
    ],
)
def test_crop_keeps_the_center(image_path, size, crop_fraction, expected):
    options = {"resize": ResizeMode.CROP, "crop_fraction": crop_fraction}
    np.testing.assert_array_equal(read_input(image_path, (1, *size, 3), **options)[0], expected)


@pytest.mark.parametrize("padding", [[(2, 2), (0, 0), (0, 0)], [(0, 0), (1, 2), (0, 0)]])
def test_letterbox_pads_both_sides(image_path, padding):
    expected = np.pad(PIXELS, padding, constant_values=114)
    actual = read_input(image_path, expected.shape, resize=ResizeMode.LETTERBOX)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("resize_mode", ResizeMode)
@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (333, 77)])
def test_any_aspect_ratio_is_resized(tmp_path, resize_mode, size):
    Image.new("L", size, 114).save(tmp_path / "image.png")
    actual = read_input(tmp_path / "image.png", (1, 1, 7, 9), resize=resize_mode)
    np.testing.assert_array_equal(actual, np.full((1, 1, 7, 9), 114, np.float32), strict=True)
