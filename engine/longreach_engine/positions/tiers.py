"""Dynamic NTK, by a sequence's length. Scaling moves in doubling tiers, so KV stays reusable in each."""

from dataclasses import dataclass

DEFAULT_FACTOR = 2.0


@dataclass(frozen=True)
class Tiers:
    window: int
    factor: float | None = DEFAULT_FACTOR  # None scales nothing, at any length

    def of(self, length: int) -> int:
        """The least of 1, 2, 4, ... whose multiple of the window holds `length` tokens."""
        return 1 if self.factor is None else 1 << ((length - 1) // self.window).bit_length()

    def scale(self, tier: int) -> float:
        return 1.0 if self.factor is None else self.factor * (tier - 1) + 1
