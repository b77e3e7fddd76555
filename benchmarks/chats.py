"""Time the server's own work on a large tool call and a long history, through each chat API.

    python benchmarks/chats.py

The tokenizer and the template are SmolLM3's. A script stands in for the model, so the times hold all but
the forward pass: HTTP, templating, tokenizing, scheduling, sampling, parsing and serializing.
"""

import gc
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from longreach_engine.model.checkpoint.download import download_config_files
from support.in_process import serving_in_process
from support.models import write_model

type Json = dict[str, Any]

TEXT = "\n".join(topics.values())
TOKENIZER_FILES = ["tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
TOOL = {"name": "write", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
QUESTION = {"role": "user", "content": "Copy the manual."}


def chat(turns: list[tuple[str, str, str]]) -> Json:
    messages: list[Json] = [QUESTION]
    for call_id, text, result in turns:
        call = {"id": call_id, "function": {"name": "write", "arguments": json.dumps({"text": text})}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def responses(turns: list[tuple[str, str, str]]) -> Json:
    items: list[Json] = [QUESTION]
    for call_id, text, result in turns:
        call = {"call_id": call_id, "name": "write", "arguments": json.dumps({"text": text})}
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
    return {"input": items, "tools": [{"type": "function", **TOOL}]}


def messages(turns: list[tuple[str, str, str]]) -> Json:
    history: list[Json] = [QUESTION]
    for call_id, text, result in turns:
        call = {"type": "tool_use", "id": call_id, "name": "write", "input": {"text": text}}
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]
    return {"messages": history, "tools": [{"name": "write", "input_schema": TOOL["parameters"]}]}


APIS = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}


def timed(http: httpx.Client, path: str, body: Json, expected: str) -> float:
    started = time.perf_counter()
    reply = http.post(path, json=body | {"stream": True}).raise_for_status()
    seconds = time.perf_counter() - started
    assert expected in reply.text
    return seconds


def history(count: int) -> list[tuple[str, str, str]]:
    return [
        (f"call_{at}", TEXT[at : at + 200], TEXT[at + 200 : at + 600]) for at in range(0, 600 * count, 600)
    ]


def main() -> None:
    source = download_config_files("HuggingFaceTB/SmolLM3-3B")
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(
            Path(folder), vocab_size=128_256, eos_token_id=128_012, max_position_embeddings=2**18
        )
        for file in (file for pattern in TOKENIZER_FILES for file in source.glob(pattern)):
            shutil.copy(file, model)
        with serving_in_process(model, max_context=2**18, kv_memory=2**30, speculation="none") as server:
            gc.freeze()  # as `longreach serve` does
            for size in (10_000, 100_000):
                call = json.dumps({"name": "write", "arguments": {"text": TEXT[:size]}}, ensure_ascii=False)
                server.script(f"<tool_call>\n{call}\n</tool_call>")
                tokens = len(server.service.tokenizer.encode(call))
                for path, build in APIS.items():
                    seconds = timed(server.http, path, build([]), '"name":"write"')
                    print(f"{path}, a call of {size // 1000} kB: {seconds:.2f} s for {tokens} tokens")
            server.script("Done")
            for count in (50, 500):
                for path, build in APIS.items():
                    salt = {"cache_salt": f"{path} {count}"}
                    first, following = (
                        timed(server.http, path, build(history(turns)) | salt, "Done")
                        for turns in (count, count + 1)
                    )
                    print(f"{path}, {count} turns: {first:.3f} s, and the next {following:.3f} s")


if __name__ == "__main__":
    main()
