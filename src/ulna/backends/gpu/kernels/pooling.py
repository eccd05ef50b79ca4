"""Maximum and average pooling."""

from ulna.backends.gpu.kernels.context import KernelContext, KernelLabel
from ulna.backends.gpu.kernels.images import Image
from ulna.backends.gpu.kernels.reduction import Reducer
from ulna.codegen.wgsl.builder import Variable
from ulna.ir.dims import multiply_dims
from ulna.ir.types import INT32
from ulna.ops.pooling import MaxPool, Pool


def emit_pooling(context: KernelContext) -> KernelLabel:
    """Each invocation pools one output `vec4`. Padding does not count toward an average."""
    pool = context.node.op
    assert isinstance(pool, Pool)
    source = context.ensure_uniform_rows(context.get_operand(0))
    output = context.output
    with context.emit_shader() as builder:
        image = Image(builder, source, pool.window)
        reduction = "max" if isinstance(pool, MaxPool) else "mean"
        reducer = Reducer(builder, reduction, source.dtype, multiply_dims(image.clipped_kernel))
        row_index, vec4_index = builder.emit_launch(output.row_count, output.vec4_count)
        batch, y, x = builder.unravel_index(row_index, *output.shape[:-1])
        pixel_count = Variable(builder.make_constant(0, INT32, 1))
        for offset in image.emit_clipped_tap_loop((y, x)):
            pixel = image.locate_pixel(batch, (y, x), offset)
            reducer.accumulate(pixel.row.load_vec4(vec4_index), pixel.is_inside)
            previous_count = pixel_count.load()
            increment = pixel.mask_padding(builder.make_constant(1, INT32, 1))
            pixel_count.store(previous_count + increment)
        result = reducer.compute_result(pixel_count.load().call("max", 1))
        context.store_result(builder, row_index, vec4_index, result, builder.is_active)
    return KernelLabel("pooling")
