"""The wire format that completions and chat share: an envelope around a list of choices."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from longreach_engine import EngineError
from longreach_server.api.errors import describe
from longreach_server.api.guard import Visit
from longreach_server.api.openai.fields import GenerationRequest
from longreach_server.api.reply import Reply, context_of, encode
from longreach_server.api.schema import Json
from longreach_server.generation import Job, Piece


class Choices(ABC):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # of a whole reply, and of a chunk

    def __init__(self, visit: Visit, request: GenerationRequest, jobs: list[Job]) -> None:
        self._visit = visit
        self._request = request
        self._jobs = jobs
        self._tokenizer = visit.service.tokenizer
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[request.stream],
            "created": int(time.time()),
            "model": visit.service.model,
        }
        self._unsent: Json = {"context": context_of(visit.service, jobs[:: request.n])}  # for the first chunk
        self._started: set[int] = set()
        self._prompt_tokens = sum(len(job.prompt.tokens) for job in jobs[:: request.n])
        self._cached_tokens = self._kept_tokens = self._generated = 0

    def reply(self) -> Reply:
        request = self._request
        return Reply(
            self._visit, self._jobs, self, self._unsent["context"], request.stream, request.return_progress
        )

    @abstractmethod
    def content(self, index: int, pieces: list[Piece], first: bool) -> Json:
        """A choice's text and logprobs. With no pieces, a choice that adds nothing."""

    def whole(self, pieces: list[list[Piece]]) -> Json:
        choices = [self._choice(index, own) for index, own in enumerate(pieces)]
        return self._envelope | {"choices": choices, "usage": self._usage()} | self._unsent

    def opening(self) -> Iterator[bytes]:
        yield from ()  # benchmarks take any chunk with choices for the first token

    def piece(self, index: int, piece: Piece) -> Iterator[bytes]:
        yield self._chunk([self._choice(index, [piece])])

    def progress(self, index: int, progress: Json) -> Iterator[bytes]:
        yield self._chunk([self._blank(index)], prompt_progress=progress)

    def heartbeat(self) -> Iterator[bytes]:
        yield self._chunk([self._blank(0)])

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        if error:
            yield b"data: %b\n\n" % encode(describe(error)[1])
        elif self._request.stream_options.include_usage:
            yield self._chunk([], usage=self._usage())
        yield b"data: [DONE]\n\n"

    def _label(self, token: int) -> str:
        """A token's text or, as OpenAI writes part of a character, its bytes."""
        spelling = self._tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _counted(self, index: int, pieces: list[Piece]) -> list[Piece]:
        return [] if self._jobs[index].silent else pieces

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        first, counted = index not in self._started, self._counted(index, pieces)
        self._started.add(index)
        self._generated += len(counted)
        if first and index % self._request.n == 0:
            self._cached_tokens += pieces[0].output.cached_tokens
            self._kept_tokens += pieces[0].output.kept_tokens
        choice = {
            "index": index,
            **self.content(index, pieces, first),
            "finish_reason": pieces[-1].finish_reason,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = [piece.output.token for piece in counted]
        return choice

    def _blank(self, index: int) -> Json:
        return {"index": index, **self.content(index, [], first=False), "finish_reason": None}

    def _chunk(self, choices: list[Json], **extra: Json) -> bytes:
        chunk, options = self._envelope | {"choices": choices} | self._unsent, self._request.stream_options
        self._unsent = {}
        if options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return b"data: %b\n\n" % encode(chunk | extra)

    def _usage(self) -> Json:
        kept = {"kept_tokens": self._kept_tokens} if self._request.prompt_cache_options.ttl else {}
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens, **kept},
        }
