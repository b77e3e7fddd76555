"""The gated delta rule and Mamba-2, as `kernels/recurrence.py` defines them.

    projected  [rows][q, k, v, z, a, b]    in the model's dtype
    qkv        [rows][q, k, v]             after the convolution, in the model's dtype
    mixed      [rows][heads][value size]   q @ S, in float32
    out        [rows][heads][value size]   after the gate and the norm

The kernels read and write states where they lie in the pool's pages, so no step gathers or copies one.
"""
