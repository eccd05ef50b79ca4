"""Builds a random graph node by node, and evaluates each node in ONNX Runtime as it is added.

That gives each tensor's shape, value and error bound, and rejects the nodes that are not valid.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from tests.onnx import make

CALL_COUNT = 2
MAX_RANK = 6
MAX_ELEMENT_COUNT = 100_000
MAX_FLOAT_MAGNITUDE = 1e17
"""The square of such a value is finite. The engines may order overflowing terms differently."""
MAX_INTEGER_MAGNITUDE = 2**24
_SIZES = (1, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33)
_SENTINELS = (-9999, -1e9, 65535, 1e12)
ORACLE_ERRORS = (
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.InvalidGraph,
    onnxruntime_errors.NotImplemented,
    onnxruntime_errors.RuntimeException,
)


class RejectedNodeError(Exception):
    """The node is not valid for its operands, or its result cannot be compared."""


def require(condition):
    if not condition:
        raise RejectedNodeError


@dataclass(eq=False)
class Tensor:
    """For each call: its value, and an elementwise bound on a correct engine's error."""

    name: str
    values: list
    errors: list
    is_parameter: bool = False
    """Whether it configures an op, so that no rounding error applies to it."""

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def rank(self):
        return self.values[0].ndim

    @property
    def dims(self):
        """For each axis, its size in each call."""
        return list(zip(*(value.shape for value in self.values), strict=True))

    @property
    def is_float(self):
        return self.dtype.kind == "f"

    @property
    def is_exact(self):
        return not any(error.any() for error in self.errors)

    @property
    def is_ever_empty(self):
        return any(value.size == 0 for value in self.values)

    def get_static_size(self, axis):
        require(len(set(self.dims[axis])) == 1)
        return self.dims[axis][0]


def make_static_dim(size):
    return (size,) * CALL_COUNT


def create_session(content):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(content, options)


_get_cached_session = lru_cache(256)(create_session)


@dataclass
class Operator:
    """An op with its attributes. Calling it runs ONNX Runtime, and returns a list of results."""

    op_type: str
    attributes: dict
    output_count: int

    def __call__(self, *arrays):
        names = ["" if x is None else f"x{index}" for index, x in enumerate(arrays)]
        feed = {name: np.array(x, order="C") for name, x in zip(names, arrays, strict=True) if name}
        outputs = [f"y{index}" for index in range(self.output_count)]
        node = helper.make_node(self.op_type, names, outputs, **self.attributes)
        model = make.make_model(
            [node], {name: make.DynamicInput(x, None) for name, x in feed.items()}, outputs
        )
        try:
            return _get_cached_session(model.content).run(None, feed)
        except ORACLE_ERRORS as error:
            raise RejectedNodeError from error


