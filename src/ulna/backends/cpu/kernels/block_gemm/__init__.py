"""The GEMM of float activations and block-quantized weights."""
