"""The attention kernel's tile sizes. They follow from the head size and the device, and are not autotuned."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.gpu.layout import padded_head_size

# Triton divides its pipeline stages between the load of the page table and that of the page. With fewer
# than five, keys and values get one buffer, so no load overlaps the arithmetic.
_NUM_STAGES = 5
_FULL_TILE_HEAD_BYTES = 256  # a larger head needs smaller tiles
_INTERPRETER_SMS = 4  # few enough to be quick, and enough that split-K happens


@dataclass(frozen=True)
class TileConfig:
    rows: int  # query rows in a tile: FlashAttention's BLOCK_M
    keys: int  # keys in a tile: its BLOCK_N. It divides PAGE_SIZE, so a tile lies in one page.
    num_warps: int
    num_stages: int
    wave: int  # how many tasks the device runs at once, for each KV head
    pdl: bool = False  # see `dependent_launch.py`

    def max_tasks(self, query_tiles: int) -> int:
        """The most tasks that split-K makes of that many query tiles: a few whole waves."""
        wanted = min(4 * query_tiles, query_tiles + 2 * self.wave)
        return self.wave * -(-wanted // self.wave)


class AttentionTiles(NamedTuple):
    decode: TileConfig  # also for chunks of a few tokens
    prefill: TileConfig  # also for the shared prefix of several decodes


class GPUModel(NamedTuple):
    num_sms: int
    is_hopper: bool = False
    has_pdl: bool = False

    @staticmethod
    def of(device: torch.device) -> "GPUModel":
        if device.type != "cuda":
            return GPUModel(_INTERPRETER_SMS)
        properties = torch.cuda.get_device_properties(device)
        return GPUModel(properties.multi_processor_count, properties.major == 9, properties.major >= 9)


def choose_tiles(shape: ModelShape, dtype_size: int, gpu: GPUModel) -> AttentionTiles:
    """Both fit in 99 KiB of shared memory, the least that an Ampere GPU has, except on Hopper."""
    head_size = padded_head_size(shape.head_size)
    shrink = max(1, head_size * dtype_size // _FULL_TILE_HEAD_BYTES)
    keys, stages = max(16, PAGE_SIZE // shrink), _NUM_STAGES if shrink <= 4 else 1
    if shrink == 1 or (gpu.is_hopper and (head_size, dtype_size) == (256, 2)):
        rows, num_warps = 128, 8  # Hopper's fastest instructions take 64 rows for every four warps
    elif (head_size, dtype_size) == (512, 2):
        rows, num_warps = 32, 8
    else:
        rows, num_warps = max(16, 128 // shrink**2), 4
    return AttentionTiles(
        decode=TileConfig(
            16, keys, 4, stages, wave=max(1, 2 * gpu.num_sms // shape.kv_heads), pdl=gpu.has_pdl
        ),
        prefill=TileConfig(
            rows, keys, num_warps, stages, wave=max(1, gpu.num_sms // shape.kv_heads), pdl=gpu.has_pdl
        ),
    )
