"""Where a model's tensors come from: a checkpoint's files, perhaps with an adapter merged in."""

from typing import NamedTuple, Protocol

from torch import Tensor

from longreach_engine.kernels.quantized_weight import Matrix

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm"

type Shapes = dict[str, tuple[int, ...]]  # by the tensors' names


class QuantizedSize(NamedTuple):
    params: int
    bytes: int


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor:
        """Read a tensor, once, as floats. A missing, misshapen or damaged one is an error."""

    def take_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """As `take`, but a quantized matrix stays so. A source that has none can inherit this."""
        return self.take(name, outputs, inputs)

    def quantized_sizes(self) -> dict[str, QuantizedSize]:
        """Of the unread matrices that `take_matrix` will give quantized."""
        return {}

    def check_all_taken(self) -> None:
        """A tensor that nothing has read means that the checkpoint is not the model that was built."""

    def digest(self) -> str:
        """A hash of the tensors taken, which is part of the disk cache's key."""
