"""Tiers: the ranges of sequence length that share one RoPE scale. KV is reusable only within a tier."""

from dataclasses import dataclass

from longreach_engine.config import RopeChoice

SHORT_TIER = 0  # the sequences that a LongRoPE checkpoint gives its short factors
_DYNAMIC_RULES = "dynamic-ntk", "dynamic-yarn"


@dataclass(frozen=True)
class Tiers:
    """Under a static rule, every sequence is in tier 1."""

    window: int
    rule: RopeChoice = "dynamic-ntk"
    factor: float = 2.0
    short_limit: int = 0  # the longest sequence in `SHORT_TIER`

    def of(self, length: int) -> int:
        """Under a dynamic rule, the smallest t of 1, 2, 4, ... for which `length` <= t * window."""
        if length <= self.short_limit:
            return SHORT_TIER
        if self.rule not in _DYNAMIC_RULES:
            return 1
        return 1 << ((length - 1) // self.window).bit_length()

    def up_to(self, limit: int) -> list[int]:
        tiers = [1 << power for power in range(self.of(limit).bit_length())]
        return [SHORT_TIER, *tiers] if self.short_limit else tiers

    def scale(self, tier: int) -> float:
        return self.factor * max(tier - 1, 0) + 1 if self.rule in _DYNAMIC_RULES else self.factor

    @property
    def default_limit(self) -> int:
        if self.rule in _DYNAMIC_RULES:
            return 2 * self.window
        return 4 * self.window if self.rule == "grouped" else int(self.factor * self.window)
