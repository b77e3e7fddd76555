"""RoPE's cos and sin for each row of a batch, computed at each step in float64, with no position table."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from longreach_engine.positions.grouped import group_positions
from longreach_engine.positions.rope_config import RopeConfig
from longreach_engine.positions.rules import scale_for_tier
from longreach_engine.positions.tiers import Tiers


class RotaryEmbedding:
    def __init__(self, rope_configs: list[RopeConfig], tiers: Tiers, head_size: int, limit: int) -> None:
        """The position rule scales only the first of `rope_configs`."""
        self._rope_configs, self._tiers, self._pairs = rope_configs, tiers, head_size // 2
        self.table = cache(self._table)
        self.grouping = None
        if tiers.rule == "grouped":
            frequencies, _ = self.table(1)
            self.grouping = group_positions(frequencies[0], tiers.window, limit)

    def cos_sin(
        self, tiers: list[int], query_lens: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """tiers, query_lens: [chunks]; positions: [rows]. Returns two [RoPE configs, rows, head size / 2]."""
        by_chunk = np.stack([self.table(tier) for tier in tiers], axis=2)
        angles, attention_factors = by_chunk.repeat(query_lens, axis=2)
        angles *= positions[:, None]
        cos, sin = np.cos(angles) * attention_factors, np.sin(angles) * attention_factors
        return cos.astype(np.float32), sin.astype(np.float32)

    def _table(self, tier: int) -> NDArray[np.float64]:
        """Frequencies and attention factors, stacked: [2, RoPE configs, head size / 2].

        Pairs that a partial rotary or a NoPE layer leaves out get frequency 0 and factor 1.
        """
        frequencies = np.zeros((len(self._rope_configs), self._pairs))
        attention_factors = np.ones_like(frequencies)
        main, *others = self._rope_configs
        for index, rope in enumerate([scale_for_tier(main, self._tiers, tier), *others]):
            rotated = slice(len(rope.frequencies))
            frequencies[index, rotated] = rope.frequencies
            attention_factors[index, rotated] = rope.attention_factor
        return np.stack([frequencies, attention_factors])
