import pytest

from support.models import LIMIT
from support.serving import serving


@pytest.fixture(scope="session")
def server(tiny):
    """A real `longreach serve` process. Mark the tests that use it as slow."""
    with serving(tiny, "--max-context", str(LIMIT), "--kv-memory", "16MiB") as running:
        yield running
