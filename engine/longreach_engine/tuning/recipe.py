"""What a fine-tuning run is asked to do, and what it reports."""

from dataclasses import dataclass
from typing import Literal

from longreach_engine.positions.extension import ExtensionRule

Precision = Literal["bfloat16", "float32"]


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the result. A run resumes only under the same recipe and tokens."""

    model: str
    context: int
    rope: ExtensionRule = "linear"
    steps: int | None = None  # one pass over the data
    batch: int = 1  # sequences in a step
    learning_rate: float = 2e-4
    rank: int = 8
    seed: int = 0
    dtype: Precision = "bfloat16"


@dataclass(frozen=True)
class Report:
    step: int  # how many are done
    steps: int
    loss: float
    held_out: bool  # whether the loss is of the held-out sequences, under full attention
