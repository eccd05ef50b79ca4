"""Kernels, each of which emits the shaders that compute one fusion group."""
