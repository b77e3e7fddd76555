"""The training loop."""

import math
import random
import time
from array import array
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from longreach_engine.config import Device, EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import download_weights
from longreach_engine.positions.extension import RECORD, ContextExtension
from longreach_engine.system import host
from longreach_engine.system.device import choose_device
from longreach_engine.tuning.lora_model import LoraModel, check_trainable
from longreach_engine.tuning.recipe import LossReport, Recipe
from longreach_engine.tuning.resume import ResumeFile, TrainingState

_SAVE_INTERVAL_SECONDS = 60
_HELD_OUT_FRACTION = 0.05  # of the sequences, rounded up
_MAX_HELD_OUT_SEQUENCES = 8
_WARMUP_FRACTION = 0.05  # of the steps


class Trainer:
    """One fine-tuning run, which resumes from `out` if that holds an unfinished one."""

    def __init__(
        self, recipe: Recipe, model_folder: Path, tokens: "array[int]", out: Path, device: Device
    ) -> None:
        self._recipe, self._out = recipe, out
        self._train_set, self._held_out_set = _split_into_sequences(tokens, recipe.context)
        self._total_steps = recipe.steps or math.ceil(len(self._train_set) / recipe.batch)
        self._resume_file = ResumeFile(out, recipe, tokens)
        saved = self._resume_file.load()  # before the slow work, since it may be refused

        config = read_model_config(model_folder)
        check_trainable(config)
        window = config.rope_configs[0].window
        self.extension = ContextExtension(
            recipe.rope, rope_factor=max(recipe.context / window, 1.0), window=max(recipe.context, window)
        )
        chosen_device = choose_device(EngineConfig(recipe.model, device=device))
        download_weights(recipe.model, model_folder)
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(host.usable_cores())
        host.keep_freed_memory()
        torch.manual_seed(recipe.seed)
        dtype = getattr(torch, recipe.dtype)
        self._model = LoraModel(model_folder, config, self.extension, recipe.rank, chosen_device, dtype)
        self._optimizer = torch.optim.Adam(self._model.trainable.values(), betas=(0.9, 0.95), fused=True)
        self.step = 0  # how many steps are done
        if saved:
            self._model.peft_model.load_state_dict(saved.trained, strict=False)
            self._optimizer.load_state_dict(saved.optimizer)
            self.step = saved.step

    def train(self, eval_every: int) -> Generator[LossReport, None, None]:
        """Train, and write the adapter. Closing the generator after a step saves the state to resume from."""
        last_saved = time.monotonic()
        if self.step == 0:
            yield self._evaluate()
        while self.step < self._total_steps:
            loss = self._train_step()
            if time.monotonic() - last_saved > _SAVE_INTERVAL_SECONDS:
                self._save_state()
                last_saved = time.monotonic()
            try:
                yield LossReport(self.step, self._total_steps, loss, held_out=False)
            except GeneratorExit:
                self._save_state()
                raise
            if self.step % eval_every == 0 and self.step < self._total_steps:
                yield self._evaluate()
        self._save_adapter()
        yield self._evaluate()

    def _train_step(self) -> float:
        batch_size = self._recipe.batch
        loss = sum(self._model.loss(sequence, training=True) for sequence in self._next_batch()) / batch_size
        # The gradients are a sum over the batch, so this clips their mean to a norm of 1.
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._model.trainable.values(), max_norm=batch_size)
        if not math.isfinite(loss + gradient_norm):
            raise StartupError(f"Training diverged at step {self.step + 1}. Lower --learning-rate.")
        self._optimizer.param_groups[0]["lr"] = self._learning_rate()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step += 1
        return loss

    def _next_batch(self) -> Iterator[Tensor]:
        """The batch depends only on the seed and the step, so a resumed run sees the same data."""
        first = self.step * self._recipe.batch
        for sample in range(first, first + self._recipe.batch):
            epoch, index = divmod(sample, len(self._train_set))
            yield self._train_set[_shuffled_order(self._recipe.seed, epoch, len(self._train_set))[index]]

    def _learning_rate(self) -> float:
        """Linear warmup, then constant, then linear decay to zero over the second half of the run."""
        warmup = (self.step + 1) / math.ceil(_WARMUP_FRACTION * self._total_steps)
        decay = 2 * (1 - self.step / self._total_steps)
        return self._recipe.learning_rate * min(warmup, 1, decay)

    def _evaluate(self) -> LossReport:
        losses = [self._model.loss(sequence, training=False) for sequence in self._held_out_set]
        return LossReport(self.step, self._total_steps, sum(losses) / len(losses), held_out=True)

    def _save_state(self) -> None:
        parameters = {name: parameter.detach() for name, parameter in self._model.trainable.items()}
        self._resume_file.save(TrainingState(self.step, parameters, self._optimizer.state_dict()))

    def _save_adapter(self) -> None:
        self._save_state()  # while the resume file exists, the adapter counts as unfinished
        (self._out / RECORD).write_text(self.extension.record())
        self._model.peft_model.active_peft_config.base_model_name_or_path = self._recipe.model
        self._model.peft_model.save_pretrained(self._out, save_embedding_layers=False)
        self._resume_file.mark_finished()


@contextmanager
def explain_resource_errors() -> Iterator[None]:
    """Turn running out of GPU memory, or a failed read or write, into a one-line `StartupError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory. Lower --context, or choose a smaller model.") from None
    except SafetensorError as error:
        raise StartupError(f"Cannot read or write a file: {error}") from None
    except RuntimeError as error:
        cause = error.__context__  # torch wraps a failed write in a RuntimeError
        if isinstance(cause, OSError | SafetensorError):
            raise StartupError(f"Cannot read or write a file: {cause}") from None
        raise


def _split_into_sequences(tokens: "array[int]", length: int) -> tuple[Tensor, Tensor]:
    """The training and held-out sequences, as rows. They are counted from the end, and the last held out."""
    count = len(tokens) // length
    if count < 2:
        raise StartupError(
            f"The data has {len(tokens):,} tokens. It needs {2 * length:,}: one sequence of "
            "--context to train on, and one to hold out."
        )
    sequences = torch.frombuffer(tokens, dtype=torch.int32)[-count * length :].view(count, length)
    held_out = min(math.ceil(count * _HELD_OUT_FRACTION), _MAX_HELD_OUT_SEQUENCES)
    return sequences[:-held_out], sequences[-held_out:]


@lru_cache(maxsize=1)
def _shuffled_order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
