"""Numba kernels for CPUs: bfloat16 products, float32 sums."""
