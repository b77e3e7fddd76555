"""The GPU backend's optional fast paths. With any of them off, a plainer path does the same work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FastPaths:
    """Every rank of an engine must have the same ones."""

    graphs: bool = True  # CUDA graphs, and async scheduling, which needs them
    cascade_attention: bool = True
    attention_libraries: bool = True  # cuDNN and FlashAttention
    native_8bit: bool = True  # W8A8 GEMMs for quantized weights, in steps of over `quantized.MAX_ROWS` tokens


ALL_FAST_PATHS = FastPaths()
