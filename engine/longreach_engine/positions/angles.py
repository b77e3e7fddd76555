"""Each row's rotation. Computed for each step in float64: no table grows with the limit."""

import numpy as np
from numpy.typing import NDArray

from longreach_engine.positions.checkpoint import Frequencies, Rotary
from longreach_engine.positions.tiers import Tiers


class Angles:
    def __init__(self, rotary: Rotary, tiers: Tiers) -> None:
        self._rotary, self._tiers = rotary, tiers
        self._by_tier: dict[int, Frequencies] = {}

    def frequencies(self, tier: int) -> Frequencies:
        if tier not in self._by_tier:
            # Frequency i of width d is divided by scale ** (2i / (d - 2)).
            trained = self._rotary.frequencies
            self._by_tier[tier] = trained / self._tiers.scale(tier) ** np.linspace(0, 1, len(trained))
        return self._by_tier[tier]

    def cos_sin(
        self, tiers: list[int], counts: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """tiers, counts: [chunks]; positions: [rows]. Returns two of [rows, head size / 2]."""
        angles = np.array([self.frequencies(tier) for tier in tiers]).repeat(counts, axis=0)
        angles *= positions[:, None]
        amplitude = self._rotary.amplitude
        return (np.cos(angles) * amplitude).astype(np.float32), (np.sin(angles) * amplitude).astype(
            np.float32
        )
