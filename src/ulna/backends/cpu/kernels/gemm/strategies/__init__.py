"""GEMM strategies: the algorithms that the one GEMM kernel selects among."""
