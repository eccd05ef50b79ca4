"""Derives the graph of one generation step from an exported decoder.

The step graph has the decoder's inputs with a batch of 1. It returns the logits of the last
position, and then each cache with the new rows written. A cache keeps its shape, so that it is
updated in place and consecutive steps share one binding.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Final

from ulna.compiler.pipeline import Compilation
from ulna.errors import UnsupportedError
from ulna.formats.onnx.dependencies import get_subgraphs, get_used_names
from ulna.formats.onnx.source import OnnxSource
from ulna.generation.layout import (
    ATTENTION_MASK,
    CACHE_PREFIX,
    LAYOUT_KEY,
    POSITION_IDS,
    ROPE_CONTEXT_LENGTH,
    TOKEN_IDS,
    USE_CACHE_BRANCH,
    CacheLayout,
)
from ulna.generation.positions import subtract_padding
from ulna.ir.dims import Dim
from ulna.ir.graph import sort_topologically
from ulna.ir.guards import record_guards, require_equal
from ulna.ir.nodes import Input, Node
from ulna.ir.source import Signature, Source
from ulna.ir.types import FLOAT16, FLOAT32, TensorSpec
from ulna.ops import build
from ulna.ops.block_quantization import BlockDense
from ulna.ops.cache_update import CacheUpdate
from ulna.ops.elementwise import Cast, Elementwise
from ulna.ops.generators import DimValues
from ulna.ops.linear import Dense
from ulna.ops.movement import Concat, Slice

_LOGITS: Final = "logits"
_PRESENT_PREFIX: Final = "present."
_TOKEN_COUNT: Final = "token_count"
_CAPACITY: Final = "capacity"
_EXAMPLE_SIZES: Final = {_TOKEN_COUNT: 16, _CAPACITY: 64}
_LENGTH_AXIS: Final = 2


class StepSource:
    """The step graph of the ONNX decoder `source`."""

    def __init__(self, source: Source, key_head_count: int | None, head_size: int | None) -> None:
        if not isinstance(source, OnnxSource):
            raise UnsupportedError("text generation requires an ONNX model")
        self._source = source
        self._key_head_count = key_head_count
        self._head_size = head_size
        self._specs = {spec.name: spec for spec in source.signature.inputs}
        self._cache_names = [name for name in self._specs if name.startswith(CACHE_PREFIX)]
        self._output_names = [_LOGITS]
        for name in self._cache_names:
            self._output_names.append(_PRESENT_PREFIX + name.removeprefix(CACHE_PREFIX))
        self._layout = CacheLayout.EXACT  # The selection may import the graph in this layout.
        self._layout = self._select_layout()

    @property
    def signature(self) -> Signature:
        outputs = {spec.name: spec for spec in self._source.signature.outputs}
        missing_names = [name for name in self._output_names if name not in outputs]
        if missing_names or TOKEN_IDS not in self._specs:
            name = missing_names[0] if missing_names else TOKEN_IDS
            raise UnsupportedError(f"the model is not a text decoder: it has no tensor {name!r}")
        return Signature(
            inputs=tuple(map(self._convert_input_spec, self._specs.values())),
            outputs=tuple(outputs[name] for name in self._output_names),
            metadata={**self._source.signature.metadata, LAYOUT_KEY: self._layout.value},
            example_sizes=_EXAMPLE_SIZES,
        )

    def read(self, inputs: Sequence[Input], output_names: Sequence[str]) -> Sequence[Node]:
        if self._layout is CacheLayout.LEFT_ALIGNED:
            logits, *presents = map(_remove_cast, self._source.read(inputs, output_names))
        else:
            logits, *presents = self._read_with_concatenation(inputs, output_names)
        if logits.rank != 3:
            raise UnsupportedError(f"the logits must have rank 3, but are {logits.type}")
        return [build.cast(_select_last_position(logits), FLOAT32), *presents]

    def _select_layout(self) -> CacheLayout:
        nodes = list(self._source.model.graph.node)
        for node in nodes:  # The list grows by the nodes of each subgraph.
            nodes += [child for graph in get_subgraphs(node) for child in graph.node]
        if not self._cache_names:
            return CacheLayout.EXACT
        if any(node.op_type == "GroupQueryAttention" for node in nodes):
            return CacheLayout.LEFT_ALIGNED
        value_readers = (node for node in nodes if node.op_type not in ("Shape", "If"))
        used_names = {name for node in value_readers for name in get_used_names(node)}
        used_names &= self._specs.keys()
        if ATTENTION_MASK not in used_names:
            return CacheLayout.EXACT
        if POSITION_IDS in self._specs:
            return CacheLayout.RIGHT_ALIGNED if POSITION_IDS in used_names else CacheLayout.EXACT
        graph, _ = Compilation(self, self.signature, self._output_names).import_generic()
        with record_guards({}):
            supports_padding = _subtract_padding(graph.outputs, graph.inputs) is not None
        return CacheLayout.RIGHT_ALIGNED if supports_padding else CacheLayout.EXACT

    def _convert_input_spec(self, spec: TensorSpec) -> TensorSpec:
        # A merged export's decoder with a cache is traced for one token, and may lack causal masks.
        takes_one_token = USE_CACHE_BRANCH in self._specs or self._specs[TOKEN_IDS].shape[1:] == (
            1,
        )
        token_count = 1 if takes_one_token else _TOKEN_COUNT
        shapes = {
            TOKEN_IDS: (1, token_count),
            POSITION_IDS: (1, token_count),
            ATTENTION_MASK: (1, _CAPACITY if self._cache_names else token_count),
            USE_CACHE_BRANCH: (1,),
            ROPE_CONTEXT_LENGTH: (),
        }
        if spec.name in shapes and len(spec.shape) == len(shapes[spec.name]):
            return dataclasses.replace(spec, shape=shapes[spec.name])
        if spec.name in self._cache_names and len(spec.shape) == 4:
            _, head_count, length, head_size = spec.shape
            head_count = head_count if isinstance(head_count, int) else self._key_head_count
            head_size = head_size if isinstance(head_size, int) else self._head_size
            if head_count and head_size and not isinstance(length, int):
                dtype = FLOAT32 if spec.dtype == FLOAT16 else spec.dtype
                return TensorSpec(spec.name, (1, head_count, _CAPACITY, head_size), dtype)
        raise UnsupportedError(
            f"text generation cannot provide the input {spec.name!r} of shape {list(spec.shape)}"
        )

    def _read_with_concatenation(
        self, inputs: Sequence[Input], output_names: Sequence[str]
    ) -> list[Node]:
        """Import a decoder that appends to its past rows, which are all but a cache's last."""
        token_count = next(x.shape[1] for x in inputs if x.name == TOKEN_IDS)
        pasts = {
            x: Input(x.name, x.type.with_axis(_LENGTH_AXIS, x.shape[_LENGTH_AXIS] - token_count))
            for x in inputs
            if x.name in self._cache_names
        }
        outputs = self._source.read([pasts.get(x, x) for x in inputs], output_names)
        caches: dict[Node, Node] = {past: cache for cache, past in pasts.items()}
        logits, *presents = map(_remove_cast, _update_caches_in_place(outputs, caches))
        for cache, present in zip(pasts, presents, strict=True):
            message = f"the updated cache {present.type} does not fit {cache.name!r}"
            require_equal(present.type.size, cache.type.size, message)
        outputs = [logits, *presents]
        if self._layout is CacheLayout.EXACT or POSITION_IDS in self._specs:
            return outputs
        padded_outputs = _subtract_padding(outputs, inputs)
        if padded_outputs is None:
            raise UnsupportedError("the model's positions depend on the length of its cache")
        return padded_outputs


