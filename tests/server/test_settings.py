"""The flags for the model's name, its chat template and CORS."""

import pytest

from longreach_engine import StartupError
from longreach_server.settings import ServerSettings
from support.chats import TEMPLATES
from support.in_process import serving_in_process
from support.requests import HELLO

PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}


@pytest.fixture(scope="module")
def configured(tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "own.jinja"
    template.write_text(TEMPLATES["lists_tools"].replace("\n", "\r\n"), "utf-8-sig")
    settings = {
        "served_model_names": ("first", "second"),
        "chat_template": str(template),
        "chat_template_kwargs": {"enable_thinking": False},
        "chat_template_date": "2001-02-03",
        "allowed_origins": ("https://app.example",),
        "api_keys": ("key",),
    }
    with serving_in_process(tiny, **settings) as running:
        running.http.headers["authorization"] = "Bearer key"
        yield running


def test_each_served_name_is_listed_and_answers_in_place_of_the_checkpoints(configured, tiny):
    assert [card["id"] for card in configured.http.get("/v1/models").json()["data"]] == ["first", "second"]
    assert configured.chat(HELLO, model="second").json()["model"] == "second"
    assert configured.chat(HELLO, model=str(tiny)).status_code == 404
    assert configured.metric("vllm:prompt_tokens_total", model_name="first") > 0


def test_the_template_its_date_and_its_default_variables_are_used_unless_a_request_says_otherwise(configured):
    prompt = configured.prompt(messages=HELLO)
    assert prompt.startswith("<|turn|>03 February 2001") and prompt.endswith("</think>\n")
    for fields in ({"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}):
        assert configured.prompt(messages=HELLO, **fields).endswith("assistant\n")


def test_cors_is_off_by_default_and_then_allows_the_listed_origins_alone(configured, server):
    def allowed(to, origin):
        headers = PREFLIGHT | {"origin": origin, "authorization": ""}
        return to.http.options("/v1/chat/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    assert allowed(configured, "https://app.example") == "https://app.example"
    assert allowed(configured, "https://other.example") is allowed(server, "https://app.example") is None
    refusal = configured.http.get(
        "/v1/models", headers={"origin": "https://app.example", "authorization": ""}
    )
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (
        401,
        "https://app.example",
    )


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"served_model_names": ("",)}, "--served-model-name"),
        ({"chat_template": "{{ messages }}" * 100}, "--chat-template"),
        ({"chat_template_kwargs": {"messages": []}}, "--chat-template-kwargs"),
        ({"chat_template_date": "today"}, "--chat-template-date"),
        ({"allowed_origins": ("https://app.example/",)}, "--allowed-origins"),
    ],
)
def test_a_bad_setting_is_refused_by_its_flag(settings, flag):
    with pytest.raises(StartupError, match=flag):
        ServerSettings("model", **settings)
