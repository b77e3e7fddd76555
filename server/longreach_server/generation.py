"""The path that every endpoint shares: a prompt in, pieces of a reply out."""

import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from longreach_engine import EngineError, Output, Progress, Sampling
from longreach_server.chat.output_parser import END_THINK, THINK, Parts, Reader, Reading
from longreach_server.chat.tool_calls import MARKERS
from longreach_server.metrics import cache_result
from longreach_server.service import Service
from longreach_server.text.detokenizer import Detokenizer, StopScanner
from longreach_server.text.truncation import Prompt


@dataclass(frozen=True)
class Job:
    """One reply to one prompt."""

    prompt: Prompt
    sampling: Sampling
    stops: list[str]
    namespace: tuple[str, ...]
    skip_special_tokens: bool
    silent: bool  # it only reads the prompt
    reading: Reading
    repeat: bool = False  # it is a further choice for a prompt, which metrics have counted


@dataclass(frozen=True)
class Piece:
    """One token, and what it releases. A silent job has one piece, whose token does not count."""

    parts: Parts
    offset: int  # where the token's own text begins in the reply
    output: Output
    finish_reason: str | None


class Generation:
    """A job is checked when this is made, and starts with `run`. Cancelling that aborts it."""

    def __init__(self, service: Service, job: Job, tell: Callable[[Piece | Progress], None]) -> None:
        tokenizer, info, sampling = service.tokenizer, service.engine.info, job.sampling
        self._job, self._metrics, self._tell = job, service.metrics, tell
        if not sampling.ignore_eos and tokenizer.eos is not None and tokenizer.eos < info.vocabulary:
            # Some fine-tunes name their end-of-turn token in the tokenizer's files alone.
            sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids | {tokenizer.eos})
        self._stop_tokens = sampling.stop_tokens(info.eos_tokens)
        admitted = None if job.repeat else service.metrics.admitted
        self._outputs = service.engine.generate(job.prompt.tokens, sampling, job.namespace, tell, admitted)

        reading = job.reading
        needed = (MARKERS if reading.calls else ()) + ((THINK, END_THINK) if reading.may_reason else ())
        skipped = (
            tokenizer.control_ids - set(map(tokenizer.id_of, needed))
            if job.skip_special_tokens
            else frozenset()
        )
        self._detokenizer = Detokenizer(tokenizer, reading.continues, skipped)
        self._scanner, self._reader, self._count = StopScanner(job.stops), Reader(reading), 0

    async def run(self, arrived: float) -> None:
        metrics, prompt, ending, previous = self._metrics, self._job.prompt, "abort", None
        if prompt.dropped_tokens > 0 and not self._job.repeat:
            metrics.truncated.inc()
            metrics.dropped_tokens.inc(prompt.dropped_tokens)
        try:
            async with aclosing(self._outputs) as outputs:
                async for output in outputs:
                    now = time.monotonic()
                    if previous is None:
                        result = cache_result(output.cached_tokens, len(prompt.tokens))
                        metrics.first_token.observe(now - arrived)
                        if not self._job.repeat:
                            metrics.first_token_by_result[result].observe(now - arrived)
                    else:
                        metrics.inter_token.observe(now - previous)
                    previous = now
                    metrics.generated.inc(not self._job.silent)
                    piece = self._piece(output)
                    self._tell(piece)
                    if piece.finish_reason:
                        ending = "length" if piece.finish_reason == "length" else "stop"
                        metrics.latency.observe(now - arrived)
                        return
        except EngineError:
            ending = "error"
            raise
        finally:
            metrics.ended[ending].inc()

    def _piece(self, output: Output) -> Piece:
        if self._job.silent:
            return Piece(Parts(), 0, output, "length")
        self._count += 1
        reason: str | None = output.finish_reason
        offset = self._detokenizer.length
        text = "" if output.token in self._stop_tokens else self._detokenizer.feed(output.token)
        if reason:
            text += self._detokenizer.flush()
        if self._count > self._job.sampling.min_tokens:
            text = self._scanner.feed(text, final=bool(reason))
        reason = "stop" if self._scanner.stopped else reason
        parts = self._reader.feed(text, final=bool(reason))
        return Piece(parts, offset, output, "tool_calls" if parts.calls and reason == "stop" else reason)
