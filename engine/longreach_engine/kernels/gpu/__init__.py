"""Triton kernels for NVIDIA GPUs, Ampere and later. They also run on a CPU, in Triton's interpreter.

Every kernel argument is either fixed by the model or read from device memory. So no batch causes a
recompile, and a CUDA graph can replay a launch on new data.

Triton's launcher takes the names `options`, `params` and `backend`, so no launched kernel's argument may.
"""
