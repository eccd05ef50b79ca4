"""The fused embeddings and residual normalizations that ONNX Runtime's optimizer writes."""

from typing import Final

from ulna.formats.onnx.node_context import NodeContext, ReaderResult, ReaderTable
from ulna.formats.onnx.readers.elementwise import add_optional
from ulna.formats.onnx.readers.normalization import build_rms_norm, scale_and_shift
from ulna.ir.nodes import Constant
from ulna.ir.types import INT32
from ulna.ops import build
from ulna.ops.elementwise import Add
from ulna.ops.generators import Iota
from ulna.ops.indexing import Gather
from ulna.ops.movement import Broadcast
from ulna.ops.reduction import Reduce

_DEFAULT_EPSILON: Final = 1e-12


def read_skip_layer_norm(context: NodeContext) -> ReaderResult:
    x = add_optional(
        Add()(context.get_input(0), context.get_input(1)), context.get_optional_input(4)
    )
    normalized = build.standardize(x, [x.rank - 1], context.get_float("epsilon", _DEFAULT_EPSILON))
    y = scale_and_shift(normalized, context.get_input(2), context.get_optional_input(3))
    return [y, None, None, x]


def read_skip_rms_norm(context: NodeContext) -> ReaderResult:
    x = add_optional(
        Add()(context.get_input(0), context.get_input(1)), context.get_optional_input(3)
    )
    normalized = build_rms_norm(x, (x.rank - 1,), context.get_float("epsilon", _DEFAULT_EPSILON))
    return [scale_and_shift(normalized, context.get_input(2), None), None, None, x]


def read_embed_layer_norm(context: NodeContext) -> ReaderResult:
    context.ignore_attributes("mask_index_type")
    token_ids = context.get_input(0)
    position_ids = context.get_optional_input(8) or Iota(token_ids.shape[1])()
    token_embeddings = Gather(0)(context.get_input(2), token_ids)
    x = Add()(token_embeddings, Gather(0)(context.get_input(3), position_ids))
    if segment_ids := context.get_optional_input(1):
        x = Add()(x, Gather(0)(context.get_input(4), segment_ids))
    normalized = build.standardize(x, [2], context.get_float("epsilon", _DEFAULT_EPSILON))
    mask = context.get_optional_input(7) or Broadcast(token_ids.shape)(Constant(0, INT32))
    lengths = build.squeeze(Reduce("sum", (1,))(mask), [1])
    return [scale_and_shift(normalized, context.get_input(5), context.get_input(6)), lengths, x]


READERS: Final[ReaderTable] = {
    "com.microsoft::EmbedLayerNormalization": read_embed_layer_norm,
    "com.microsoft::SkipLayerNormalization": read_skip_layer_norm,
    "com.microsoft::SkipSimplifiedLayerNormalization": read_skip_rms_norm,
}