def _subtract_padding(outputs: Sequence[Node], inputs: Sequence[Input]) -> list[Node] | None:
    inputs_by_name = {x.name: x for x in inputs}
    return subtract_padding(outputs, inputs_by_name[TOKEN_IDS], inputs_by_name[ATTENTION_MASK])


def _update_caches_in_place(outputs: Sequence[Node], caches: Mapping[Node, Node]) -> list[Node]:
    """concat(past, rows)  ->  cache_update(cache, rows), where `caches` maps `past` to `cache`."""
    replacements = {
        past: Slice(_LENGTH_AXIS, 0, past.shape[_LENGTH_AXIS])(cache)
        for past, cache in caches.items()
    }
    for node in sort_topologically(outputs, skip=caches.__contains__):
        operands = [replacements[operand] for operand in node.inputs]
        match node:
            case Node(Concat(axis), [past, _]) if axis == _LENGTH_AXIS and past in caches:
                position = DimValues((past.shape[axis],))()
                update = CacheUpdate(node.shape[axis])(caches[past], operands[1], position)
                update.source_locations = node.source_locations
                replacements[node] = update
            case _:
                replacements[node] = node.with_inputs(operands)
    return [replacements[output] for output in outputs]


def _remove_cast(x: Node) -> Node:
    """Return an output before its conversion to the file's type, which may be float16."""
    return x.inputs[0] if isinstance(x.op, Cast) and x.inputs[0].dtype == FLOAT32 else x


def _select_last_position(x: Node) -> Node:
    """Return `x[:, -1:]`, so that the last dense layer before `x` computes only that position."""
    if x.rank != 3 or x.shape[1] == 1:
        return x
    if isinstance(x.op, Dense | BlockDense):
        rows, *weights = x.inputs
        return x.with_inputs([_slice_last_position(rows), *weights])
    varying_operands = [y for y in x.inputs if y.rank > 1 and y.shape[-2] != 1]
    if isinstance(x.op, Elementwise) and [y.shape for y in varying_operands] == [x.shape]:
        return x.with_inputs(map(_select_last_position, x.inputs))
    return _slice_last_position(x)


def _slice_last_position(x: Node) -> Node:
    last_position: Dim = x.shape[1] - 1
    return Slice(1, last_position, 1)(x)
