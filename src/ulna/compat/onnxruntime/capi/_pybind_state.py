"""An alias of `onnxruntime_pybind11_state`, as in ONNX Runtime."""

from ulna.compat.onnxruntime.capi.onnxruntime_pybind11_state import *
