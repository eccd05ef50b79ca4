"""Lowers `Quantize(op(Dequantize(x)))` to the integer arithmetic of `docs/numerics.md`."""
