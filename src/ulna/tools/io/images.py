"""Decodes an image file, and converts it to an input tensor."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from ulna.errors import InputError
from ulna.ir.types import FLOAT32, Array, TensorSpec
from ulna.tools.io.preprocessing import SCALES, Normalization, Preprocessing, ResizeMode

_MODE_BY_CHANNEL_COUNT: Final = {1: "L", 3: "RGB", 4: "RGBA"}
_EXTERNAL_FORMATS: Final = ("EPS", "IPTC")
"""Pillow decodes EPS by starting Ghostscript. An IPTC record may embed any format, EPS included."""
_UINT16_FORMATS: Final = ("JPEG2000", "PNG", "PPM")
"""Pillow scales grayscale pixels of over 8 bits in these formats to the range of uint16."""
_LETTERBOX_COLOR: Final = "rgb(114, 114, 114)"
"""The padding that the YOLO detectors are trained with."""


class ImageLayout(NamedTuple):
    """The layout of an image input. A dynamic height or width is `None`."""

    height: int | None
    width: int | None
    channel_count: int
    is_channels_first: bool
    batch_shape: tuple[int, ...]

    @staticmethod
    def from_spec(spec: TensorSpec) -> ImageLayout | None:
        """Return `None` if `spec.shape` is not that of an image."""
        dims = [dim if isinstance(dim, int) else None for dim in spec.shape]
        if len(dims) not in (3, 4) or 0 in dims:
            return None
        batch_shape = tuple(dim or 1 for dim in dims[:-3])
        match dims[-3:]:
            case [height, width, 1 | 3 | 4 as channel_count]:
                is_channels_first = False
            case [1 | 3 | 4 as channel_count, height, width]:
                is_channels_first = True
            case _:
                return None
        return ImageLayout(height, width, channel_count, is_channels_first, batch_shape)


class SourceRegion(NamedTuple):
    """The region that a resized image covers, in fractions of the source image's sides.

    The region of a letterboxed image extends beyond 0..1.
    """

    top: float
    left: float
    height: float
    width: float

    def map_box(self, box: Sequence[float]) -> list[float]:
        """Map top, left, bottom and right from fractions of the resized image to the source's."""
        mapped = np.reshape(box, (2, 2)) * (self.height, self.width) + (self.top, self.left)
        return [float(coordinate) for coordinate in mapped.clip(0, 1).flat]


def read_image(path: Path) -> Image.Image:
    """Decode to 8-bit grayscale, RGB or RGBA, and apply the EXIF orientation."""
    try:
        with Image.open(path) as file:
            if file.format in _EXTERNAL_FORMATS:  # So far, only the header has been parsed.
                raise InputError(
                    f"decoding {file.format} may start an external program\n"
                    "  help: convert it to PNG"
                )
            levels = _get_black_and_white_levels(file)
            image = ImageOps.exif_transpose(file)
            return _convert_color_mode(_scale_to_uint8(image, *levels) if levels else image)
    except UnidentifiedImageError:
        raise InputError(
            "the file is not an image in a supported format, "
            "and its suffix is not that of audio or an array"
        ) from None
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
    except Exception as error:  # Each of Pillow's decoders raises different exception types.
        raise InputError(str(error)) from error


def resize_image(
    image: Image.Image, layout: ImageLayout, preprocessing: Preprocessing
) -> tuple[Image.Image, SourceRegion | None]:
    """Convert `image` to the channels and size of `layout`. A stretched image has no region."""
    if image.mode == "RGBA" and layout.channel_count < 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert(_MODE_BY_CHANNEL_COUNT[layout.channel_count])
    width = layout.width or image.width
    height = layout.height or image.height
    match preprocessing.resize:
        case ResizeMode.STRETCH:
            return image.resize((width, height)), None
        case ResizeMode.CROP:
            return _crop_center(image, width, height, preprocessing.crop_fraction or 1)
        case ResizeMode.LETTERBOX:
            return _letterbox_image(image, width, height)


