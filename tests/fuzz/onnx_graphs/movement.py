"""Generators of ops that move data, and of arithmetic on shapes."""

import numpy as np
from onnx import numpy_helper

from tests.fuzz.onnx_graphs.arithmetic import add_cast_to, add_unary
from tests.fuzz.onnx_graphs.bounds import bound_exact, bound_metadata, bound_monotonic
from tests.fuzz.onnx_graphs.builder import make_static_dim, require

_INT64_MAX = np.iinfo(np.int64).max


def add_concat(builder, x):
    axis = builder.draw_axis(x)
    operands = [x]
    for _ in range(builder.draw_integer(1, 3)):
        dims = x.dims
        if builder.draw_flag(0.6):
            dims[axis] = builder.draw_dim(9)
        operand = builder.add_operand(dims, x.dtype)
        operand = add_unary(builder, operand) if builder.draw_flag(0.3) else operand
        operands.insert(builder.draw_integer(0, len(operands)), operand)
    return builder.add_node("Concat", operands, bound_monotonic, axis=axis)


def add_split(builder, x):
    axis = builder.draw_axis(x)
    count = builder.draw_integer(2, 3)
    if builder.draw_flag():
        return builder.add_node("Split", [x], bound_monotonic, count, axis=axis, num_outputs=count)
    sizes = builder.random.multinomial(x.get_static_size(axis), [1 / count] * count)
    operands = [x, builder.add_parameter(sizes)]
    return builder.add_node("Split", operands, bound_monotonic, count, axis=axis)


