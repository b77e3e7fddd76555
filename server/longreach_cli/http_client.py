"""Calling an OpenAI-style server, ours or another's, as the commands other than `serve` do."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal

import httpx

Json = dict[str, Any]
Api = Literal["completions", "chat"]

_CONNECT_SECONDS = 10  # a reply may take any time: it follows a long prompt
_BUSY_SECONDS = 1800  # how long a request may be turned away


class CommandError(Exception):
    """A command cannot go on. The message is one line that names the cause."""


class Remote:
    def __init__(self, url: str, api_key: str | None, model: str | None, api: Api) -> None:
        self.url, self.api = url.rstrip("/").removesuffix("/v1") + "/v1", api
        keys = (api_key or "").split()  # `serve` reads a list from the same variable
        headers = {b"Authorization": f"Bearer {keys[0]}".encode()} if keys else {}
        self._http = httpx.Client(
            headers=headers, timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS), limits=httpx.Limits()
        )
        cards = {card["id"]: card for card in self._json(self._send(f"{self.url}/models")).get("data", [])}
        if model is None and len(cards) != 1:
            raise CommandError(f"{self.url} lists {len(cards)} models. Name one with --model.")
        self.model: str = model or next(iter(cards))
        self.limit: int | None = cards.get(self.model, {}).get("max_model_len")
        self.window: int | None = cards.get(self.model, {}).get("window")
        # Servers that state a limit would otherwise take the checkpoint's repetition penalty.
        self._greedy = {"temperature": 0} | ({"repetition_penalty": 1} if self.limit else {})

    def complete(self, prompt: str, opening: str = "", **fields: Any) -> Json:
        """A greedy reply. A completion starts with `opening`; a chat model chooses its own words."""
        path = "chat/completions" if self.api == "chat" else "completions"
        body = self._body(prompt + opening * (self.api != "chat")) | self._greedy | fields
        reply = self._json(self._send(f"{self.url}/{path}", body))
        if not (reply.get("choices") and reply.get("usage")):
            raise CommandError(f"{self.url}/{path} gave a reply without choices or usage.")
        return _uncut(reply)

    def stream(self, prompt: str, **fields: Any) -> Iterator[tuple[str, bool]]:
        """A greedy chat reply as it is written: each piece, and whether the reply is cut short there."""
        url, body = f"{self.url}/chat/completions", self._body(prompt) | self._greedy | {"stream": True}
        with _reaching(url), closing(self._send(url, body | fields, stream=True)) as response:
            if not response.is_success:
                response.read()
                self._json(response)
            for line in _lines(response):
                if (data := line.removeprefix("data:").strip()) == "[DONE]":
                    return
                event = _uncut(json.loads(data)) if line.startswith("data:") else {}
                if "error" in event:
                    raise CommandError(f"{url} failed in mid-reply: {event['error']}")
                for choice in event.get("choices", []):
                    yield choice["delta"].get("content") or "", choice.get("finish_reason") == "length"
        raise CommandError(f"{url} ended its reply early.")

    def count(self, prompt: str) -> int:
        """A prompt's tokens. A server without vLLM's /tokenize has to read the prompt to tell."""
        response = self._send(f"{self.url.removesuffix('/v1')}/tokenize", self._body(prompt))
        count = self._json(response).get("count") if response.is_success else None
        return int(count or self.complete(prompt, max_tokens=1)["usage"]["prompt_tokens"])

    def _body(self, prompt: str) -> Json:
        given = (
            {"messages": [{"role": "user", "content": prompt}]} if self.api == "chat" else {"prompt": prompt}
        )
        return {"model": self.model, **given}

    def _send(self, url: str, body: Json | None = None, stream: bool = False) -> httpx.Response:
        """A full server is asked again when it says."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            with _reaching(url):
                request = self._http.build_request("POST" if body else "GET", url, json=body)
                response = self._http.send(request, stream=stream)
            wait = response.headers.get("retry-after", "")
            if response.status_code != 429 or not wait.isdecimal() or time.monotonic() + int(wait) > deadline:
                return response
            response.close()
            time.sleep(max(int(wait), 0.1))

    def _json(self, response: httpx.Response) -> Json:
        try:
            content = response.json()
        except ValueError:
            content = None
        if response.is_success and isinstance(content, dict):
            return content
        error = content.get("error") if isinstance(content, dict) else None
        said = str(error.get("message")) if isinstance(error, dict) else response.text
        raise CommandError(f"{response.url} answered {response.status_code}: {' '.join(said.split())[:300]}")


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
        raise CommandError(f"No answer from {url} ({error}). Start a server, or check --url.") from None


def _lines(response: httpx.Response) -> Iterator[str]:
    """httpx's own would also split at separators such as U+2028, which JSON may hold."""
    rest = ""
    for text in response.iter_text():
        *lines, rest = (rest + text).split("\n")
        yield from lines


def _uncut(reply: Json) -> Json:
    if dropped := reply.get("context", {}).get("dropped_tokens"):
        raise CommandError(f"The server cut {dropped:,} tokens from a prompt. Choose shorter lengths.")
    return reply


def text_of(reply: Json, remedy: str = "Use --api completions.") -> str:
    choice = reply["choices"][0]
    message = choice.get("message", {})
    if not message.get("content") and (message.get("reasoning") or message.get("reasoning_content")):
        raise CommandError(f"The model spends its reply on reasoning. {remedy}")
    return str(choice.get("text") or message.get("content") or "")
