"""Kernels with a sliding window: depthwise convolution, pooling and Winograd convolution."""
