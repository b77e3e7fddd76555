"""What every endpoint does with a prompt: send it to the engine, then detokenize and parse the output."""

import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from longreach_engine import Admission, EngineError, Output, Progress, Sampling
from longreach_server.chat.events import CallEnd, Event, Text
from longreach_server.chat.parsing.output_parser import OutputParser, ParserConfig
from longreach_server.metrics import cache_result
from longreach_server.service import Service
from longreach_server.text.detokenizer import Detokenizer, StopChecker
from longreach_server.text.truncation import Prompt


@dataclass(frozen=True)
class Job:
    """One sequence to generate. A request has one for each prompt and each of its `n` choices."""

    prompt: Prompt
    sampling: Sampling
    stops: list[str]
    namespace: tuple[str, ...]
    skip_special_tokens: bool
    prefill_only: bool  # the one token that the engine samples is thrown away
    parser_config: ParserConfig
    extra_choice: bool = False  # not its prompt's first choice, so metrics do not count the prompt again


@dataclass(frozen=True)
class Delta:
    """One generated token, and the events that it completes."""

    events: list[Event]
    offset: int  # where the token's own text begins in the reply
    output: Output
    generated: int  # tokens so far, this one included
    reasoning_tokens: int  # how many of those were reasoning
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    stop_string: str | None = None


class Generation:
    """Making one validates its job. `run` sends it to the engine, and cancelling that aborts it."""

    def __init__(self, service: Service, job: Job, emit: Callable[[Delta | Progress], None]) -> None:
        tokenizer, info, sampling = service.tokenizer, service.engine.info, job.sampling
        self._job, self._metrics, self._emit = job, service.metrics, emit
        if not sampling.ignore_eos and tokenizer.eos is not None and tokenizer.eos < info.vocabulary:
            # Some fine-tunes name their end-of-turn token in the tokenizer's files alone.
            sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids | {tokenizer.eos})
        self._stop_tokens = sampling.stop_tokens(info.eos_tokens)
        on_admission = None if job.extra_choice else self._on_admission
        self._outputs = service.engine.generate(
            job.prompt.tokens, sampling, job.namespace, emit, on_admission
        )

        config = job.parser_config
        skipped: frozenset[int] = frozenset()
        if job.skip_special_tokens:
            skipped = tokenizer.control_ids - set(map(tokenizer.id_of, config.markers))
        self._detokenizer = Detokenizer(tokenizer, config.continues, skipped)
        self._stop_checker, self._parser = StopChecker(job.stops), OutputParser(config)
        self._reasoning_tokens, self._has_calls = 0, False
        self.generated = self.cached_tokens = 0  # only a prompt's first choice counts cached tokens
        self.ttft: float | None = None  # seconds

    async def run(self, arrival_time: float) -> None:
        metrics, job = self._metrics, self._job
        if job.prompt.dropped_tokens > 0 and not job.extra_choice:
            metrics.truncated.inc()
            metrics.dropped_tokens.inc(job.prompt.dropped_tokens)
        finished_reason, last_token_time = "abort", None
        try:
            async with aclosing(self._outputs) as outputs:
                async for output in outputs:
                    now = time.monotonic()
                    if last_token_time is None:
                        self._observe_ttft(now - arrival_time, output.cached_tokens)
                    else:
                        metrics.inter_token.observe(now - last_token_time)
                    last_token_time = now
                    delta = self._process(output)
                    self._emit(delta)
                    if delta.finish_reason:
                        finished_reason = "length" if delta.finish_reason == "length" else "stop"
                        metrics.latency.observe(now - arrival_time)
                        return
        except EngineError:
            finished_reason = "error"
            raise
        finally:
            metrics.finished[finished_reason].inc()
            self._parser.close()

    def _on_admission(self, admission: Admission) -> None:
        self.cached_tokens = admission.cached_tokens
        self._metrics.count_admission(admission)

    def _observe_ttft(self, seconds: float, cached_tokens: int) -> None:
        self.ttft = seconds
        self._metrics.ttft.observe(seconds)
        if not self._job.extra_choice:
            result = cache_result(cached_tokens, len(self._job.prompt.tokens))
            self._metrics.ttft_by_result[result].observe(seconds)

    def _process(self, output: Output) -> Delta:
        if self._job.prefill_only:
            return Delta([], 0, output, 0, 0, "length")
        self.generated += 1
        self._metrics.generated.inc()
        offset, was_reasoning = self._detokenizer.length, self._parser.in_reasoning
        text = "" if output.token in self._stop_tokens else self._detokenizer.feed(output.token)
        if output.finish_reason:
            events = self._parser.finish(
                text + self._detokenizer.flush(), cut=output.finish_reason == "length"
            )
        else:
            events = self._parser.feed(text)
        if was_reasoning or self._parser.in_reasoning:
            self._reasoning_tokens = self.generated
        if self._job.stops and self.generated > self._job.sampling.min_tokens:
            events = self._apply_stop_strings(events, final=bool(output.finish_reason))
        self._has_calls = self._has_calls or any(isinstance(event, CallEnd) for event in events)
        reason, stop_string = self._finish_reason(output), self._stop_checker.matched
        return Delta(events, offset, output, self.generated, self._reasoning_tokens, reason, stop_string)

    def _apply_stop_strings(self, events: list[Event], final: bool) -> list[Event]:
        """They apply to the answer's text, and not to reasoning or to a call's arguments."""
        kept: list[Event] = []
        for event in events:
            if isinstance(event, Text):
                kept += self._check_for_stop(event.text, final=False)
            else:  # it ends the text before it, so what was held back is released first
                kept += [*self._check_for_stop("", final=True), event]
            if self._stop_checker.matched:
                return kept
        return kept + self._check_for_stop("", final=True) if final else kept

    def _check_for_stop(self, text: str, final: bool) -> list[Event]:
        released = self._stop_checker.feed(text, final)
        return [Text(released)] if released else []

    def _finish_reason(self, output: Output) -> str | None:
        if not (self._stop_checker.matched or self._parser.stopped):
            if output.finish_reason != "stop":
                return output.finish_reason
            if self._parser.in_call:  # the model ended its turn in mid-call
                return "length"
        return "tool_calls" if self._has_calls else "stop"
