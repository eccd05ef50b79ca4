"""Builders of LLVM IR and WGSL, in which kernels are written."""
