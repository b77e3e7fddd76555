"""The HTTP server's settings. This module must import quickly, since the command line is built from it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from longreach_engine import StartupError
from longreach_engine.config import Flag

Truncation = Literal["auto", "disabled"]


@dataclass(frozen=True)
class ServerSettings:
    """Each field with a `Flag` is a flag of `longreach serve`, and a LONGREACH_* variable."""

    model: str  # takes the value of the engine's MODEL argument
    host: Annotated[str, Flag("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Flag("0 takes any free port.", min=0, max=65535)] = 8000
    api_keys: Annotated[
        tuple[str, ...], Flag("Require this key. Repeat it for more; each has its own cache.", name="api_key")
    ] = field(default=(), repr=False)
    truncation: Annotated[
        Truncation, Flag("Whether to cut or refuse an overlong prompt.", listed_after="rope_base")
    ] = "auto"
    max_queue: Annotated[
        int, Flag("Replies running or waiting, at most.", min=1, listed_after="step_time")
    ] = 1024
    keep_alive: Annotated[
        float,
        Flag(
            "Seconds of silence before a stream gets a comment; 0 for never.", min=0, listed_after="max_queue"
        ),
    ] = 10

    def __post_init__(self) -> None:
        if not all(key and key == key.strip() for key in self.api_keys):
            raise StartupError("An --api-key is empty, or starts or ends with a space.")
