"""The longer window that an adapter was fine-tuned for, and the file beside the adapter that records it."""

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
    """The fields' names are the keys of the record, which is a stored format."""

    rope: ExtensionRule
    rope_factor: float
    window: int

    def apply(self, rope: RopeConfig) -> RopeConfig:
        """The result counts as the checkpoint's own RoPE, so `--rope` applies on top of it."""
        scaled = scale_for_tier(rope, Tiers(rope.window, self.rope, self.rope_factor), 1)
        return replace(scaled, window=self.window, short_frequencies=None)

    @property
    def cache_key(self) -> str:
        """Part of the disk cache's format: any change to this text loses users' stored entries."""
        return f"Stretch(rope={self.rope!r}, rope_factor={self.rope_factor!r}, window={self.window!r})"

    def record(self) -> str:
        return json.dumps({"format": _FORMAT, **asdict(self)}, indent=2) + "\n"

    @staticmethod
    def from_record(record: dict[str, Any]) -> "ContextExtension":
        match record:
            case {
                "format": 1,
                "rope": rule,
                "rope_factor": int(factor) | float(factor),
                "window": int(window),
            }:
                in_range = 1 <= factor < math.inf and window > 1
                if in_range and rule in get_args(ExtensionRule) and len(record) == 4:
                    return ContextExtension(rule, float(factor), window)
        raise StartupError(
            f"The adapter's {RECORD} must have format {_FORMAT}, rope (linear or yarn), rope_factor and "
            f"window, but it is {json.dumps(record)[:200]}."
        )
