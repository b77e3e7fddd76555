"""Reading a part's weights: checked for shape, sharded for this rank, and quantized."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Generic

from longreach_engine.config import Quantization
from longreach_engine.kernels.interface import Activations, Kernels, LinearWeights, NormWeights
from longreach_engine.kernels.quantized_weight import select_inputs
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.quantization import quantize
from longreach_engine.model.weights import Weights
from longreach_engine.system.process_groups import SINGLE_RANK, ProcessGroup


@dataclass(frozen=True)
class WeightLoader(Generic[Activations]):
    """Tensors are memory-mapped, so a rank copies only the shard that it slices from each."""

    config: ModelConfig
    weights: Weights
    kernels: Kernels[Activations]
    tp_group: ProcessGroup = SINGLE_RANK.tp_group
    quantization: Quantization = "none"

    def norm(self, name: str, width: int | None = None) -> NormWeights:
        stored = self.weights.take(f"{name}.weight", width or self.config.shape.hidden_size)
        return NormWeights(stored.float() + self.config.norm_offset, self.config.norm_epsilon)

    def replicated(self, name: str, outputs: int, inputs: int, bias: bool) -> LinearWeights:
        """A whole linear layer, as it is stored."""
        stored_bias = self.weights.take(f"{name}.bias", outputs) if bias else None
        return LinearWeights(self.weights.take_matrix(f"{name}.weight", outputs, inputs), stored_bias)

    def column_parallel(
        self, module: str, outputs: dict[str, int], bias: bool, fused_name: str | None, head_size: int = 1
    ) -> list[LinearWeights]:
        """This rank's outputs of some projections of the hidden state. `outputs` has each one's size.

        With `fused_name`, the checkpoint stores them all as one tensor of that name.
        """
        hidden_size = self.config.shape.hidden_size
        if fused_name:
            fused = self.replicated(f"{module}.{fused_name}", sum(outputs.values()), hidden_size, bias)
            edges = accumulate(outputs.values(), initial=0)
            parts = [fused.select(slice(start, stop)) for start, stop in pairwise(edges)]
        else:
            parts = [
                self.replicated(f"{module}.{name}", size, hidden_size, bias) for name, size in outputs.items()
            ]
        shards = (part.select(self._own_rows(len(part.weight), head_size)) for part in parts)
        return [quantize(shard, self.quantization) for shard in shards]

    def _own_rows(self, rows: int, head_size: int) -> slice:
        """If there are fewer heads than ranks, neighbouring ranks each have a copy of one."""
        heads, ranks = rows // head_size, self.tp_group.size
        first = self.tp_group.rank * heads // ranks
        return slice(first * head_size, (first + max(heads // ranks, 1)) * head_size)

    def row_parallel(self, name: str, inputs: int, bias: bool) -> LinearWeights:
        """This rank's inputs of a projection back to the hidden state.

        The ranks' results are summed, so only rank 0 has the bias.
        """
        whole = self.replicated(name, self.config.shape.hidden_size, inputs, bias)
        own_bias = whole.bias if self.tp_group.rank == 0 else None
        shard = LinearWeights(select_inputs(whole.weight, self.tp_group.shard(inputs)), own_bias)
        return quantize(shard, self.quantization)
