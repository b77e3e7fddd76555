"""A longer window that an adapter was trained for, and the file beside the adapter that records it."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

from longreach_engine.errors import StartupError
from longreach_engine.positions.rope_config import RopeConfig
from longreach_engine.positions.rules import scale_for_tier
from longreach_engine.positions.tiers import Tiers

ExtensionRule = Literal["linear", "yarn"]

RECORD = "longreach.json"
_FORMAT = 1


@dataclass(frozen=True)
class ContextExtension:
    rope: ExtensionRule
    rope_factor: float
    window: int

    def apply(self, rotary: RopeConfig) -> RopeConfig:
        """The result is as if the checkpoint had been trained so. `--rope` goes on from there."""
        scaled = scale_for_tier(rotary, Tiers(rotary.window, self.rope, self.rope_factor), 1)
        return replace(scaled, window=self.window, short_frequencies=None)

    def record(self) -> str:
        return json.dumps({"format": _FORMAT, **asdict(self)}, indent=2) + "\n"

    @staticmethod
    def recorded(record: dict[str, Any]) -> "ContextExtension":
        match record:
            case {
                "format": 1,
                "rope": rule,
                "rope_factor": int() | float() as factor,
                "window": int(window),
            } if (
                len(record) == 4 and rule in get_args(ExtensionRule) and 1 <= factor < math.inf and window > 1
            ):
                return ContextExtension(rule, float(factor), window)
        raise StartupError(
            f"The adapter's {RECORD} must have format {_FORMAT}, rope (linear or yarn), rope_factor and "
            f"window, but it is {json.dumps(record)[:200]}."
        )
