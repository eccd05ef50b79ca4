"""The reader of each op, in one module per op family."""

from typing import Final

from ulna.formats.onnx.node_context import ReaderTable
from ulna.formats.onnx.readers import (
    attention,
    block_quantized,
    casts,
    columns,
    convolution,
    einsum,
    elementwise,
    fourier,
    fused,
    generators,
    group_query_attention,
    indexing,
    integer_linear,
    matmul,
    microsoft_attention,
    ml,
    movement,
    normalization,
    pooling,
    qlinear,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    rotary,
    sampling,
    sequences,
    spectral,
    strings,
    transformer,
)

READERS: Final[ReaderTable] = {
    **attention.READERS,
    **block_quantized.READERS,
    **casts.READERS,
    **columns.READERS,
    **convolution.READERS,
    **einsum.READERS,
    **elementwise.READERS,
    **fourier.READERS,
    **fused.READERS,
    **generators.READERS,
    **group_query_attention.READERS,
    **indexing.READERS,
    **integer_linear.READERS,
    **matmul.READERS,
    **microsoft_attention.READERS,
    **ml.READERS,
    **movement.READERS,
    **normalization.READERS,
    **pooling.READERS,
    **qlinear.READERS,
    **quantization.READERS,
    **random.READERS,
    **recurrent.READERS,
    **reduction.READERS,
    **resize.READERS,
    **rotary.READERS,
    **sampling.READERS,
    **sequences.READERS,
    **spectral.READERS,
    **strings.READERS,
    **transformer.READERS,
}

READER_CONDITIONS: Final = {"Attention": attention.is_fusible}
"""A node that fails the condition of its op is imported as the standard's function instead."""

_SEQUENCE_OPS: Final = frozenset(sequences.READERS) - {"SplitToSequence"}
OPAQUE_OPERAND_OPS: Final = _SEQUENCE_OPS.union(random.READERS, ml.maps.MAP_CONSUMERS)
"""The ops whose readers accept opaque operands. All others require operands of known rank."""
