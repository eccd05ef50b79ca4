"""Random number generators, and dropout."""

from functools import partial
from typing import Final

from ulna.errors import ModelError
from ulna.formats.onnx.context import get_compute_dtype
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.generators import read_dtype
from ulna.ir.nodes import Constant, Node, unpack_tuple
from ulna.ir.types import FLOAT32, INT32, INT64
from ulna.ops import build
from ulna.ops.movement import Broadcast
from ulna.ops.random import Bernoulli, Dropout, Multinomial, RandomSample, RandomStream


def _create_stream(context: NodeContext) -> RandomStream:
    if not context.has_attribute("seed"):
        return RandomStream(None)
    seed = (
        context.get_int("seed") if context.op_type == "Dropout" else int(context.get_float("seed"))
    )
    return RandomStream(seed)


def read_random_sample(context: NodeContext) -> Node:
    """Read `RandomNormal`, `RandomUniform`, or the `Like` form of either."""
    templates = [context.get_input(0)] if context.op_type.endswith("Like") else []
    dtype = read_dtype(context, context.get_stored_dtype(0) if templates else FLOAT32)
    if get_compute_dtype(dtype).kind != "f":
        raise ModelError(f"dtype must be a floating-point type, but is {dtype}")
    shape = () if templates else tuple(context.get_ints("shape"))
    create_op = partial(RandomSample, _create_stream(context), dtype=dtype, shape=shape)
    if "Normal" in context.op_type:
        mean = context.get_float("mean", 0)
        return create_op("normal", mean, context.get_float("scale", 1))(*templates)
    low = context.get_float("low", 0)
    high = context.get_float("high", 1)
    return create_op("uniform", low, high - low)(*templates)


def read_bernoulli(context: NodeContext) -> Node:
    """The standard's function body is not used: it yields 1 with probability `1 - p`."""
    dtype = read_dtype(context, context.get_stored_dtype(0))
    if dtype.hasobject:
        raise ModelError("dtype must be a numeric type, but is string")
    return Bernoulli(_create_stream(context), dtype)(context.get_input(0))


def read_multinomial(context: NodeContext) -> Node:
    dtype = read_dtype(context, INT32)
    if dtype not in (INT32, INT64):
        raise ModelError(f"dtype must be int32 or int64, but is {dtype}")
    sample_count = context.get_int("sample_size", 1)
    return Multinomial(_create_stream(context), sample_count, dtype)(context.get_input(0))


def read_dropout(context: NodeContext) -> list[Node]:
    context.ignore_attributes("ratio", "seed")
    x = context.get_input(0)
    training_mode = context.get_optional_input(2) or Constant(False)
    is_training = context.get_constant(training_mode)
    if is_training is not None and not is_training.any() and not context.has_opaque_operand:
        mask_value = Constant(True) if context.opset >= 10 else build.make_constant_like(x, 1)
        return [x, Broadcast(x.shape)(mask_value)]
    ratio = context.get_optional_input(1) or Constant(0.5, FLOAT32)
    y, mask = unpack_tuple(Dropout(_create_stream(context))(x, ratio, training_mode))
    return [y, mask if context.opset >= 10 else build.cast(mask, x.dtype)]


READERS: Final[ReaderTable] = {
    "Bernoulli": read_bernoulli,
    "Dropout": read_dropout,
    "Multinomial": read_multinomial,
    "RandomNormal": read_random_sample,
    "RandomNormalLike": read_random_sample,
    "RandomUniform": read_random_sample,
    "RandomUniformLike": read_random_sample,
}
