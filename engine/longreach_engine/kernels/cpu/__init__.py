"""The Numba backend for CPUs. GEMMs take bfloat16 and accumulate in float32, and all else is float32.

From the top down:

    backend, packed_linear, kv_cache, tasks    Python: the kernel interface, weight layout, planning
    linear, norm, kv_write, attention          the kernels
    quantized                                  all that is special to quantized weights
    gemm, packing, pages, rope, softmax        routines that the kernels call
    parallel, thread_pool, work_queues         parallel loops, their threads, work stealing
    vectors, instructions, compiler, memory    SIMD vectors in Numba, their LLVM IR, compiling, allocating
"""
