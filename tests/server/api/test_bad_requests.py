import json

import pytest

from longreach_server.api.middleware import MAX_BODY
from support.models import VOCABULARY

JSON = {"content-type": "application/json"}
USER = {"role": "user", "content": "the"}
SHARED = [
    {"max_tokens": -1},
    {"max_tokens": "5"},
    {"max_tokens": True},
    {"temperature": -1},
    {"temperature": float("nan")},
    {"temperature": float("inf")},
    {"temperature": 10**400},
    {"top_p": 2},
    {"top_k": -2},
    {"min_p": 1.5},
    {"seed": 0.5},
    {"stop": [""]},
    {"stop": [1]},
    {"stop": ["a"] * 65},
    {"stop": "\ud800"},
    {"stop_token_ids": [VOCABULARY]},
    {"cache_salt": 5},
    {"truncation": "left"},
    {"stream_options": []},
    {"n": 0},
    {"n": 129},
    {"best_of": 2},
    {"logit_bias": {"1": 101}},
    {"logit_bias": {"1": float("nan")}},
    {"logit_bias": {"one": 1}},
    {"logit_bias": {str(VOCABULARY): 1}},
    {"logit_bias": dict.fromkeys(range(5000), "")},
    {"min_tokens": 2, "stop_token_ids": list(range(VOCABULARY))},
    {"presence_penalty": 3},
    {"frequency_penalty": float("-inf")},
    {"repetition_penalty": 0},
    {"min_tokens": 9, "max_tokens": 8},
    {"truncate_prompt_tokens": 0},
    {"cache_salt": "\ud800"},
    {"guided_regex": "("},
    {"guided_choice": []},
    {"guided_regex": "a", "response_format": {"type": "json_object"}},
    {"structured_outputs": {"grammar": "a"}},
    {"response_format": {"type": "yaml"}},
    {"response_format": {"type": "json_schema"}},
    *(
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        for schema in (
            {"type": "banana"},
            {"$ref": "#/nowhere"},
            {"const": float("nan")},
            {"const": "\ud800"},
            {"type": "string", "pattern": "("},
            {"description": "x" * 2**20},
            json.loads('{"items":' * 70 + "{}" + "}" * 70),
        )
    ),
]
COMPLETIONS = [
    *(
        {"prompt": bad}
        for bad in (
            None,
            5,
            [],
            [VOCABULARY],
            [-1],
            [2**70],
            [1.5],
            [1, "a"],
            "\udc00",
            ["a", [VOCABULARY]],
            ["a"] * 1025,
        )
    ),
    {"logprobs": 21},
    {"suffix": "a"},
]
CHATS = [
    {"messages": []},
    {"messages": "the"},
    {"messages": [{"role": "king", "content": "the"}]},
    {"messages": [{"role": "user"}]},
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    {
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": 5}}]}
        ]
    },
    {"thinking_token_budget": -1},
    {"chat_template_kwargs": {"messages": []}},
    {"top_logprobs": 2},
    {"max_completion_tokens": 0},
    {"tools": [{"type": "function"}]},
    {"tools": [{"type": "function", "function": {"name": 'a"b'}}]},
    {"tool_choice": "required"},
    {"tool_choice": {"type": "function", "function": {"name": "absent"}}},
    {"chat_template_kwargs": {"a": "\ud800"}},
    {"continue_final_message": True, "add_generation_prompt": True},
]


def error_of(response, status=400):
    assert response.status_code == status
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize(
    ("path", "fields"),
    [("completions", fields) for fields in SHARED + COMPLETIONS]
    + [("chat/completions", fields) for fields in SHARED + CHATS],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_field_is_named_before_any_stream_starts(server, path, fields):
    body = json.dumps({"prompt": "the", "messages": [USER], "stream": True} | fields)
    error = error_of(server.http.post(f"/v1/{path}", content=body, headers=JSON))
    assert error["param"] == next(iter(fields))
    assert error["param"] in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000], ids=lambda body: ascii(body[:5])
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert "body" in error_of(server.http.post("/v1/completions", content=body, headers=JSON))["message"]


def test_a_body_over_the_limit_is_refused_with_or_without_a_length(server):
    for content in (b" " * (MAX_BODY + 1), iter([b" " * MAX_BODY, b" "])):
        assert (
            "16 MiB"
            in error_of(server.http.post("/v1/completions", content=content, headers=JSON), 413)["message"]
        )


def test_unknown_models_paths_and_methods_get_the_same_shape(server):
    assert error_of(server.complete("the", model="other"), 404)["code"] == "model_not_found"
    error_of(server.http.get("/v1/nothing"), 404)
    error_of(server.http.get("/v1/completions"), 405)


@pytest.mark.slow
def test_a_neighbour_finishes_while_bad_requests_are_refused(server):
    body = {"prompt": "the", "max_tokens": 900, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as neighbour:
        error_of(server.complete([VOCABULARY]))
        assert neighbour.read().count(b"data: ") == 901
