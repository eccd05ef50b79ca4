"""The short-time Fourier transform of audio front ends."""

from typing import Final

from ulna.errors import ShapeError
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.ir.dims import Dim
from ulna.ir.guards import require_at_least, specialize_dim
from ulna.ir.nodes import Node
from ulna.ops import build
from ulna.ops.elementwise import Add, Mul
from ulna.ops.indexing import Gather
from ulna.ops.movement import Concat, Slice
from ulna.ops.spectral import RealFourier


def read_stft(context: NodeContext) -> Node:
    signal = context.get_input(0)
    window = context.get_optional_input(2)
    is_onesided = context.get_bool("onesided", default=True)
    # The standard requires a last axis of 1 for real samples, but PyTorch's exporter omits it.
    component_count = specialize_dim(signal.shape[2]) if signal.rank == 3 else 1
    if signal.rank not in (2, 3) or component_count not in (1, 2):
        raise ShapeError(f"signal is {signal.type}, but must be [batch, length, 1 or 2]")
    batch, length, *_ = signal.shape
    context.expected_shape = [batch, None, None, 2]
    (step,) = context.get_dims(1)
    (frame_length,) = context.get_dims(3) or (window.shape if window else [length])
    require_at_least(step, 1, f"frame_step is {step}, but must be positive")
    require_at_least(
        length, frame_length, f"frame_length {frame_length} exceeds the signal length {length}"
    )
    frames_shape = (length - frame_length) // step + 1, frame_length
    starts = Mul()(build.make_axis_indices(frames_shape, 0), build.make_dim_value(step))
    indices = Add()(starts, build.make_axis_indices(frames_shape, 1))

    def transform_component(component: Node) -> Node:
        x = Gather(1)(build.reshape(component, batch, length), indices)
        spectrum = RealFourier()(Mul()(x, window) if window else x)
        return spectrum if is_onesided else _append_negative_frequencies(spectrum, frame_length)

    if component_count == 1:
        return transform_component(signal)
    real, imaginary = map(transform_component, build.split(signal, 2, [1, 1]))
    # F(a + ib) = F(a) + i F(b), and multiplying by i maps (x, y) to (-y, x).
    rotated = Mul()(Slice(3, 1, 2, -1)(imaginary), build.make_constant_like(imaginary, [-1, 1]))
    return Add()(real, rotated)


def _append_negative_frequencies(spectrum: Node, frame_length: Dim) -> Node:
    """For a real signal, bin `frame_length - k` is the complex conjugate of bin `k`."""
    count = (frame_length - 1) // 2
    mirrored = Slice(2, count, count, -1)(spectrum)
    return Concat(2)(spectrum, Mul()(mirrored, build.make_constant_like(spectrum, [1, -1])))


READERS: Final[ReaderTable] = {"STFT": read_stft}
