"""The LLVM IR builder in which cpu kernels are written, and its compilation to object code."""
