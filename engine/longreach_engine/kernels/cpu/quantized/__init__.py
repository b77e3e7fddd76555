"""Products with quantized weights, which stay at about their size in the file.

From the top down:

    packed, embedding    Python: packing a `QuantizedWeight` into panels, and reading rows back
    rows                 routines that the kernels call: rounding activations, and calling a panel's product
    product, reader      the LLVM IR of one format's product, and of decoding its codes and scales
    layout               the memory layout of weights and activations
    instructions, native dot products on each instruction set; compiling IR to a function pointer

Each format's product is a small function of its own, which the kernels call through a pointer. So Numba
compiles a kernel once for all formats, and only the formats that a model has are compiled at all.
"""
