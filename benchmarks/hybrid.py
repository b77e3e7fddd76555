"""Prefill and decode speed on a small Qwen3.5 with random weights, dense or with 256 experts.

    python benchmarks/hybrid.py moe FOLDER                               # writes the checkpoint
    python benchmarks/hybrid.py moe FOLDER longreach=8000 vllm=8101      # times servers that have loaded it

The servers take turns, as in `serving.py`. The first must be Longreach: its decode rate is also given as a
share of the memory's bandwidth, which is measured before and after each of its turns.
"""

import argparse
import asyncio
import math
import random
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    Qwen3_5MoeTextConfig,
    Qwen3_5TextConfig,
)

from cpu_floor import measure_bandwidth
from harness import SMALL_MODEL
from longreach_engine.kernels.cpu.packing import WEIGHT_SIZE
from serving import Client, Measurement, print_row, run_turn

REPLY_TOKENS = 101
PAUSE = 2  # seconds before a turn, since vLLM's threads spin for one after its own
# Heads of the published sizes, and full attention in every fourth layer.
SHARED_SETTINGS = {
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
MODELS = {
    "dense": partial(Qwen3_5TextConfig, intermediate_size=3584),
    "moe": partial(Qwen3_5MoeTextConfig, **EXPERTS),
}


def write_checkpoint(model: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = MODELS[model](**SHARED_SETTINGS, **tokens)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def decode_bytes(folder: Path, depth: int) -> float:
    """What a step must move: the packed weights that it uses, the KV, and the state both ways."""
    config, params = AutoConfig.from_pretrained(folder), 0.0
    with safe_open(folder / "model.safetensors", "pt") as weights:
        for name in weights.keys():  # noqa: SIM118 (it is not iterable)
            share = config.num_experts_per_tok / config.num_experts if ".experts." in name else 1
            if "embed_tokens" not in name:
                params += share * math.prod(weights.get_slice(name).get_shape())
    kv = 2 * depth * config.num_key_value_heads * config.head_dim
    state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    full, recurrent = map(config.layer_types.count, ("full_attention", "linear_attention"))
    return WEIGHT_SIZE * params + 2 * full * kv + 2 * 4 * recurrent * state


async def cold_prompt(length: int, client: Client) -> AsyncIterator[Measurement]:
    latency = await client.complete(client.prompt(length), REPLY_TOKENS)
    yield Measurement(f"TTFT, cold, {length:,}", "s", latency.ttft)
    yield Measurement(
        f"Decode at {length:,}", "tok/s", (REPLY_TOKENS - 1) / (latency.end_to_end - latency.ttft)
    )


def race(folder: Path, ports: list[int], length: int, rounds: int) -> None:
    def bandwidth() -> float:
        time.sleep(PAUSE)
        return measure_bandwidth(repeats=15)

    def turn(port: int, seed: float) -> list[Measurement]:
        time.sleep(PAUSE)
        return asyncio.run(run_turn(port, partial(cold_prompt, length), seed))

    turns, bandwidths = [], []
    for _ in range(rounds):
        seed = random.random()
        before, ours, after = bandwidth(), turn(ports[0], seed), bandwidth()
        bandwidths.append(mean([before, after]))
        turns.append([ours, *(turn(port, seed) for port in ports[1:])])
    for index, (name, unit, _) in enumerate(turns[0][0]):
        print_row(name, unit, [[each[index].value for each in own] for own in zip(*turns, strict=True)])

    step_bytes = decode_bytes(folder, length + REPLY_TOKENS // 2)
    rates = [decode.value for (_, decode), *_ in turns]
    shares = [rate * step_bytes / each for rate, each in zip(rates, bandwidths, strict=True)]
    work = f"Decode at {length:,}: {step_bytes / 1e6:.0f} MB a token, of {median(bandwidths) / 1e9:.0f} GB/s"
    print(f"| {work} | {median(shares):.0%}", "|" * (len(ports) + 1), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("servers", nargs="*", metavar="NAME=PORT")
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192], help="of the prompts")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (options.folder / "tokenizer.json").exists():
        write_checkpoint(options.model, options.folder)
    if ports := {name: int(port) for name, port in (server.split("=") for server in options.servers)}:
        print("| Work |", " | ".join(ports), "| Ratio |")
        print("|---" * (len(ports) + 2) + "|")
        for length in options.lengths:
            race(options.folder, list(ports.values()), length, options.rounds)


if __name__ == "__main__":
    main()
