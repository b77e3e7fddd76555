"""The errors that the engine's users see. Each message is one line that names the cause."""


class StartupError(Exception):
    """The engine cannot start with this model and these settings."""


class RequestError(ValueError):
    """A request is invalid. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflowError(RequestError):
    """A prompt leaves no room for a reply."""

    def __init__(self, length: int, limit: int, field: str = "prompt") -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, including at least one for the "
            f"reply, but the prompt has {length}. Shorten it, or serve with a larger --max-context.",
            field,
        )
        self.length, self.limit = length, limit


class EngineError(RuntimeError):
    """The engine failed a valid request, or has stopped."""


class EngineUnavailableError(EngineError):
    """The engine has stopped or is shutting down. The request itself was not at fault."""


class GrammarError(EngineError):
    """A request's grammar failed to compile, or failed while the reply was generated."""