class GraphBuilder:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dynamic_probability = self.choose([0, 0.3, 0.6])
        self.empty_probability = self.choose([0, 0, 0, 0, 0.15])
        self.nodes = []
        self.initializers = []
        self.inputs = []
        """Pairs of a tensor and its declared shape."""
        self.operands = []
        """The tensors that later generators may read."""

    # Random choices

    def choose(self, options):
        require(len(options))
        return options[self.random.integers(len(options))]

    def draw_flag(self, probability=0.5):
        return bool(self.random.random() < probability)

    def draw_integer(self, minimum, maximum):
        require(minimum <= maximum)
        return int(self.random.integers(minimum, maximum, endpoint=True))

    def draw_axis(self, x):
        return self.draw_integer(-x.rank, x.rank - 1)

    def draw_axes(self, rank):
        """Draw one or more distinct axes in any order, some of them negative."""
        axes = self.random.permutation(rank)[: self.draw_integer(1, rank)].tolist()
        return [axis - rank * self.draw_flag(0.3) for axis in axes]

    def draw_dim(self, max_size=33, may_be_dynamic=True):
        options = [size for size in _SIZES if size <= max_size]
        sizes = tuple(
            0 if self.draw_flag(self.empty_probability) else self.choose(options)
            for _ in range(CALL_COUNT)
        )
        is_dynamic = may_be_dynamic and self.draw_flag(self.dynamic_probability)
        return sizes if is_dynamic else make_static_dim(sizes[0])

    def draw_array(self, shape, dtype, has_outliers=True):
        require(np.prod(shape) <= MAX_ELEMENT_COUNT)
        if np.dtype(dtype).kind != "f":
            minimum, maximum = {"b": (0, 1), "u": (0, 255), "i": (-100, 100)}[np.dtype(dtype).kind]
            return np.asarray(self.random.integers(minimum, maximum + 1, shape)).astype(dtype)
        array = np.asarray(self.random.standard_normal(shape), dtype)
        if self.draw_flag(0.15):
            array = np.asarray(np.rint(array * 4) / 2)  # Ties and repeated values.
        if self.draw_flag(0.4):
            array[self._draw_mask(shape, self.choose([0.3, 0.9]))] = 0
        if has_outliers and self.draw_flag(0.25):
            array[self._draw_mask(shape, 0.05)] *= 10 ** self.draw_integer(2, 7)
        if has_outliers and self.draw_flag(0.15):
            array[self._draw_mask(shape, 0.1)] = self.choose(_SENTINELS)
        return array

    def _draw_mask(self, shape, density):
        """Select single elements, or whole channels, rows or pixels."""
        mask_shape = [size if self.draw_flag(0.7) else 1 for size in shape]
        return np.broadcast_to(self.random.random(mask_shape) < density, shape)

    def choose_operand(self):
        return self.operands[-1] if self.draw_flag(0.7) else self.choose(self.operands)

    # Tensors

    def add_first_input(self):
        rank = self.choose([0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 5, 5, 6])
        max_sizes = {4: [3, 33, 17, 17], 5: [3, 6, 6, 9, 9], 6: [4] * 6}.get(rank, [17] * 2 + [33])
        dims = [self.draw_dim(size) for size in max_sizes[len(max_sizes) - rank :]]
        dtype = self.choose([np.float32] * 20 + [np.int32, np.int64, np.uint8, np.int8, np.bool])
        self.publish(self.add_input(dims, dtype))

    def add_image_input(self):
        """Add an input that is large enough for the fast convolution algorithms to be selected."""
        dims = [self.draw_dim(2), make_static_dim(self.choose([8, 16, 24, 32, 40]))]
        for _ in range(2):
            dims.append(tuple(size + 9 for size in self.draw_dim(17)))
        self.publish(self.add_input(dims, np.float32))

    def add_input(self, dims, dtype):
        shapes = [tuple(dim[call] for dim in dims) for call in range(CALL_COUNT)]
        return self.add_input_of([self.draw_array(shape, dtype) for shape in shapes])

    def add_input_of(self, values):
        x = Tensor(f"input{len(self.inputs)}", values, [np.zeros(v.shape) for v in values])
        declared_shape = []
        for axis, dim in enumerate(x.dims):
            if len(set(dim)) == 1 and not self.draw_flag(self.dynamic_probability / 4):
                declared_shape.append(dim[0])
            else:
                shared_name = "size_" + "_".join(map(str, dim))
                declared_shape.append(self.choose([shared_name, f"{x.name}_axis{axis}", None]))
        self.inputs.append((x, declared_shape))
        return x

    def add_constant(self, value, dtype=None, is_parameter=False):
        value = np.asarray(value, dtype)
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return Tensor(
            name, [value] * CALL_COUNT, [np.zeros(value.shape)] * CALL_COUNT, is_parameter
        )

    def add_parameter(self, value, dtype=np.int64):
        return self.add_constant(value, dtype, is_parameter=True)

    def add_weights(self, shape, dtype=np.float32):
        return self.add_constant(self.draw_array(shape, dtype, has_outliers=self.draw_flag(0.2)))

    def add_operand(self, dims, dtype):
        """Return an earlier tensor, a new constant or a new input with these `dims`."""
        matches = [x for x in self.operands if x.dims == dims and x.dtype == dtype]
        if matches and self.draw_flag(0.6):
            return self.choose(matches)
        if all(len(set(dim)) == 1 for dim in dims) and self.draw_flag(0.6):
            return self.add_weights([dim[0] for dim in dims], dtype)
        return self.add_input(dims, dtype)

    def add_broadcast_operand(self, x, dtype=None):
        dims = x.dims
        if self.draw_flag(0.6):
            dims = [make_static_dim(1) if self.draw_flag() else dim for dim in dims]
            dims = dims[self.draw_integer(0, x.rank) * self.draw_flag() :]
        elif self.draw_flag(0.3):
            dims = [self.draw_dim(5) if dim == make_static_dim(1) else dim for dim in dims]
        return self.add_operand(dims, dtype or x.dtype)

    # Nodes

    def add_node(self, op_type, operands, bound_errors, output_count=1, **attributes):
        """Add a node, and return its result, or a list if `output_count` is more than 1.

        `bound_errors` is one of the rules in `bounds.py`.
        """
        operator = Operator(op_type, attributes, output_count)
        outputs = [Tensor(f"t{len(self.nodes)}_{index}", [], []) for index in range(output_count)]
        for call in range(CALL_COUNT):
            values = [x and x.values[call] for x in operands]
            errors = [x.errors[call] if x and not x.is_parameter else None for x in operands]
            results = operator(*values)
            require(all(map(_is_comparable, results)))
            with np.errstate(all="ignore"):
                bounds = bound_errors(operator, values, errors, results)
            for output, result, bound in zip(outputs, results, bounds, strict=True):
                require(np.all(bound <= MAX_FLOAT_MAGNITUDE))
                output.values.append(result)
                output.errors.append(np.broadcast_to(bound, result.shape))
        require(all(len({value.ndim for value in x.values}) == 1 for x in outputs))
        input_names = [x.name if x else "" for x in operands]
        output_names = [x.name for x in outputs]
        self.nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return outputs if output_count > 1 else outputs[0]

    def publish(self, results):
        """Offer a tensor, or a list of them, to later generators."""
        for x in results if isinstance(results, list) else [results]:
            require(x.is_float or x.is_exact)
            self.operands.append(x)

    @contextmanager
    def open_transaction(self):
        """Undo all additions in the `with` block if it raises `RejectedNodeError`."""
        collections = self.nodes, self.initializers, self.inputs, self.operands
        lengths = list(map(len, collections))
        try:
            yield
        except RejectedNodeError:
            for collection, length in zip(collections, lengths, strict=True):
                del collection[length:]
            raise

    # The file

    def choose_outputs(self):
        consumed_names = {name for node in self.nodes for name in node.input}
        return [x for x in self.operands if x.name not in consumed_names or self.draw_flag(0.15)]

    def get_feeds(self):
        return [{x.name: x.values[call] for x, _ in self.inputs} for call in range(CALL_COUNT)]

    def serialize(self, outputs):
        inputs = {x.name: make.DynamicInput(x.values[0], shape) for x, shape in self.inputs}
        model = make.make_proto(self.nodes, inputs, [x.name for x in outputs])
        model.graph.initializer.extend(self.initializers)
        return model.SerializeToString()


def _is_comparable(result):
    limit = MAX_FLOAT_MAGNITUDE if result.dtype.kind == "f" else MAX_INTEGER_MAGNITUDE
    is_small = result.ndim <= MAX_RANK and result.size <= MAX_ELEMENT_COUNT
    return is_small and np.all(np.abs(result.astype(np.float64)) <= limit)
