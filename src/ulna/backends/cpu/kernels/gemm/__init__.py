"""The GEMM kernel, which computes convolutions, dense layers and matrix products."""
