"""Provides the specializations of a `.ulna` file, and explains why none accepts an input."""

import time
from collections.abc import Sequence
from typing import Final, NoReturn

import numpy as np

from ulna.backends.protocol import PortableBackend
from ulna.compiler.specialization import Specialization, infer_dim_bindings, is_guard_bound
from ulna.errors import BackendError, InputError, UnsupportedError
from ulna.ir.dims import DimEvaluator
from ulna.ir.source import Signature
from ulna.runtime.compiled_file import CompiledFile
from ulna.runtime.container import FileMapping
from ulna.runtime.origin import OutputNames
from ulna.runtime.settings import BackendList

_SHAPE_HELP: Final = "help: if the model supports them, pass these shapes to 'ulna compile --shape'"


class PrecompiledSpecializer:
    """Has the interface of `Specializer`, but never compiles.

    A subgraph's instance has no specializations, because its engine receives them from its parent.
    """

    def __init__(self, file: CompiledFile, backend_list: BackendList, depth: int) -> None:
        self.signature = Signature((), ())
        self.specializations: Sequence[Specialization] = ()
        self.mappings: list[FileMapping] = []
        self.load_seconds: dict[str, float] = {}
        self._name = file.name
        self._is_subgraph = depth > 0
        if self._is_subgraph:
            return
        backends = [item for item in backend_list.backends if isinstance(item, PortableBackend)]
        if not backends:
            raise BackendError("a compiled model runs only on the cpu backend")
        start = time.perf_counter()
        self.signature, self.specializations = file.load_model(backends[0])
        self.load_seconds["cache"] = time.perf_counter() - start
        if file.container.mapping is not None:
            self.mappings.append(file.container.mapping)

    def open_source(self) -> NoReturn:
        raise UnsupportedError(
            f"{self._name} is a compiled model, which has no graph\n"
            "  help: use the .onnx or .tflite file"
        )

    def specialize(
        self, values: Sequence[object] | None, output_names: OutputNames
    ) -> Specialization:
        """Return a specialization for `values`, or the most general one if they are `None`."""
        if output_names is not None:
            available_names = [spec.name for spec in self.signature.outputs]
            raise InputError(
                f"{self._name} was compiled for the outputs {available_names}, and cannot compute"
                f" {[name for name in output_names if name not in available_names]}"
            )
        if values is None:
            return self._find_generic()
        for specialization in self.specializations:
            if specialization.match_inputs(values) is not None:
                return specialization
        shapes = ", ".join(str(value.shape) for value in values if isinstance(value, np.ndarray))
        subject = "a branch or loop with operands" if self._is_subgraph else "inputs"
        details = "".join(
            f"  {_describe_mismatch(specialization, values)}\n"
            for specialization in self.specializations
        )
        raise InputError(
            f"{self._name} was not compiled for {subject} of shape {shapes}\n"
            f"{details}  {_SHAPE_HELP}"
        )

    def _find_generic(self) -> Specialization:
        """Return the last specialization whose static dimensions agree with the signature's."""
        specs = self.signature.inputs
        for specialization in reversed(self.specializations):
            if all(
                spec.opaque or are_shapes_compatible(spec.shape, input_type.shape)
                for spec, input_type in zip(specs, specialization.inputs, strict=False)
            ):
                return specialization
        shapes = ", ".join(str(spec.shape) for spec in specs)
        raise InputError(f"it was not compiled for inputs of shape {shapes}\n  {_SHAPE_HELP}")


def are_shapes_compatible(left: Sequence[object], right: Sequence[object]) -> bool:
    return len(left) == len(right) and all(
        left_dim == right_dim
        for left_dim, right_dim in zip(left, right, strict=True)
        if isinstance(left_dim, int) and isinstance(right_dim, int)
    )


def _describe_mismatch(specialization: Specialization, values: Sequence[object]) -> str:
    """Name the input types of `specialization`, and the first guard that `values` fail."""
    description = f"it has code for {', '.join(map(str, specialization.inputs))}"
    dim_bindings = infer_dim_bindings(specialization.inputs, values)
    if dim_bindings is not None:
        evaluator = DimEvaluator(dim_bindings)
        for guard in specialization.guards:
            if is_guard_bound(guard, dim_bindings) and not guard.is_satisfied(evaluator):
                return f"{description}, but {guard.message}"
    return description
