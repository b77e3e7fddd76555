"""The attention kernel's tile sizes. They follow from the head size and the device, and are not autotuned."""

from dataclasses import dataclass
from typing import NamedTuple

from longreach_engine.config import PAGE_SIZE, ModelShape
from longreach_engine.kernels.gpu.layout import padded_head_size

# Triton divides its pipeline stages between the load of the page table and that of the page. With fewer
# than five, keys and values get one buffer, so no load overlaps the arithmetic.
_NUM_STAGES = 5
_FULL_TILE_HEAD_BYTES = 256  # a larger head needs smaller tiles


@dataclass(frozen=True)
class TileConfig:
    rows: int  # query rows in a tile: FlashAttention's BLOCK_M
    keys: int  # keys in a tile: its BLOCK_N. It divides PAGE_SIZE, so a tile lies in one page.
    num_warps: int
    num_stages: int
    wave: int  # how many tasks the device runs at once, for each KV head

    def max_tasks(self, query_tiles: int) -> int:
        """The most tasks that split-K makes of that many query tiles: a few whole waves."""
        wanted = min(4 * query_tiles, query_tiles + 2 * self.wave)
        return self.wave * -(-wanted // self.wave)


class AttentionTiles(NamedTuple):
    decode: TileConfig  # also for chunks of a few tokens
    prefill: TileConfig  # also for the shared prefix of several decodes


def choose_tiles(shape: ModelShape, dtype_size: int, num_sms: int) -> AttentionTiles:
    """Both fit in 99 KiB of shared memory, the least that an Ampere GPU has."""
    shrink = max(1, padded_head_size(shape.head_size) * dtype_size // _FULL_TILE_HEAD_BYTES)
    keys = max(16, PAGE_SIZE // shrink)
    decode = TileConfig(
        rows=16, keys=keys, num_warps=4, num_stages=_NUM_STAGES, wave=max(1, 2 * num_sms // shape.kv_heads)
    )
    prefill = TileConfig(
        rows=max(16, 128 // shrink**2),
        keys=keys,
        num_warps=8 if shrink == 1 else 4,
        num_stages=_NUM_STAGES,
        wave=max(1, num_sms // shape.kv_heads),
    )
    return AttentionTiles(decode, prefill)
