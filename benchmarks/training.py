"""Time a fine-tuning step with shifted sparse attention, and with full attention.

python benchmarks/training.py [TOKENS]
"""

import sys
import time

import torch

from harness import SMALL_MODEL, random_tokens
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import download_config_files, download_weights
from longreach_engine.positions.extension import ContextExtension
from longreach_engine.system import host
from longreach_engine.tuning.lora_model import SHIFTED_ATTENTION, LoraModel


def main(length: int = 4096) -> None:
    host.keep_freed_memory()
    folder = download_config_files(SMALL_MODEL)
    download_weights(SMALL_MODEL, folder)
    extension = ContextExtension("linear", rope_factor=2, window=16384)
    model = LoraModel(folder, read_model_config(folder), extension, 8, "cpu", torch.bfloat16)
    tokens = torch.tensor(random_tokens(length))
    for attention in (SHIFTED_ATTENTION, "sdpa", SHIFTED_ATTENTION):  # the first step is also the warmup
        model.peft_model.set_attn_implementation(attention)
        started = time.perf_counter()
        model.loss(tokens, training=True)
        print(f"{attention}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
