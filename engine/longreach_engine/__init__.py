"""The Longreach engine: token ids in, token ids out."""

from longreach_engine.client import Engine
from longreach_engine.config import EngineConfig
from longreach_engine.errors import (
    ContextOverflowError,
    EngineError,
    EngineUnavailableError,
    GrammarError,
    RequestError,
    StartupError,
)
from longreach_engine.messages import Admission, EngineInfo, Logprobs, Output, Progress, Sampling

__all__ = [
    "Admission",
    "ContextOverflowError",
    "Engine",
    "EngineConfig",
    "EngineError",
    "EngineInfo",
    "EngineUnavailableError",
    "GrammarError",
    "Logprobs",
    "Output",
    "Progress",
    "RequestError",
    "Sampling",
    "StartupError",
]
