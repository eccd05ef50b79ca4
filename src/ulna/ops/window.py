"""The sliding window that convolution and pooling share."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from ulna._limits import limits
from ulna.errors import ShapeError
from ulna.ir.dims import Dim, Shape, ceil_div, get_size_hint, maximum, require_static
from ulna.ir.guards import require_at_least
from ulna.ir.types import Array

_MAX_SMALL_SPAN: Final = 32


@dataclass(frozen=True)
class Window:
    """Each field has one entry per spatial axis. A pad is `(before, after)`."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Dim, Dim], ...]

    def __post_init__(self) -> None:
        if not len(self.kernel) == len(self.strides) == len(self.dilations) == len(self.pads) > 0:
            raise ShapeError(f"{self} does not have one entry for each axis")
        if not all(0 < n < 1 << 31 for n in (*self.kernel, *self.strides, *self.dilations)):
            raise ShapeError(f"{self} needs a positive kernel, stride and dilation")
        if any(isinstance(pad, int) and pad < 0 for pair in self.pads for pad in pair):
            raise ShapeError(f"{self} has a negative pad")

    @staticmethod
    def create(
        kernel: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[tuple[Dim, Dim]] | None = None,
    ) -> Window:
        """Return a window. Strides and dilations default to 1, and pads to 0."""
        ones = (1,) * len(kernel)
        return Window(
            kernel=tuple(kernel),
            strides=tuple(strides or ones),
            dilations=tuple(dilations or ones),
            pads=tuple(pads or ((0, 0),) * len(kernel)),
        )

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of the dilated kernel along each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(pair != (0, 0) for pair in self.pads)

    @property
    def is_pointwise(self) -> bool:
        return set(self.kernel + self.strides) == {1} and not self.is_padded

    def with_pads(self, pads: Sequence[tuple[Dim, Dim]]) -> Window:
        return dataclasses.replace(self, pads=tuple(pads))

    def with_same_padding(self, sizes: Shape, *, odd_first: bool = False) -> Window:
        """Pad each axis so that its output size is `ceil(size / stride)`.

        If the padding is odd, the larger pad is at the end, or at the start if `odd_first`.
        """
        self._validate_rank(sizes)
        pads = []
        for size, stride, span in zip(sizes, self.strides, self.spans, strict=True):
            padding = maximum((ceil_div(size, stride) - 1) * stride + span - size, 0)
            smaller_pad = padding // 2
            larger_pad = padding - smaller_pad
            pads.append((larger_pad, smaller_pad) if odd_first else (smaller_pad, larger_pad))
        return self.with_pads(pads)

    def compute_output_size(self, sizes: Shape) -> Shape:
        """Return the spatial output sizes for an image with the spatial `sizes`."""
        self._validate_rank(sizes)
        result = []
        axes = zip(sizes, self.strides, self.spans, self.pads, strict=True)
        for size, stride, span, (before, after) in axes:
            padded = size + before + after
            message = f"a window of {span} does not fit a size of {size}, padded to {padded}"
            require_at_least(padded, span, message)
            require_at_least(size, 1, f"the image is empty: its size is {list(sizes)}")
            result.append((padded - span) // stride + 1)
        return tuple(result)

    def select_axis(self, axis: int) -> Window:
        """Return the 1-D window along one spatial axis."""
        return Window(
            (self.kernel[axis],), (self.strides[axis],), (self.dilations[axis],), (self.pads[axis],)
        )

    def exceeds_image(self, sizes: Shape) -> bool:
        """Return whether some span exceeds both `_MAX_SMALL_SPAN` and the image's size hint."""
        axes = zip(self.spans, sizes, strict=True)
        return any(span > max(get_size_hint(size), _MAX_SMALL_SPAN) for span, size in axes)

    def find_valid_taps(self, axis: int, size: int) -> tuple[Array, Array]:
        """For each output along `axis`, return its first input index and its count of inputs.

        Taps in the padding are not counted. The first index is meaningless where the count is 0.
        """
        (output_count,) = require_static(self.select_axis(axis).compute_output_size((size,)))
        before, _ = require_static(self.pads[axis])
        dilation = self.dilations[axis]
        origins = np.arange(output_count) * self.strides[axis] - before
        first_taps = np.maximum(-(origins // dilation), 0)
        end_taps = np.minimum(-((origins - size) // dilation), self.kernel[axis])
        return origins + first_taps * dilation, np.maximum(end_taps - first_taps, 0)

    def find_overlap(
        self, tap: Sequence[int], image_sizes: Sequence[int], output_sizes: Sequence[int]
    ) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Return the index of the outputs whose `tap` is inside the image, and of those inputs."""
        output_index = [slice(None)]
        image_index = [slice(None)]
        for axis, stride in enumerate(self.strides):
            offset = tap[axis] * self.dilations[axis] - require_static(self.pads[axis])[0]
            first = max(-(offset // stride), 0)
            end = min(-((offset - image_sizes[axis]) // stride), output_sizes[axis])
            count = max(end - first, 0)
            start = offset + first * stride
            output_index.append(slice(first, first + count))
            image_index.append(slice(start, start + count * stride, stride))
        return tuple(output_index), tuple(image_index)

    def extract_taps(self, image: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yield each kernel position, with the pixel that it reads for every output.

        Padding reads as 0. The padded image is never allocated, since its size is unbounded.
        """
        sizes = require_static(self.compute_output_size(image.shape[1:-1]))
        shape = len(image), *sizes, image.shape[-1]
        limits.enforce("memory", math.prod(shape) * image.itemsize, "a window tap's size in bytes")
        for tap in np.ndindex(*self.kernel):
            output_index, image_index = self.find_overlap(tap, image.shape[1:-1], sizes)
            pixels = image[image_index]
            if pixels.shape != shape:
                pixels = np.zeros(shape, image.dtype)
                pixels[output_index] = image[image_index]
            yield tap, pixels

    def _validate_rank(self, sizes: Shape) -> None:
        if len(sizes) != len(self.kernel):
            raise ShapeError(f"a {len(self.kernel)}-D window cannot slide over {len(sizes)} axes")
