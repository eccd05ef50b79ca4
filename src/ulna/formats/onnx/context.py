"""`ImportContext`: the state of importing one graph with its inlined branches and functions."""

from collections.abc import Callable, Hashable
from typing import Final, cast

import ml_dtypes
import numpy as np

from ulna.formats.deferred import ShapeDependencies
from ulna.formats.unsupported import UnsupportedFeatures
from ulna.ir.guards import NotStaticError, record_guards
from ulna.ir.nodes import Constant, Node
from ulna.ir.types import FLOAT16, FLOAT32, INT8, UINT8, Array, DType, OpaqueType
from ulna.ops.elementwise import Cast
from ulna.ops.folding import ConstantFolder

_INTEGER_COMPUTE_DTYPES: Final[dict[DType, DType]] = {
    np.dtype(ml_dtypes.int2): INT8,
    np.dtype(ml_dtypes.int4): INT8,
    np.dtype(ml_dtypes.uint2): UINT8,
    np.dtype(ml_dtypes.uint4): UINT8,
}
_USER_DEFINED_DTYPE: Final = 2
"""The value of `dtype.isbuiltin` for the types of `ml_dtypes`."""


def get_compute_dtype(stored_dtype: DType) -> DType:
    """Return the type to compute in. float16 and the `ml_dtypes` types are for storage only."""
    if stored_dtype.isbuiltin != _USER_DEFINED_DTYPE and stored_dtype != FLOAT16:
        return stored_dtype
    return _INTEGER_COMPUTE_DTYPES.get(stored_dtype, FLOAT32)


class ImportContext:
    """The caches and diagnostics that all nodes of one imported graph share."""

    def __init__(self) -> None:
        self.folder = ConstantFolder()
        self.condition_folder = ConstantFolder()
        """Also folds one-element inputs, at the cost of one specialization for each outcome."""
        self.unsupported_features = UnsupportedFeatures()
        self.shape_dependencies = ShapeDependencies()
        self.non_zero_by_mask: dict[Node, Node] = {}
        """One `NonZero` per mask, so that all selections by it share one symbolic length."""
        self._compute_values: dict[Node, Node] = {}
        self._shared_results: dict[Hashable, object] = {}

    def build_once[*Arguments, Result](
        self, build: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Return `build(*arguments)`. Layers that pass the same arguments share its nodes."""
        if (build, arguments) not in self._shared_results:
            self._shared_results[build, arguments] = build(*arguments)
        return cast("Result", self._shared_results[build, arguments])

    def get_constant(self, x: Node) -> Array | None:
        """Return the value of `x`, or `None` if it depends on the data or a dynamic dimension."""
        if isinstance(x, Constant):
            return x.value
        try:
            with record_guards({}):  # Without example values, no dimension can be specialized.
                if not self.folder.is_foldable(x):
                    return None
                return np.asarray(self.folder.fold_to_array(x))
        except NotStaticError:
            return None

    def to_compute_dtype(self, x: Node) -> Node:
        """Return `x` in its compute type. This undoes `to_stored_dtype` without rounding."""
        dtype = get_compute_dtype(x.dtype)
        if dtype == x.dtype or isinstance(x.type, OpaqueType):
            return x
        if x not in self._compute_values:
            self._compute_values[x] = Cast(dtype)(x)
        return self._compute_values[x]

    def to_stored_dtype(self, x: Node, stored_dtype: DType) -> Node:
        """Return `x` in the file's type. Readers bypass the cast, so only an output is rounded."""
        if x.dtype == stored_dtype or isinstance(x.type, OpaqueType):
            return x
        if x.dtype != get_compute_dtype(stored_dtype):
            return x
        stored = Cast(stored_dtype)(x)
        self._compute_values[stored] = x
        return stored

    def finalize_outputs(self, outputs: list[Node]) -> list[Node]:
        """Report all unsupported features, or return `outputs` with their shape dependencies."""
        self.unsupported_features.raise_if_any()
        return self.shape_dependencies.attach_to_outputs(outputs)
