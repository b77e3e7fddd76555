"""The path that every endpoint shares: a prompt in, pieces of text out."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Literal

from longreach_engine import Engine, EngineError, Output, Sampling
from longreach_server.metrics import Metrics
from longreach_server.text.detokenizer import Detokenizer, StopScanner
from longreach_server.text.template import ChatTemplate
from longreach_server.text.tokenizer import Tokenizer
from longreach_server.text.truncation import Prompt, Truncator

Truncation = Literal["auto", "disabled"]

_HUGE_TEXT = 1 << 19  # characters


@dataclass(frozen=True)
class Job:
    prompt: Prompt
    sampling: Sampling
    stops: list[str]
    namespace: tuple[str, ...]
    continues_text: bool  # as opposed to opening a new message
    skip_special_tokens: bool
    arrived: float  # on the monotonic clock


@dataclass(frozen=True)
class Piece:
    """One token, and the text that it releases."""

    text: str
    offset: int  # where the token's own text begins in the reply
    output: Output
    finish_reason: str | None


class Service:
    def __init__(self, model: str, engine: Engine, truncation: Truncation) -> None:
        self.model, self.engine, self.truncation = model, engine, truncation
        self.started = int(time.time())
        self.tokenizer = Tokenizer(engine.info.folder)
        self.truncator = Truncator(
            self.tokenizer, ChatTemplate(engine.info.folder, self.tokenizer), engine.info.limit
        )
        self.metrics = Metrics(model, engine)
        # Tokenizing takes a hundred times a text's size in memory, so huge ones go one at a time.
        self._huge_lane = ThreadPoolExecutor(1)

    async def prepare(self, fit: Callable[[], Prompt], characters: int) -> Prompt:
        """Tokenize off the event loop."""
        lane = self._huge_lane if characters > _HUGE_TEXT else None
        return await asyncio.get_running_loop().run_in_executor(lane, fit)

    def start(self, job: Job) -> AsyncGenerator[Piece, None]:
        """Check a job now, and run it when the result is iterated. Closing the result aborts it."""
        sampling, eos = job.sampling, self.tokenizer.eos
        # Some fine-tunes name their end-of-turn token in the tokenizer's files alone.
        if eos is not None and eos < self.engine.info.vocabulary and not sampling.ignore_eos:
            sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids | {eos})
        return self._pieces(job, self.engine.generate(job.prompt.tokens, sampling, job.namespace))

    async def _pieces(self, job: Job, outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Piece, None]:
        metrics = self.metrics
        metrics.truncated.inc(job.prompt.dropped_tokens > 0)
        metrics.dropped_tokens.inc(max(job.prompt.dropped_tokens, 0))
        detokenizer = Detokenizer(self.tokenizer, job.continues_text, job.skip_special_tokens)
        scanner = StopScanner(job.stops)
        reason: str | None = None
        previous, gap = job.arrived, metrics.first_token
        try:
            async with aclosing(outputs):
                while not reason:
                    output = await anext(outputs)
                    now = time.monotonic()
                    gap.observe(now - previous)
                    previous, gap = now, metrics.inter_token
                    metrics.generated.inc()

                    reason, offset = output.finish_reason, detokenizer.length
                    text = "" if reason == "stop" else detokenizer.feed(output.token)
                    text = scanner.feed(text + detokenizer.flush() if reason else text, final=bool(reason))
                    reason = "stop" if scanner.stopped else reason
                    if not reason:
                        yield Piece(text, offset, output, None)
            metrics.latency.observe(previous - job.arrived)
        except EngineError:
            reason = "error"
            raise
        finally:
            metrics.ended[reason or "abort"].inc()
        yield Piece(text, offset, output, reason)  # only now, so that a slow reader holds no pages