def to_input_tensor(
    image: Image.Image,
    layout: ImageLayout,
    normalization: Normalization = SCALES["0..255"],
    *,
    bgr: bool = False,
) -> Array:
    """Normalize the result of `resize_image` into a float32 tensor that has `layout`."""
    mean = np.asarray(normalization.mean, FLOAT32)
    std = np.asarray(normalization.std, FLOAT32)
    if not {mean.size, std.size} <= {1, layout.channel_count}:
        raise InputError(
            f"the normalization has {max(mean.size, std.size)} channels, "
            f"but the input has {layout.channel_count}"
        )
    values = (np.atleast_3d(np.asarray(image, FLOAT32)) - mean) / std
    if bgr and layout.channel_count > 1:
        values[..., :3] = values[..., 2::-1]
    if layout.is_channels_first:
        values = values.transpose(2, 0, 1)
    return np.ascontiguousarray(np.broadcast_to(values, (*layout.batch_shape, *values.shape)))


def _crop_center(
    image: Image.Image, width: int, height: int, crop_fraction: float
) -> tuple[Image.Image, SourceRegion]:
    """Resize `crop_fraction` of the largest centered region with the output's aspect ratio."""
    scale = max(width / image.width, height / image.height) / crop_fraction
    region_height = min(height / scale / image.height, 1)
    region_width = min(width / scale / image.width, 1)
    top = (1 - region_height) / 2
    left = (1 - region_width) / 2
    box = left * image.width, top * image.height, (1 - left) * image.width, (1 - top) * image.height
    region = SourceRegion(top, left, region_height, region_width)
    return image.resize((width, height), box=box), region


def _letterbox_image(
    image: Image.Image, width: int, height: int
) -> tuple[Image.Image, SourceRegion]:
    """Resize `image` to fit the output at its aspect ratio, and pad it evenly on both sides."""
    scale = min(width / image.width, height / image.height)
    content_width = max(round(image.width * scale), 1)
    content_height = max(round(image.height * scale), 1)
    left = (width - content_width) // 2
    top = (height - content_height) // 2
    padded = Image.new(image.mode, (width, height), _LETTERBOX_COLOR)
    padded.paste(image.resize((content_width, content_height)), (left, top))
    region = SourceRegion(
        top=-top / content_height,
        left=-left / content_width,
        height=height / content_height,
        width=width / content_width,
    )
    return padded, region


def _get_black_and_white_levels(image: Image.Image) -> tuple[int, int] | None:
    """Return the pixel values of black and white, or `None` if Pillow decodes to 8 bits."""
    tiff_tags = getattr(image, "tag_v2", {})
    is_unsigned = set(tiff_tags.get(Tag.SampleFormat, ())) <= {1}
    if is_unsigned and image.mode != "F" and not image.mode.startswith("I"):
        return None
    if image.format in _UINT16_FORMATS and image.mode != "F":
        return 0, 65535
    if tiff_tags and is_unsigned and image.mode.startswith("I;16"):
        maximum = 2 ** tiff_tags[Tag.BitsPerSample][0] - 1
        is_white_zero = tiff_tags.get(Tag.PhotometricInterpretation) == 0
        return (maximum, 0) if is_white_zero else (0, maximum)
    raise InputError(
        "the pixels are floats, signed integers or 32-bit integers, which have no defined range\n"
        "  help: scale them as the model expects, and save them as .npy"
    )


def _scale_to_uint8(image: Image.Image, black: int, white: int) -> Image.Image:
    """Scale grayscale pixels of over 8 bits, which Pillow's `convert` would clip."""
    values = np.asarray(image, FLOAT32)
    scaled = Image.fromarray(np.rint((values - black) / (white - black) * 255).astype(np.uint8))
    if (transparent_value := image.info.get("transparency")) is not None:
        scaled.putalpha(Image.fromarray(values != transparent_value))
    return scaled


def _convert_color_mode(image: Image.Image) -> Image.Image:
    """Convert `image` to the mode L, RGB or RGBA."""
    if image.mode == "CMYK" and (icc_profile := image.info.get("icc_profile")):
        return _convert_cmyk_to_srgb(image, icc_profile)
    if image.has_transparency_data:
        return image.convert("RGBA")
    return image if image.mode == "L" else image.convert("RGB")


def _convert_cmyk_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Apply `icc_profile`, without which Pillow's CMYK conversion oversaturates colors."""
    from PIL import ImageCms

    try:
        srgb_profile = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(icc_profile), srgb_profile, outputMode="RGB"
        )
        return converted or image
    except ImageCms.PyCMSError:  # Some programs keep the profile of the RGB original.
        return image.convert("RGB")
