"""The tokenizer, chat template and generation config: whose are used, and when bad ones are refused."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from longreach_engine import StartupError
from longreach_engine.config import CheckpointInfo
from longreach_server.checkpoint import read_text_config
from longreach_server.settings import ServerSettings
from support.adapters import write_adapter
from support.hub import serving_hub
from support.models import TEMPLATE, VOCABULARY, add_tokens, write_model, write_tokenizer
from support.serving import COMMAND, serving

TUNED_TEMPLATE = TEMPLATE.replace("<|turn|>", "<|speaker|>")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def read(*folders, vocabulary=VOCABULARY):
    return read_text_config(CheckpointInfo(folders, vocabulary), ServerSettings("model"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", '{"version": ', "tokenizer.json"),
        ("tokenizer_config.json", '{"version": ', "tokenizer_config.json"),
        ("tokenizer_config.json", '{"bos_token": {}}', "tokenizer in"),
        ("chat_template.jinja", "{% if %}", "chat template"),
        ("generation_config.json", '{"temperature": "hot"}', "generation_config.json: temperature"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    (write_tokenizer(tmp_path) / name).write_text(content)
    with pytest.raises(StartupError, match=cause):
        read(tmp_path)


def test_only_tokens_that_no_prompt_needs_may_lie_beyond_the_models(tmp_path):
    add_tokens(write_tokenizer(tmp_path), controls=["<pad>", "<|speaker|>"])
    size = read(tmp_path).tokenizer.id_of("<pad>")
    assert read(tmp_path, vocabulary=size).tokenizer.id_of("<|speaker|>") == size + 1
    with pytest.raises(StartupError, match=f"the id {size - 1}, but the model has {size - 1} tokens"):
        read(tmp_path, vocabulary=size - 1)
    (tmp_path / "chat_template.jinja").write_text(TUNED_TEMPLATE)
    with pytest.raises(StartupError, match="speaker"):
        read(tmp_path, vocabulary=size)


def test_each_file_beside_an_adapter_replaces_only_its_own_kind(tiny, tmp_path):
    assert read(tmp_path, tiny).template.source == TEMPLATE
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TUNED_TEMPLATE}))
    assert read(tmp_path, tiny).template.source == TUNED_TEMPLATE
    (tmp_path / "added_tokens.json").write_text('{"<|speaker|>": 399}')
    with pytest.raises(StartupError, match=r"adds the token .* but has no tokenizer\.json"):
        read(tmp_path, tiny)
    add_tokens(write_tokenizer(tmp_path), controls=["<|speaker|>"])
    (tmp_path / "tokenizer_config.json").write_text("{}")
    text = read(tmp_path, tiny)
    assert text.template.source == TEMPLATE and text.tokenizer.id_of("<|speaker|>")


@pytest.mark.slow
def test_an_adapter_on_the_hub_is_served_with_what_its_trainer_saved(tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(write_model(tmp_path / "model"))
    model = write_model(tmp_path / "model", vocab_size=len(tokenizer))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|speaker|>", "<|done|>"]})
    tokenizer.chat_template, adapter = TUNED_TEMPLATE, tmp_path / "adapter"
    adapted = write_adapter(
        model, adapter, vocabulary=len(tokenizer), modules_to_save=["embed_tokens", "lm_head"]
    )
    tokenizer.save_pretrained(adapter)
    done = len(tokenizer) - 1
    GenerationConfig(do_sample=False, eos_token_id=done).save_pretrained(adapter)
    messages = [{"role": "user", "content": "the river"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = adapted.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]

    flags = "--adapter", "owner/adapter", "--dtype", "float32"
    with serving_hub(tmp_path, monkeypatch) as hub:
        for hub.is_silent in (lambda path: False, lambda path: True):
            with serving("owner/model", *flags, env=os.environ | hub.env) as server:
                assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == prompt
                reply = server.complete(prompt, max_tokens=4, return_token_ids=True).json()
                assert reply["choices"][0]["token_ids"] == expected.tolist()
                assert server.chat(messages, logit_bias={done: 100}).json()["usage"]["completion_tokens"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", "{% if %}", "chat template"),
        ("generation_config.json", '{"top_p": 7}', "top_p"),
    ],
)
def test_a_bad_file_ends_start_up_without_waiting_for_the_weights(
    tiny, tmp_path, monkeypatch, name, content, cause
):
    (shutil.copytree(tiny, tmp_path / "model") / name).write_text(content)
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.is_silent = lambda path: path.endswith(".safetensors")
        command = [*COMMAND, "owner/model", "--port", "0"]
        result = subprocess.run(
            command, env=os.environ | hub.env, capture_output=True, text=True, timeout=100
        )
    assert result.returncode == 1 and cause in result.stderr.splitlines()[-1]
