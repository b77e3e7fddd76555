import pytest

from support.in_process import serving_in_process


@pytest.fixture(scope="session")
def server(tiny):
    with serving_in_process(tiny, kv_memory=32 << 20) as running:
        yield running
