from functools import cache

import pytest

from support.chats import TEMPLATES, Chat


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    @cache
    def chat(name, markers_are_tokens=True):
        return Chat.with_template(tmp_path_factory.mktemp(name), TEMPLATES[name], markers_are_tokens)

    return chat


@pytest.fixture(params=TEMPLATES)
def chat(request, chats):
    return chats(request.param)
