"""Weight formats: how the right operand of a GEMM is stored, and how its vectors are loaded."""
