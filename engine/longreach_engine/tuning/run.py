"""The training loop, and the state that lets it resume."""

import math
import os
import random
import time
from array import array
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from safetensors import SafetensorError

from longreach_engine.config import Device, EngineConfig
from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import download_weights
from longreach_engine.positions.extension import RECORD, ContextExtension
from longreach_engine.system import host
from longreach_engine.system.device import choose_device
from longreach_engine.tuning.network import Network
from longreach_engine.tuning.recipe import Recipe, Report

STATE = "resume.pt"
_FORMAT = 1
_SAVE_SECONDS = 60
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 8  # of the sequences; at least one
_WARM_UP = 0.05  # of the steps


class Run:
    def __init__(self, recipe: Recipe, folder: Path, tokens: "array[int]", out: Path, device: Device) -> None:
        """`folder` is the model's. The last sequences of `tokens` are held out."""
        count = len(tokens) // recipe.context
        if count < 2:
            raise StartupError(
                f"The data has {len(tokens):,} tokens. It needs {2 * recipe.context:,}: one sequence of "
                "--context to train on, and one to hold out."
            )
        sequences = torch.frombuffer(tokens, dtype=torch.int32)[-count * recipe.context :].view(count, -1)
        held = min(math.ceil(count * _HELD_OUT_SHARE), _MOST_HELD_OUT)
        self._training, self._held_out = sequences[:-held], sequences[-held:]
        self._recipe, self._out = recipe, out
        self._steps = recipe.steps or -(-len(self._training) // recipe.batch)
        self._origin = asdict(recipe) | {"data": xxhash.xxh3_128_hexdigest(tokens.tobytes())}
        state = self._saved_state()

        model = read_model_config(folder)
        window = model.rope_configs[0].window
        self.extension = ContextExtension(
            recipe.rope, max(recipe.context / window, 1.0), max(recipe.context, window)
        )
        where = choose_device(EngineConfig(recipe.model, device))
        download_weights(recipe.model, folder)
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(host.usable_cores())
        host.keep_freed_memory()
        torch.manual_seed(recipe.seed)
        self._network = Network(
            folder, model, self.extension, recipe.rank, where, getattr(torch, recipe.dtype)
        )
        self._optimizer = torch.optim.Adam(self._network.trained.values(), betas=(0.9, 0.95), fused=True)
        self.step = 0
        if state:
            self._network.adapted.load_state_dict(state["trained"], strict=False)
            self._optimizer.load_state_dict(state["optimizer"])
            self.step = state["step"]

    def train(self, evaluate_every: int) -> Generator[Report, None, None]:
        """The adapter is written after the last step. If the caller stops early, the state is."""
        saved = time.monotonic()
        if not self.step:
            yield self._evaluate()
        while self.step < self._steps:
            loss = self._learn()
            if time.monotonic() - saved > _SAVE_SECONDS:
                self._save_state()
                saved = time.monotonic()
            try:
                yield Report(self.step, self._steps, loss, held_out=False)
            except GeneratorExit:
                self._save_state()
                raise
            if self.step % evaluate_every == 0 and self.step < self._steps:
                yield self._evaluate()
        self._save_adapter()
        yield self._evaluate()

    def _learn(self) -> float:
        recipe, count = self._recipe, len(self._training)
        places = (divmod(self.step * recipe.batch + at, count) for at in range(recipe.batch))
        batch = (self._training[_order(recipe.seed, epoch, count)[at]] for epoch, at in places)
        loss = sum(self._network.loss(sequence, learn=True) for sequence in batch) / recipe.batch
        norm = torch.nn.utils.clip_grad_norm_(self._network.trained.values(), recipe.batch)
        if not math.isfinite(loss + norm):
            raise StartupError(f"Training diverged at step {self.step + 1}. Lower --learning-rate.")
        rising = (self.step + 1) / math.ceil(_WARM_UP * self._steps)
        falling = 2 * (1 - self.step / self._steps)
        self._optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(rising, 1, falling)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step += 1
        return loss

    def _evaluate(self) -> Report:
        losses = [self._network.loss(sequence, learn=False) for sequence in self._held_out]
        return Report(self.step, self._steps, sum(losses) / len(losses), held_out=True)

    def _saved_state(self) -> dict[str, Any] | None:
        path = self._out / STATE
        if not path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
            origin = state["origin"] | {"format": state["format"]}
        except Exception:  # unpickling can raise anything
            raise StartupError(f"{path} is damaged. Delete it to start again.") from None
        for name, value in ({"format": _FORMAT} | self._origin).items():
            if origin.get(name) != value:
                raise StartupError(
                    f"{self._out} holds an unfinished run whose {name.replace('_', ' ')} is "
                    f"{origin.get(name)}, not {value}. Repeat its command, or choose another --out."
                )
        return state

    def _save_state(self) -> None:
        state = {
            "format": _FORMAT,
            "origin": self._origin,
            "step": self.step,
            "trained": {name: each.detach() for name, each in self._network.trained.items()},
            "optimizer": self._optimizer.state_dict(),
        }
        partial = self._out / f"{STATE}.part"
        with partial.open("wb") as file:
            torch.save(state, file)
        _sync(partial)
        partial.replace(self._out / STATE)

    def _save_adapter(self) -> None:
        self._save_state()  # while it is there, the adapter counts as unfinished
        (self._out / RECORD).write_text(self.extension.record())
        self._network.adapted.active_peft_config.base_model_name_or_path = self._recipe.model
        self._network.adapted.save_pretrained(self._out, save_embedding_layers=False)
        for path in filter(Path.is_file, self._out.iterdir()):
            _sync(path)
        (self._out / STATE).unlink()


@contextmanager
def plain_failures() -> Iterator[None]:
    """For the two that any run may meet. torch reports a failed write as a RuntimeError around the cause."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory. Lower --context, or choose a smaller model.") from None
    except (RuntimeError, SafetensorError) as error:
        cause = error if isinstance(error, SafetensorError) else error.__context__
        if isinstance(cause, OSError | SafetensorError):
            raise StartupError(f"Cannot read or write a file: {cause}") from None
        raise


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
