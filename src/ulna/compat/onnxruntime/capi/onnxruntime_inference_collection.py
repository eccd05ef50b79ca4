"""The classes that ONNX Runtime defines in Python."""

from ulna.compat.onnxruntime.binding import IOBinding
from ulna.compat.onnxruntime.devices import OrtDevice
from ulna.compat.onnxruntime.session import InferenceSession
from ulna.compat.onnxruntime.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue"]
