"""Which page holds which prefix. Page ids only; the KV itself belongs to the kernels."""
