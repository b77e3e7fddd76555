"""Tensor parallelism: each rank has a shard of the heads, of each MLP and of the vocabulary.

`model/loader.py` slices the weights, and the parts in `model/layers/` do the all-reduces.
"""

from dataclasses import replace

from longreach_engine.config import ModelShape
from longreach_engine.errors import StartupError


def shard_shape(shape: ModelShape, ranks: int) -> ModelShape:
    """What one rank computes. Logits are all-gathered, so the vocabulary stays whole."""
    moe = shape.moe
    sizes = {"key-value heads": shape.kv_heads, "MLP units": shape.intermediate_size}
    if moe:
        sizes["units in an expert"] = moe.intermediate_size
    for name, size in sizes.items():
        if size % ranks:
            raise StartupError(
                f"--tensor-parallel {ranks} does not divide the model's {size} {name}. "
                "Choose a number that does, or use --context-parallel."
            )
    return replace(
        shape,
        heads=shape.heads // ranks,
        kv_heads=shape.kv_heads // ranks,
        intermediate_size=shape.intermediate_size // ranks,
        moe=moe and replace(moe, intermediate_size=moe.intermediate_size // ranks),
    )
