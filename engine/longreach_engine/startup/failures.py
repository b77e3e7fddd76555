"""Turning an unexpected error at start-up into one line that names its cause."""

import logging
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longreach_engine.errors import StartupError

logger = logging.getLogger(__name__)

_MAX_MESSAGE_CHARACTERS = 600  # a compiler's error can hold a whole kernel


@contextmanager
def as_startup_error() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        logger.exception("The engine failed to start.")
        raise StartupError(f"The engine failed to start. {describe(error)}") from error


def describe(error: BaseException) -> str:
    if isinstance(error, StartupError):
        return str(error)
    error = _first_error(error)
    headers = Path(sysconfig.get_path("include"))
    if _is_failed_c_build(error) and not (headers / "Python.h").exists():
        return (
            f"Triton needs Python's C headers, and {headers} has no Python.h. "
            f"Install them: on Debian or Ubuntu, python{sysconfig.get_python_version()}-dev."
        )
    if "Failed to find C compiler" in str(error):
        return "Triton needs a C compiler, and finds none. Install gcc, or name another in CC."
    if _is_failed_c_build(error):
        return "The C compiler failed to build Triton's launcher. Its errors are above."
    # Triton's CompilationError keeps its message apart from the source that it quotes.
    message = " ".join((getattr(error, "error_message", None) or str(error)).split())
    return f"{type(error).__name__}: {message[:_MAX_MESSAGE_CHARACTERS].rstrip('.')}."


def _first_error(error: BaseException) -> BaseException:
    """Triton wraps an error once for each calling kernel, and a failed capture raises again as it ends."""
    while earlier := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        if isinstance(earlier, LookupError | AttributeError) and not error.__cause__:
            break  # only a cache miss, in whose handler the real work ran
        error = earlier
    return error


def _is_failed_c_build(error: BaseException) -> bool:
    return isinstance(error, subprocess.CalledProcessError) and "-shared" in error.cmd
