"""Measure how far each `--quantize` setting, and any quantized copy of a model, strays from float32.

python benchmarks/quantization.py MODEL [QUANTIZED ...]

The figure is the mean KL divergence from transformers, over passages of Python's manual.
"""

import sys
from array import array
from dataclasses import replace
from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from longreach_engine import EngineConfig, Sampling
from longreach_engine.config import Quantization
from longreach_engine.messages import Request
from longreach_engine.startup.core import build_core
from longreach_engine.startup.model import load_model
from longreach_engine.system.process_groups import SINGLE_RANK

TOPICS, LENGTH = ("types", "execmodel", "import", "formatstrings"), 512


def read_passages(model: str) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [tokenizer.encode(topics[name], truncation=True, max_length=LENGTH) for name in TOPICS]


@torch.inference_mode()
def exact_logits(model: str, passages: list[list[int]]) -> torch.Tensor:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.cat([network(torch.tensor([tokens])).logits[0] for tokens in passages])


def engine_logits(model: str, quantization: Quantization, passages: list[list[int]]) -> torch.Tensor:
    """A reply has only the top logprobs, so this records the LM head's output."""
    config = EngineConfig(model, device="cpu", quantize=quantization, max_context=2 * LENGTH, kv_memory=2**30)
    loaded, rows = load_model(config, SINGLE_RANK), []

    def record(hidden: object) -> torch.Tensor:
        rows.append((logits := loaded.decoder.lm_head.forward(hidden)).clone())
        return logits

    decoder = replace(loaded.decoder, lm_head=SimpleNamespace(forward=record))
    core = build_core(config, replace(loaded, runner=replace(loaded.runner, decoder=decoder)))
    for index, tokens in enumerate(passages):
        core.scheduler.add(Request(index, array("i", tokens), Sampling(1, prompt_logprobs=0), ()), None)
        while not core.scheduler.idle:
            core.step()
    return torch.cat(rows)


def divergence(exact: torch.Tensor, logits: torch.Tensor) -> float:
    expected = exact.log_softmax(1)
    return float((expected.exp() * (expected - logits.log_softmax(1))).sum(1).mean())


def main(model: str, *quantized: str) -> None:
    exact = exact_logits(model, passages := read_passages(model))
    runs = [(model, setting) for setting in ("none", "int8", "int4")] + [(each, "none") for each in quantized]
    for name, setting in runs:
        kl = divergence(exact, engine_logits(name, setting, passages))
        print(f"{name} --quantize {setting}: {kl:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
