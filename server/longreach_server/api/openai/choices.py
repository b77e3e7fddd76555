"""The wire format that completions and chat share: an envelope around a list of choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from longreach_engine import EngineError
from longreach_server.api.context import RequestContext
from longreach_server.api.errors import describe
from longreach_server.api.openai.choices_request import ChoicesRequest
from longreach_server.api.reply import Reply, context_report, encode, new_id
from longreach_server.api.schema import Json
from longreach_server.generation import Delta, Job


class Choices(ABC):
    keep_alives_per_heartbeat = 6
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the `object` field of a whole reply, and of a chunk

    def __init__(self, context: RequestContext, request: ChoicesRequest, jobs: list[Job]) -> None:
        self._context = context
        self._request = request.reply_fields()
        self._jobs = jobs
        self._tokenizer = context.service.tokenizer
        self._envelope = {
            "id": new_id(f"{self.id_prefix}-"),
            "object": self.objects[request.stream],
            "created": int(time.time()),
            "model": request.model or context.service.model,
        }
        self._first_chunk_fields: Json = {"context": context_report(context.service, jobs[:: request.n])}
        self._started: set[int] = set()
        self._prompt_tokens = sum(len(job.prompt.tokens) for job in jobs[:: request.n])
        self._cached_tokens = self._kept_tokens = self._completion_tokens = 0
        self._reasoning_tokens = [0] * len(jobs)

    def reply(self) -> Reply:
        request = self._request
        return Reply(self._context, self._jobs, self, request.stream, request.return_progress)

    @abstractmethod
    def content(self, index: int, deltas: list[Delta], first: bool) -> Json:
        """A choice's text and logprobs. With no deltas, a choice that adds nothing."""

    def whole(self, deltas: list[list[Delta]]) -> Json:
        choices = [self._choice(index, own) for index, own in enumerate(deltas)]
        return self._envelope | {"choices": choices, "usage": self._usage()} | self._first_chunk_fields

    def opening(self) -> Iterator[bytes]:
        yield from ()  # benchmark clients would time a role-only chunk as the first token

    def delta(self, index: int, delta: Delta) -> Iterator[bytes]:
        yield self._chunk([self._choice(index, [delta])])

    def progress(self, index: int, progress: Json) -> Iterator[bytes]:
        yield self._chunk([self._empty_choice(index)], prompt_progress=progress)

    def heartbeat(self) -> Iterator[bytes]:
        yield self._chunk([self._empty_choice(0)])

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        if error:
            yield b"data: %b\n\n" % encode(describe(error).openai_body())
        elif self._request.stream_options.include_usage:
            yield self._chunk([], usage=self._usage())
        yield b"data: [DONE]\n\n"

    def _token_text(self, token: int) -> str:
        """A token's text or, as OpenAI writes part of a character, its bytes."""
        spelling = self._tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _generated_tokens(self, index: int, deltas: list[Delta]) -> list[Delta]:
        return [] if self._jobs[index].prefill_only else deltas

    def _choice(self, index: int, deltas: list[Delta]) -> Json:
        first, generated = index not in self._started, self._generated_tokens(index, deltas)
        self._started.add(index)
        self._completion_tokens += len(generated)
        self._reasoning_tokens[index] = deltas[-1].reasoning_tokens
        if first and index % self._request.n == 0:
            self._cached_tokens += deltas[0].output.cached_tokens
            self._kept_tokens += deltas[0].output.kept_tokens
        choice = {
            "index": index,
            **self.content(index, deltas, first),
            "finish_reason": deltas[-1].finish_reason,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = [delta.output.token for delta in generated]
        return choice

    def _empty_choice(self, index: int) -> Json:
        return {"index": index, **self.content(index, [], first=False), "finish_reason": None}

    def _chunk(self, choices: list[Json], **extra: Json) -> bytes:
        chunk = self._envelope | {"choices": choices} | self._first_chunk_fields
        options = self._request.stream_options
        self._first_chunk_fields = {}
        if options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return b"data: %b\n\n" % encode(chunk | extra)

    def _usage(self) -> Json:
        kept = {"kept_tokens": self._kept_tokens} if self._request.pins_prompt else {}
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens, **kept},
            "completion_tokens_details": {"reasoning_tokens": sum(self._reasoning_tokens)},
        }
