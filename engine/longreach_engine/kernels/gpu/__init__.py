"""Triton kernels for NVIDIA GPUs, Ampere and later. They also run on a CPU, in Triton's interpreter.

Every number that a kernel takes is either fixed by the model or read from device memory, so that
no batch can cause a recompile, and a CUDA graph can replay the launch on new data.
"""
