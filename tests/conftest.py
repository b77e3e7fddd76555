import pytest

pytest.register_assert_rewrite("support")

from support.models import LIMIT, write_model  # noqa: E402
from support.serving import serving  # noqa: E402


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(tiny):
    with serving(tiny, "--max-context", str(LIMIT), "--kv-memory", "16MiB") as running:
        yield running
