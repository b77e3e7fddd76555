"""Structured output through the OpenAI SDK, in every endpoint."""

import json
import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel

from support.in_process import serving_in_process
from support.models import VOCABULARY, add_tokens, write_model
from support.requests import HELLO, PLACE


class Verdict(BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


def test_structured_output_parses_in_every_endpoint(server):
    asked = {"model": server.model, "messages": HELLO, "response_format": Verdict}
    choices = server.sdk.chat.completions.parse(**asked, n=4).choices
    assert [type(choice.message.parsed) for choice in choices] == [Verdict] * 4
    assert isinstance(
        server.sdk.responses.parse(model=server.model, input="the", text_format=Verdict).output_parsed,
        Verdict,
    )
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    jsonschema.validate(
        json.loads(server.complete("the", response_format=form, max_tokens=99).json()["choices"][0]["text"]),
        PLACE,
    )


def test_json_object_gives_an_object(server):
    closers = server.http.post("/tokenize", json={"prompt": '"}0', "add_special_tokens": False}).json()[
        "tokens"
    ]
    fields = {
        "response_format": {"type": "json_object"},
        "logit_bias": dict.fromkeys(closers[:2], 8),
        "max_tokens": 900,
    }
    for choice in server.chat(HELLO, **fields, n=4, seed=0).json()["choices"]:
        assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "[0-9]{2}/[a-c]\\n"}}, "[0-9]{2}/[a-c]\n"),
        ({"structured_outputs": {"choice": ["yes", 'a "no"', "<|end|>"]}}, 'yes|a "no"|<\\|end\\|>'),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_regex": "x+y"}, "x+y"),
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_json": {"const": 1}}, "1"),
    ],
    ids=str,
)
def test_vllms_constraints_hold_in_chat_and_completions(server, fields, pattern):
    fields = fields | {"n": 6, "seed": 0, "max_tokens": 99}
    texts = [choice["text"] for choice in server.complete("the", **fields).json()["choices"]]
    texts += [choice["message"]["content"] for choice in server.chat(HELLO, **fields).json()["choices"]]
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_a_model_reasons_freely_before_its_schema(scripted):
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    server = scripted("<think>\n391 - 133\n</think>\n\n258")
    reply = server.chat(HELLO, response_format=form, reasoning_effort="high", max_tokens=99).json()
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("391 - 133", "258")


def test_a_schema_works_when_the_tokenizer_has_more_tokens_than_the_model(tmp_path):
    add_tokens(write_model(tmp_path), [f"<extra{index}>" for index in range(VOCABULARY)])
    with serving_in_process(tmp_path) as server:
        assert in_schema(server, {"const": "a"}).json()["choices"][0]["text"] == '"a"'


def in_schema(server, schema):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return server.complete("the", response_format=form, max_tokens=30)


def test_a_schema_may_spell_a_control_token(server):
    assert in_schema(server, {"const": "a <|end|>"}).json()["choices"][0]["text"] == '"a <|end|>"'


@pytest.mark.slow
@pytest.mark.parametrize("keyword", ["items", "additionalProperties", "allOf"])
@pytest.mark.parametrize(("links", "nesting"), [(5000, 1), (240, 1), (190, 1), (16, 55), (18, 25)])
def test_a_long_chain_of_references_never_ends_the_server(server, keyword, links, nesting):
    definitions = {str(links): {"type": "null"}}
    for link in range(links):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(nesting):
            schema = {keyword: [schema] if keyword == "allOf" else schema}
        definitions[str(link)] = schema
    status = in_schema(server, {"$ref": "#/$defs/0", "$defs": definitions}).status_code
    assert status == 400 or (status == 200 and links < 5000)


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"const": 10**22}])
def test_a_schema_that_cannot_be_followed_is_the_clients_error(server, schema):
    assert in_schema(server, schema).status_code == 400
