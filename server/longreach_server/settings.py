"""The HTTP server's settings. This module must import quickly, since the command line is built from it."""

import os
import re
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any, Literal

from longreach_engine import StartupError
from longreach_engine.config import Flag

Truncation = Literal["auto", "disabled"]
LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

RESERVED_TEMPLATE_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
)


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
    served_model_names: Annotated[
        tuple[str, ...],
        Flag(
            "The model's name in the API. Repeat it for more.",
            name="served_model_name",
            shown_default="MODEL",
            listed_after="keep_alive",
        ),
    ] = ()
    chat_template: Annotated[
        str | None,
        Flag(
            "A Jinja file to use as the chat template.",
            shown_default="the checkpoint's",
            listed_after="served_model_name",
        ),
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any], Flag("Default variables for the chat template.", listed_after="chat_template")
    ] = field(default_factory=dict)
    chat_template_date: Annotated[
        str | None,
        Flag(
            "The date that the chat template prints, as YYYY-MM-DD. A new date voids the cache.",
            shown_default="today",
            listed_after="chat_template_kwargs",
        ),
    ] = None
    allowed_origins: Annotated[
        tuple[str, ...],
        Flag(
            "A web origin whose pages may call the API (CORS), or *. Repeat it for more.",
            shown_default="none",
            listed_after="chat_template_date",
        ),
    ] = ()
    log_level: Annotated[
        LogLevel,
        Flag("The least severe lines to log. info has each request.", listed_after="allowed_origins"),
    ] = "info"
    log_format: Annotated[LogFormat, Flag("How the log is written to stderr.", listed_after="log_level")] = (
        "text"
    )

    def __post_init__(self) -> None:
        if not all(key and key == key.strip() for key in self.api_keys):
            raise StartupError("An --api-key is empty, or starts or ends with a space.")
        if not all(self.served_model_names):
            raise StartupError("A --served-model-name is empty.")
        if self.chat_template and not os.access(self.chat_template, os.R_OK):
            raise StartupError(f"--chat-template takes a file, and cannot read {self.chat_template[:200]!r}.")
        if reserved := RESERVED_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs):
            raise StartupError(f"--chat-template-kwargs cannot set {min(reserved)}.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s,]+", origin):
                raise StartupError(
                    f"--allowed-origins has {origin!r}; use a form such as https://example.com, or *."
                )
        _ = self.template_date

    @property
    def template_date(self) -> date | None:
        try:
            return date.fromisoformat(self.chat_template_date) if self.chat_template_date else None
        except ValueError:
            raise StartupError(
                f"--chat-template-date is {self.chat_template_date!r}; use YYYY-MM-DD."
            ) from None
