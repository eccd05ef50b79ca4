"""ONNX Runtime's Python API, implemented on Ulna: `import ulna.compat.onnxruntime as ort`."""

from typing import NoReturn

from ulna.compat.onnxruntime import capi
from ulna.compat.onnxruntime.binding import IOBinding, SessionIOBinding
from ulna.compat.onnxruntime.devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtMemoryInfo,
    OrtMemType,
)
from ulna.compat.onnxruntime.environment import (
    API_VERSION,
    create_and_register_allocator,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from ulna.compat.onnxruntime.model_info import ModelMetadata, NodeArg
from ulna.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ulna.compat.onnxruntime.session import InferenceSession
from ulna.compat.onnxruntime.values import OrtValue

__version__ = API_VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "capi",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"Ulna's compatibility layer for onnxruntime does not support {name}")
