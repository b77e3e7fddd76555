"""Tensor parallelism: each rank has a shard of the heads, of each MLP and of the vocabulary.

`model/loader.py` slices the weights, and the parts in `model/layers/` do the all-reduces.
"""

from dataclasses import replace

from longreach_engine.config import ModelShape
from longreach_engine.errors import StartupError


def shard_shape(shape: ModelShape, ranks: int) -> ModelShape:
    """What one rank computes. Logits are all-gathered, so the vocabulary stays whole."""

    def share(size: int, name: str) -> int:
        if size % ranks:
            alternative = "" if context_parallel_obstacle(shape) else ", or use --context-parallel"
            raise StartupError(
                f"--tensor-parallel {ranks} does not divide the model's {size} {name}. "
                f"Choose a number that does{alternative}."
            )
        return size // ranks

    def share_kv_heads(heads: int) -> int:
        """With more ranks than heads, several ranks each keep a copy of one head's KV."""
        return 1 if ranks % heads == 0 else share(heads, "key-value heads")

    moe, recurrent = shape.moe, shape.recurrent
    if recurrent:
        share(recurrent.key_heads, "key heads of a recurrent layer")
    return replace(
        shape,
        kv_heads=share_kv_heads(shape.kv_heads),
        heads=share(shape.heads, "attention heads"),
        kinds=tuple(
            replace(kind, kv_heads=kind.kv_heads and share_kv_heads(kind.kv_heads)) for kind in shape.kinds
        ),
        intermediate_size=shape.intermediate_size // ranks,
        mlp_sizes=tuple(share(shape.mlp_size(layer), "MLP units") for layer in range(shape.layers)),
        moe=moe
        and replace(
            moe,
            intermediate_size=share(moe.intermediate_size, "units in an expert"),
            shared_size=moe.num_shared * moe.intermediate_size // ranks,
        ),
        recurrent=recurrent and recurrent.shard(ranks),
    )


def context_parallel_obstacle(shape: ModelShape) -> str | None:
    """What a model has that leaves tensor parallelism as the only way to spread it over ranks."""
    obstacles = {
        "recurrent layers": any(kind.mixer == "recurrent" for kind in shape.kinds),
        "layers without attention": any(kind.mixer == "none" for kind in shape.kinds),
        "layers that share KV": any(kind.kv_layer is not None for kind in shape.kinds),
        "layers whose heads differ": any(kind.kv_heads or kind.head_size for kind in shape.kinds),
    }
    return next((name for name, is_present in obstacles.items() if is_present), None)
