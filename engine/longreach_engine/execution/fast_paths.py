"""The GPU backend's optional fast paths. With any of them off, a plainer path does the same work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FastPaths:
    """Every rank of an engine must have the same ones."""

    graphs: bool = True  # CUDA graphs for steps of decodes. The next three need them.
    mixed_graphs: bool = True  # also for small steps with prefill chunks
    tensor_parallel_graphs: bool = True  # also on several ranks, where they capture NCCL's all-reduces
    async_scheduling: bool = True
    dependent_launch: bool = True  # each kernel starts while the one before it ends, on Hopper and later
    cascade_attention: bool = True
    attention_libraries: bool = True  # cuDNN and FlashAttention
    skinny_gemm: bool = True  # fused Triton kernels for the linear layers of small steps, in place of cuBLAS
    native_8bit: bool = True  # W8A8 GEMMs for quantized weights, in the steps too large for those
    pinned_pages: bool = True  # pinned host memory for the pages that are offloaded


ALL_FAST_PATHS = FastPaths()
