"""The options that determine how images and audio are converted to input tensors."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from ulna.errors import InputError


class Normalization(NamedTuple):
    """Maps a pixel in 0..255 to `(pixel - mean) / std`, with one value or one per RGB channel."""

    mean: Sequence[float]
    std: Sequence[float]


SCALES: Final[Mapping[str, Normalization]] = {
    "0..1": Normalization((0,), (255,)),
    "-1..1": Normalization((127.5,), (127.5,)),
    "0..255": Normalization((0,), (1,)),
    "imagenet": Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}


class ResizeMode(enum.StrEnum):
    """How an image is fitted to an input that has another aspect ratio."""

    STRETCH = enum.auto()
    CROP = enum.auto()
    LETTERBOX = enum.auto()


@dataclass(frozen=True)
class Preprocessing:
    """Each field is the value of the command-line option of the same name."""

    scale: str | None = None
    mean: tuple[float, ...] | None = None
    """Subtracted after `scale` is applied, in the channel order of the model's input."""
    std: tuple[float, ...] | None = None
    resize: ResizeMode = ResizeMode.STRETCH
    crop_fraction: float | None = None
    bgr: bool = False
    sample_rate: int | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and self.scale not in SCALES:
            raise InputError(f"--scale must be one of {', '.join(SCALES)}, not {self.scale!r}")
        if self.crop_fraction is not None:
            if self.resize != ResizeMode.CROP:
                raise InputError("--crop-fraction requires --resize crop")
            if not 0 < self.crop_fraction <= 1:
                raise InputError(f"--crop-fraction must be in (0, 1], not {self.crop_fraction}")
        if not all(map(math.isfinite, self.mean or ())):
            raise InputError(f"--mean must be finite, not {self.mean}")
        if not all(0 < value < math.inf for value in self.std or ()):
            raise InputError(f"--std must be positive and finite, not {self.std}")
        self.compute_normalization()

    def compute_normalization(self) -> Normalization | None:
        """Combine `scale`, `mean` and `std`. Return `None` if none of them is set."""
        if self.mean is None and self.std is None:
            return SCALES[self.scale] if self.scale else None
        if self.scale == "imagenet":
            raise InputError("--scale imagenet sets --mean and --std; use --scale 0..1 with them")
        mean = list(self.mean or (0.0,))
        std = list(self.std or (1.0,))
        if len({len(mean), len(std)} - {1}) > 1:
            raise InputError(f"--mean has {len(mean)} values, but --std has {len(std)}")
        (offset,), (divisor,) = SCALES[self.scale or _infer_scale(mean, std)]
        if self.bgr:
            mean[:3] = reversed(mean[:3])
            std[:3] = reversed(std[:3])
        return Normalization(
            mean=[offset + divisor * value for value in mean],
            std=[divisor * value for value in std],
        )


def _infer_scale(mean: Sequence[float], std: Sequence[float]) -> str:
    """Return the pixel range that `mean` and `std` are expressed in, if only one is plausible."""
    magnitudes = [abs(value) for value in mean if value != 0]
    magnitudes += [value for value in std if value != 1]
    if magnitudes and max(magnitudes) <= 1:
        return "0..1"
    if magnitudes and min(magnitudes) > 1:
        return "0..255"
    raise InputError(
        f"the pixel range of --mean {mean} and --std {std} is ambiguous\n"
        "  help: add --scale 0..1 or --scale 0..255"
    )
