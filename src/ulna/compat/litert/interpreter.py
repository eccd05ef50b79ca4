"""LiteRT's `Interpreter` and `SignatureRunner`."""

import os
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NoReturn

import numpy as np

from ulna.compat.errors import CompatTypeError, CompatValueError
from ulna.compat.litert.context import ModelContext
from ulna.compat.litert.delegates import Delegate, load_delegate
from ulna.compat.litert.model_info import SignatureInfo, TensorDetails
from ulna.compat.litert.subgraph import Subgraph, create_subgraphs
from ulna.ir.types import INT64, Array

__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]


class OpResolverType(Enum):
    """Has no effect, because Ulna's kernels match its reference implementation."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class SignatureRunner:
    """Runs one signature on keyword arguments, and resizes its inputs to their shapes."""

    def __init__(self, subgraph: Subgraph, signature: SignatureInfo) -> None:
        self._subgraph = subgraph
        self._inputs = dict(sorted(signature.inputs.items()))
        self._outputs = dict(sorted(signature.outputs.items()))

    def __call__(self, /, **arrays: Any) -> dict[str, Array]:
        subgraph = self._subgraph
        if arrays.keys() != self._inputs.keys():
            raise CompatValueError(
                f"the signature takes the inputs {list(self._inputs)}, but got {list(arrays)}"
            )
        for name, array in arrays.items():
            subgraph.resize_input(self._inputs[name], np.shape(array))
        subgraph.allocate_tensors()
        for name, array in arrays.items():
            subgraph.set_tensor(self._inputs[name], array)
        subgraph.invoke()
        return {name: subgraph.get_tensor(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, TensorDetails]:
        return self._get_details(self._inputs)

    def get_output_details(self) -> dict[str, TensorDetails]:
        return self._get_details(self._outputs)

    def _get_details(self, indices: Mapping[str, int]) -> dict[str, TensorDetails]:
        return {name: self._subgraph.get_tensor_details(index) for name, index in indices.items()}


class Interpreter:
    """The constructor reads the file, and `allocate_tensors` compiles it."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        **experimental_options: bool,
    ) -> None:
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise CompatValueError("exactly one of model_path and model_content is required")
        for name in experimental_options:
            if not name.startswith("experimental_"):
                raise CompatTypeError(f"Interpreter has no parameter {name!r}")
        load_options = {"threads": 1 if num_threads is None else num_threads}
        for delegate in experimental_delegates or ():
            if not isinstance(delegate, Delegate):
                raise CompatValueError(f"{delegate!r} is not a result of Ulna's load_delegate")
            load_options |= delegate.settings
        context = ModelContext.from_source(source, load_options, CompatValueError)
        self.__info = context.info
        self.__subgraphs = create_subgraphs(context)
        self.__primary = self.__subgraphs[0]

    def allocate_tensors(self) -> None:
        self.__primary.allocate_tensors()

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        sizes = np.array(tensor_size, INT64)
        if sizes.ndim != 1:
            raise CompatValueError(f"tensor_size must be a list of sizes, not {tensor_size!r}")
        self.__primary.resize_input(input_index, tuple(sizes.tolist()), strict=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self.__primary.set_tensor(tensor_index, value)

    def invoke(self) -> None:
        self.__primary.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """Return a copy. The first read of an intermediate tensor compiles a specialization."""
        subgraph = self.__get_subgraph(subgraph_index) if subgraph_index else self.__primary
        return subgraph.get_tensor(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """Return a function that returns a view of the tensor, which is valid until a resize."""
        return lambda: self.__primary.get_view(tensor_index)

    def reset_all_variables(self) -> None:
        self.__primary.reset_variables()

    def get_input_details(self) -> list[TensorDetails]:
        return list(map(self.__primary.get_tensor_details, self.__info.subgraphs[0].inputs))

    def get_output_details(self) -> list[TensorDetails]:
        return list(map(self.__primary.get_tensor_details, self.__info.subgraphs[0].outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[TensorDetails]:
        subgraph = self.__get_subgraph(subgraph_index)
        tensor_count = len(self.__info.subgraphs[subgraph_index].tensors)
        return list(map(subgraph.get_tensor_details, range(tensor_count)))

    def num_subgraphs(self) -> int:
        return len(self.__subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in sorted(self.__info.signatures.items())
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """`signature_key` is optional if the file has exactly one signature."""
        signatures = self.__info.signatures
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        if signature_key not in signatures:
            raise CompatValueError(
                f"signature_key must be one of {sorted(signatures)}, not {signature_key!r}"
            )
        signature = signatures[signature_key]
        return SignatureRunner(self.__subgraphs[signature.subgraph_index], signature)

    def __get_subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self.__subgraphs):
            raise CompatValueError(
                f"subgraph_index is {index}, but the file has {len(self.__subgraphs)} subgraphs"
            )
        return self.__subgraphs[index]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"Ulna's compatibility layer for LiteRT does not support {name}")
