"""The classes and functions that ONNX Runtime defines in C++."""

from ulna.compat.onnxruntime.binding import *
from ulna.compat.onnxruntime.devices import *
from ulna.compat.onnxruntime.environment import *
from ulna.compat.onnxruntime.errors import *
from ulna.compat.onnxruntime.model_info import *
from ulna.compat.onnxruntime.options import *
from ulna.compat.onnxruntime.values import *
