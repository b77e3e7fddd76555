"""A fine-tuning run's hyperparameters, and what it reports. This module does not import torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from longreach_engine.config import Flag
from longreach_engine.positions.extension import ExtensionRule

Precision = Literal["bfloat16", "float32"]


@dataclass(frozen=True)
class Recipe:
    """The flags of `longreach finetune` that decide its result.

    A run resumes only with the same recipe and tokens, so the fields' names are part of a stored format.
    """

    model: Annotated[str, Flag("A Hugging Face name, or a folder.", positional=True)]
    context: Annotated[int, Flag("The window to teach, in tokens.", min=16)]
    rope: Annotated[ExtensionRule, Flag("linear is position interpolation.")] = "linear"
    steps: Annotated[int | None, Flag(min=1, shown_default="one pass over the data")] = None
    batch: Annotated[int, Flag("Sequences in a step.", min=1)] = 1
    learning_rate: Annotated[float, Flag("At its peak.", min=0, max=1)] = 2e-4
    rank: Annotated[int, Flag("Of LoRA.", min=1, max=1024)] = 8
    seed: Annotated[int, Flag(min=0, max=2**32)] = 0
    dtype: Annotated[Precision, Flag("Of the frozen weights and the arithmetic.")] = "bfloat16"


@dataclass(frozen=True)
class LossReport:
    step: int  # how many steps are done
    total_steps: int
    loss: float
    held_out: bool  # whether this is the validation loss, under full attention, or a step's training loss
