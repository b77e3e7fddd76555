"""The client that `ask` and `eval` use to call any OpenAI-compatible server."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal, NamedTuple

import httpx
from httpx_sse import EventSource

from longreach_cli.errors import CommandError

type Json = dict[str, Any]
Api = Literal["completions", "chat"]

_CONNECT_TIMEOUT_SECONDS = 10  # there is no read timeout, since a long prefill can take any time
_RETRY_SECONDS = 1800  # how long to keep retrying a request that gets 429


class Delta(NamedTuple):
    """One piece of a streamed reply."""

    text: str
    hit_max_tokens: bool


class ApiClient:
    """Calls one model of one server. All decoding is greedy."""

    def __init__(self, url: str, api_key: str | None, model: str | None, api: Api) -> None:
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.api = api
        keys = (api_key or "").split()  # `serve` reads a list of keys from the same variable
        self._http = httpx.Client(
            headers={b"Authorization": f"Bearer {keys[0]}".encode()} if keys else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            limits=httpx.Limits(),
        )
        cards = {card["id"]: card for card in _json_body(self._send(f"{self.url}/models")).get("data", [])}
        if model is None and len(cards) != 1:
            raise CommandError(f"{self.url} lists {len(cards)} models. Name one with --model.")
        self.model: str = model or next(iter(cards))
        card = cards.get(self.model, {})
        self.limit: int | None = card.get("max_model_len")
        self.window: int | None = card.get("window")  # the length that the model was trained for
        self._greedy: Json = {"temperature": 0}
        if self.limit:  # like vLLM, such a server would apply the checkpoint's repetition penalty
            self._greedy["repetition_penalty"] = 1

    def complete(self, prompt: str, answer_prefix: str = "", **fields: Any) -> Json:
        """The response's body. Only the completions API can begin the reply with `answer_prefix`."""
        if self.api == "chat":
            url = f"{self.url}/chat/completions"
        else:
            url, prompt = f"{self.url}/completions", prompt + answer_prefix
        reply = _json_body(self._send(url, self._prompt_fields(prompt) | self._greedy | fields))
        if not (reply.get("choices") and reply.get("usage")):
            raise CommandError(f"{url} gave a reply without choices or usage.")
        _check_not_truncated(reply)
        return reply

    def stream_chat(self, prompt: str, **fields: Any) -> Iterator[Delta]:
        url = f"{self.url}/chat/completions"
        body = self._prompt_fields(prompt) | self._greedy | {"stream": True} | fields
        with _connection_errors(url), closing(self._send(url, body, stream=True)) as response:
            if not response.is_success:
                response.read()
                raise _response_error(response)
            for event in EventSource(response).iter_sse():
                if event.data.strip() == "[DONE]":
                    return
                chunk = event.json() if event.data else {}
                _check_not_truncated(chunk)
                if "error" in chunk:
                    raise CommandError(f"{url} failed in mid-reply: {chunk['error']}")
                for choice in chunk.get("choices", []):
                    yield Delta(choice["delta"].get("content") or "", choice.get("finish_reason") == "length")
        raise CommandError(f"{url} ended its reply early.")

    def count_tokens(self, prompt: str) -> int:
        """On a server without vLLM's /tokenize, this costs a prefill of the prompt."""
        response = self._send(f"{self.url.removesuffix('/v1')}/tokenize", self._prompt_fields(prompt))
        count = _json_body(response).get("count") if response.is_success else None
        return int(count or self.complete(prompt, max_tokens=1)["usage"]["prompt_tokens"])

    def _prompt_fields(self, prompt: str) -> Json:
        if self.api == "chat":
            return {"model": self.model, "messages": [{"role": "user", "content": prompt}]}
        return {"model": self.model, "prompt": prompt}

    def _send(self, url: str, body: Json | None = None, stream: bool = False) -> httpx.Response:
        """POST the body, or GET if there is none. A 429 is retried after its Retry-After."""
        deadline = time.monotonic() + _RETRY_SECONDS
        while True:
            with _connection_errors(url):
                request = self._http.build_request("POST" if body else "GET", url, json=body)
                response = self._http.send(request, stream=stream)
            retry_after = response.headers.get("retry-after", "")
            retryable = response.status_code == 429 and retry_after.isdecimal()
            if not retryable or time.monotonic() + int(retry_after) > deadline:
                return response
            response.close()
            time.sleep(max(int(retry_after), 0.1))


def reply_text(reply: Json, reasoning_remedy: str) -> str:
    """The text of a reply from either API. A reply that is all reasoning is an error."""
    choice = reply["choices"][0]
    message = choice.get("message", {})
    if not message.get("content") and (message.get("reasoning") or message.get("reasoning_content")):
        raise CommandError(f"The model spends its reply on reasoning. {reasoning_remedy}")
    return str(choice.get("text") or message.get("content") or "")


@contextmanager
def _connection_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
        raise CommandError(f"No answer from {url} ({error}). Start a server, or check --url.") from None


def _json_body(response: httpx.Response) -> Json:
    body = _json_object(response)
    if body is None or not response.is_success:
        raise _response_error(response)
    return body


def _json_object(response: httpx.Response) -> Json | None:
    try:
        body = response.json()
    except ValueError:
        return None
    return body if isinstance(body, dict) else None


def _response_error(response: httpx.Response) -> CommandError:
    error = (_json_object(response) or {}).get("error")
    message = str(error.get("message")) if isinstance(error, dict) else response.text
    one_line = " ".join(message.split())[:300]
    return CommandError(f"{response.url} answered {response.status_code}: {one_line}")


def _check_not_truncated(reply: Json) -> None:
    if dropped := reply.get("context", {}).get("dropped_tokens"):
        raise CommandError(f"The server cut {dropped:,} tokens from a prompt. Choose shorter lengths.")