def add_slice(builder, x):
    axes = builder.draw_axes(x.rank)[:2]
    ranges = []
    for axis in axes:
        size = max(x.dims[axis])
        step = builder.choose([1, 1, 1, 2, 3, -1, -2])
        start = builder.choose([0, 0, 1, -2, size // 2, -size - 1])
        stop = builder.choose([_INT64_MAX, _INT64_MAX, -1, size, size // 2 + 1])
        ranges.append((start, stop, step) if step > 0 else (-1 - start, -1 - stop, step))
    starts, stops, steps = zip(*ranges, strict=True)
    parameters = map(builder.add_parameter, (starts, stops, axes, steps))
    return builder.add_node("Slice", [x, *parameters], bound_monotonic)


def add_transpose(builder, x):
    require(x.rank > 1)
    order = builder.random.permutation(x.rank).tolist()
    return builder.add_node("Transpose", [x], bound_monotonic, perm=order)


def add_reshape(builder, x):
    """Keep some leading axes, and factor the others again."""
    require(not x.is_ever_empty)
    kept_count = builder.draw_integer(0, x.rank)
    remaining = int(np.gcd.reduce([np.prod(v.shape[kept_count:], dtype=int) for v in x.values]))
    sizes = []
    for _ in range(builder.draw_integer(0, 3)):
        sizes.append(builder.choose([n for n in range(1, 34) if remaining % n == 0]))
        remaining //= sizes[-1]
    sizes.insert(builder.draw_integer(0, len(sizes)), -1)
    shape = builder.add_parameter([0] * kept_count + sizes)
    return builder.add_node("Reshape", [x, shape], bound_monotonic)


def add_flatten(builder, x):
    return builder.add_node("Flatten", [x], bound_monotonic, axis=builder.draw_integer(0, x.rank))


def add_unit_axis_change(builder, x):
    unit_axes = [axis for axis, dim in enumerate(x.dims) if dim == make_static_dim(1)]
    if unit_axes and builder.draw_flag():
        op_type, axis = "Squeeze", builder.choose(unit_axes)
    else:
        op_type, axis = "Unsqueeze", builder.draw_integer(-x.rank - 1, x.rank)
    return builder.add_node(op_type, [x, builder.add_parameter([axis])], bound_monotonic)


def add_gather(builder, x):
    axis = builder.draw_axis(x)
    size = min(x.dims[axis])
    require(size)
    op_type = builder.choose(["Gather", "Gather", "GatherElements"])
    if op_type == "Gather":
        dims = [builder.draw_dim(9) for _ in range(builder.draw_integer(0, 2))]
    else:
        dims = x.dims
        dims[axis] = builder.draw_dim(9)
    dtype = builder.choose([np.int32, np.int64])
    shapes = [[dim[call] for dim in dims] for call in range(len(x.values))]
    values = [np.asarray(builder.random.integers(-size, size, shape), dtype) for shape in shapes]
    is_constant = shapes[0] == shapes[1] and builder.draw_flag(0.7)
    indices = builder.add_constant(values[0]) if is_constant else builder.add_input_of(values)
    return builder.add_node(op_type, [x, indices], bound_monotonic, axis=axis)


def add_compress(builder, x):
    """The size of the result depends on the data."""
    axis = builder.draw_axis(x)
    condition = builder.add_input([x.dims[axis]], np.bool)
    return builder.add_node("Compress", [x, condition], bound_monotonic, axis=axis)


def add_masked_selection(builder, x):
    """Add `x[mask]` as PyTorch exports it."""
    mask = builder.add_operand(x.dims[: builder.draw_integer(1, x.rank)], np.bool)
    indices = builder.add_node("NonZero", [mask], bound_exact)
    indices = builder.add_node("Transpose", [indices], bound_exact)
    require(not x.is_ever_empty)
    return builder.add_node("GatherND", [x, indices], bound_monotonic)


def add_scatter(builder, x):
    require(x.rank and not x.is_ever_empty)
    size = min(x.dims[0])
    rows = builder.random.permutation(size)[: builder.draw_integer(1, size)]
    updates = builder.add_operand([make_static_dim(len(rows)), *x.dims[1:]], x.dtype)
    operands = [x, builder.add_parameter(rows[:, None]), updates]
    return builder.add_node("ScatterND", operands, bound_monotonic)


def add_pad(builder, x):
    require(x.rank)
    mode = builder.choose(["constant", "constant", "edge", "reflect", "wrap"])
    require(mode == "constant" or not x.is_ever_empty)
    amounts = [0, 0, 0, 1, 2, *([-1] if mode == "constant" else [])]
    pads = [min(builder.choose(amounts), max((min(dim) - 1), 0)) for dim in x.dims * 2]
    require(all(min(dim) + min(pad, 0) * 2 >= 0 for dim, pad in zip(x.dims * 2, pads, strict=True)))
    operands = [x, builder.add_parameter(pads)]
    if mode == "constant" and builder.draw_flag():
        operands.append(builder.add_parameter(builder.choose([0, 1, 7]), x.dtype))
    return builder.add_node("Pad", operands, bound_monotonic, mode=mode)


def add_tile(builder, x):
    repeats = builder.add_parameter([builder.choose([1, 1, 1, 2, 3]) for _ in x.dims])
    return builder.add_node("Tile", [x, repeats], bound_monotonic)


def add_expand(builder, x):
    if builder.draw_flag():
        shape = builder.add_node("Shape", [builder.add_broadcast_operand(x)], bound_metadata)
    else:
        sizes = [builder.choose([1, 2, 5]) if dim == make_static_dim(1) else 1 for dim in x.dims]
        shape = builder.add_parameter([2] * builder.draw_integer(0, 1) + sizes)
    return builder.add_node("Expand", [x, shape], bound_monotonic)


def add_block_rearrangement(builder, x):
    require(x.rank == 4)
    if builder.draw_flag():
        return builder.add_node("SpaceToDepth", [x], bound_monotonic, blocksize=2)
    mode = builder.choose(["DCR", "CRD"])
    return builder.add_node("DepthToSpace", [x], bound_monotonic, blocksize=2, mode=mode)


def add_triangle(builder, x):
    diagonal = builder.add_parameter(builder.draw_integer(-2, 2))
    upper = builder.draw_integer(0, 1)
    return builder.add_node("Trilu", [x, diagonal], bound_monotonic, upper=upper)


def add_size_of_axis(builder, x, axis):
    """Add the size of `axis` as a vector of one element."""
    if builder.draw_flag():
        start = axis % x.rank
        return builder.add_node("Shape", [x], bound_metadata, start=start, end=start + 1)
    shape = builder.add_node("Shape", [x], bound_metadata)
    return builder.add_node("Gather", [shape, builder.add_parameter([axis])], bound_exact)


def add_size_arithmetic(builder, size):
    if builder.draw_flag(0.3):
        ratio = builder.add_constant(builder.choose([0.5, 0.7, 1 / 3, 1.5]), np.float32)
        scaled = builder.add_node(
            "Mul", [add_cast_to(builder, size, np.float32), ratio], bound_exact
        )
        rounded = builder.add_node(builder.choose(["Ceil", "Floor"]), [scaled], bound_exact)
        return add_cast_to(builder, rounded, np.int64)
    op_type = builder.choose(["Add", "Div", "Max", "Min", "Mod", "Mul", "Sub"])
    operand = builder.add_parameter([builder.draw_integer(1, 3)])
    return builder.add_node(op_type, [size, operand], bound_exact)


def add_computed_reshape(builder, x):
    require(x.rank > 1)
    sizes = [add_size_of_axis(builder, x, axis) for axis in range(x.rank)]
    axis = builder.draw_integer(0, x.rank - 2)
    if builder.draw_flag():
        sizes[axis : axis + 2] = [builder.add_node("Mul", sizes[axis : axis + 2], bound_exact)]
    else:
        sizes[axis : axis + 2] = sizes[axis + 1], sizes[axis]
    shape = builder.add_node("Concat", sizes, bound_exact, axis=0)
    allow_zero = int(x.is_ever_empty or builder.draw_flag())
    return builder.add_node("Reshape", [x, shape], bound_monotonic, allowzero=allow_zero)


def add_computed_slice(builder, x):
    axis = builder.draw_axis(x)
    index = add_size_arithmetic(builder, add_size_of_axis(builder, x, axis))
    if builder.draw_flag():
        limits = [builder.add_parameter([0]), index]
    else:
        limits = [index, builder.add_parameter([_INT64_MAX])]
    return builder.add_node("Slice", [x, *limits, builder.add_parameter([axis])], bound_monotonic)


def add_tensor_from_shape(builder, x):
    """Combine `x` with a range or a fill that has the size of its last axis."""
    require(x.rank and x.dtype != np.bool)
    size = add_size_of_axis(builder, x, -1)
    if builder.draw_flag():
        value = numpy_helper.from_array(np.array([2], x.dtype))
        generated = builder.add_node("ConstantOfShape", [size], bound_exact, value=value)
    else:
        limit = builder.add_node("Squeeze", [size], bound_exact)
        operands = [builder.add_parameter(0), limit, builder.add_parameter(1)]
        generated = add_cast_to(builder, builder.add_node("Range", operands, bound_exact), x.dtype)
    return builder.add_node("Max", [x, generated], bound_monotonic)


GENERATORS = [
    *[add_concat, add_transpose] * 5,
    *[add_gather, add_pad, add_reshape, add_slice] * 3,
    *[add_computed_reshape, add_split, add_unit_axis_change] * 2,
    add_block_rearrangement,
    add_compress,
    add_computed_slice,
    add_expand,
    add_flatten,
    add_masked_selection,
    add_scatter,
    add_tensor_from_shape,
    add_tile,
    add_triangle,
]
