"""Builds small graphs and their CPU plans, without graph optimization or code generation."""

import numpy as np

from ulna.backends.cpu.compiler.driver import CpuCompiler
from ulna.backends.cpu.targets import registry
from ulna.ir.graph import Graph
from ulna.ir.nodes import Constant, Input
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.linear import Conv
from ulna.ops.window import Window

TARGET = registry.get_target("avx2")
"""Plans are for a fixed target, so that they do not depend on the host."""


def make_input(*shape, name="x"):
    return Input(name, TensorType(shape, FLOAT32))


def make_depthwise_conv(image):
    """Return a 3x3 depthwise convolution of `image` with one pixel of padding."""
    channel_count = image.shape[-1]
    weights = Constant(np.ones((channel_count, 3, 3, 1), FLOAT32))
    bias = Constant(np.zeros(channel_count, FLOAT32))
    window = Window.create((3, 3), pads=[(1, 1), (1, 1)])
    return Conv(window, channel_count)(image, weights, bias)


def make_padded_conv(image):
    """Return a 3x3 convolution of `image`, with a stride that rules out Winograd."""
    channel_count = image.shape[-1]
    weights = Constant(np.ones((8, 3, 3, channel_count), FLOAT32))
    window = Window.create((3, 3), (3, 3), pads=[(1, 1), (1, 1)])
    return Conv(window)(image, weights, Constant(np.zeros(8, FLOAT32)))


def build_plan(inputs, outputs, target=TARGET, threads=1, use_float16_storage=False):
    return CpuCompiler(target, threads, use_float16_storage).configure(Graph(inputs, outputs))


def list_kernel_names(plan):
    return [kernel.name for kernel in plan.schedule.kernels]
