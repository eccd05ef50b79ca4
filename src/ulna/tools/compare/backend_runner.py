"""Runs a model on one of Ulna's backends, with intermediate tensors overridden."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulna.ir.graph import substitute_nodes
from ulna.ir.nodes import Input, Node, Placeholder
from ulna.ir.source import Signature, Source
from ulna.ir.types import FLOAT32, Array, TensorSpec
from ulna.runtime.engine import Engine
from ulna.runtime.settings import BackendList
from ulna.tools.io.random_inputs import Feed


def run_with_overrides(
    backend_list: BackendList,
    source: Source,
    arguments: Sequence[Array],
    overrides: Feed,
    output_names: Sequence[str],
) -> Sequence[object]:
    """Compute `output_names`, with every consumer of a tensor in `overrides` reading that value.

    `arguments` are the model's inputs, followed by its state.
    """
    input_count = len(source.signature.inputs)
    inputs = arguments[:input_count]
    engine = Engine(_OverriddenSource(source, inputs, overrides, output_names), backend_list)
    return engine.run(*inputs, *overrides.values(), *arguments[input_count:])


@dataclass
class _OverriddenSource:
    """Wraps a source, and adds an input for each overridden tensor."""

    source: Source
    input_values: Sequence[Array]
    overrides: Feed
    output_names: Sequence[str]

    @cached_property
    def signature(self) -> Signature:
        signature = self.source.signature
        inputs = [
            TensorSpec(spec.name, value.shape, value.dtype)
            if isinstance(value, np.ndarray)
            else spec
            for spec, value in zip(signature.inputs, self.input_values, strict=True)
        ]
        inputs += [
            TensorSpec(name, array.shape, array.dtype) for name, array in self.overrides.items()
        ]
        outputs = [TensorSpec(name, (), FLOAT32, opaque=True) for name in self.output_names]
        return dataclasses.replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))

    def read(self, inputs: Sequence[Input], output_names: Sequence[str]) -> list[Node]:
        start = len(self.input_values)
        stop = start + len(self.overrides)
        source_inputs = [*inputs[:start], *inputs[stop:]]
        nodes = self.source.read(source_inputs, [*self.overrides, *output_names])
        replacements: dict[Node, Node] = {
            node: override
            for node, override in zip(nodes, inputs[start:stop], strict=False)
            if node.type == override.type and not isinstance(node.op, Placeholder)
        }
        # Only operands are replaced, so an overridden tensor is still computed as an output.
        outputs = nodes[len(self.overrides) :]
        operands = [operand for output in outputs for operand in output.inputs]
        rebuilt = substitute_nodes(operands, replacements)
        return [node.with_inputs(rebuilt[operand] for operand in node.inputs) for node in outputs]
