from contextlib import ExitStack
from functools import cache

import pytest

from support.chats import TEMPLATES, write_template
from support.in_process import serving_in_process
from support.models import write_model


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """scripted(reply, template) is a server whose model writes that reply."""
    with ExitStack() as stack:

        @cache
        def server_for(template):
            folder = write_model(tmp_path_factory.mktemp(template), max_position_embeddings=4096)
            model = write_template(folder, TEMPLATES[template])
            return stack.enter_context(serving_in_process(model, max_context=4096, kv_memory=64 << 20))

        def script(reply, template="hermes"):
            server_for(template).script(reply)
            return server_for(template)

        yield script
