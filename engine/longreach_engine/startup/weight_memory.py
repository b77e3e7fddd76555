"""How much memory one rank's weights take: a guess from the config, and then a count from the files."""

import logging
import re

from longreach_engine.config import ModelShape
from longreach_engine.model.config import ModelConfig, QuantizationScheme
from longreach_engine.model.weights import EMBEDDING, HEAD, QuantizedSize

logger = logging.getLogger(__name__)

_EXPERT = re.compile(r"\.(experts|shared_experts?)\.")
_ROW_PARALLEL = re.compile(r"\.(o|out|down)_proj\.")


def least_weight_bytes(
    shape: ModelShape, dtype_size: int, weight_size: float, scheme: QuantizationScheme | None
) -> int:
    """Only the files say which matrices are quantized, so until they are here, all count as such."""
    unquantized = shape.weight_bytes(dtype_size, weight_size)
    return min(int(shape.num_params * min(scheme.bits) / 8), unquantized) if scheme else unquantized


def kept_quantized(
    stored: dict[str, QuantizedSize], model: ModelConfig, ranks: int
) -> dict[str, QuantizedSize]:
    """Without the matrices that act-order makes the loader widen."""
    if not model.has_act_order:
        return stored
    widened = {name for name in stored if _EXPERT.search(name) or (ranks > 1 and _ROW_PARALLEL.search(name))}
    if widened:
        logger.warning(
            "Widening %d matrices to floats, which take more memory and time: act-order stays quantized "
            "neither in experts nor where tensor parallelism splits the inputs.",
            len(widened),
        )
    return {name: size for name, size in stored.items() if name not in widened}


def weight_bytes(
    shape: ModelShape, dtype_size: int, weight_size: float, quantized: dict[str, QuantizedSize], ranks: int
) -> int:
    """`shape` is one rank's, and `quantized` has the whole matrices, which the `ranks` share."""

    def size_as_floats(name: str) -> float:
        head_size = max(weight_size, 1)
        if "embed_tokens" not in name:
            return head_size if name == HEAD else weight_size
        has_own_head = name == EMBEDDING and shape.tied and weight_size != dtype_size
        return dtype_size + head_size * has_own_head

    saved = sum(size.params * size_as_floats(name) - size.bytes for name, size in quantized.items())
    return int(shape.weight_bytes(dtype_size, weight_size) - saved / ranks)
