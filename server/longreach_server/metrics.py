"""Prometheus metrics. Those that mean the same as vLLM's have its names, which routers look for.

Every label's values are known at start-up, so each series exists from then on and no request adds one.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from longreach_engine import Admission, Engine
from longreach_engine.messages import MissCause, StepReport

Refusal = Literal[
    "invalid",
    "context_length",
    "unknown_model",
    "unauthorized",
    "too_large",
    "queue_full",
    "timeout",
    "too_many_connections",
]

_SECONDS = tuple(digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5))
_AGES = (1, 3, 10, 30, 60, 180, 600, 1800, 3600, 4 * 3600, 24 * 3600)
_TOKENS = tuple(4**power for power in range(2, 11))
_RESULTS = ("hit", "miss")


def cache_result(cached_tokens: int, prompt_tokens: int) -> str:
    """A request is a hit if half its prompt was cached, so a shared system prompt alone is not one."""
    return "hit" if 2 * cached_tokens >= prompt_tokens else "miss"


class Metrics:
    def __init__(self, model: str, engine: Engine) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry, self._model, self._info = CollectorRegistry(), model, engine.info
        self._define_cache()
        self._define_requests()
        self._define_latencies()
        self._observe(StepReport(stats=engine.stats))
        engine.observers.append(self._observe)

    def count_admission(self, admission: Admission) -> None:
        """Count a prompt, once however many choices it has, as a reply's `usage` does."""
        self._queries.inc(admission.prompt_tokens)
        self._hits.inc(admission.cached_tokens)
        self._results[cache_result(admission.cached_tokens, admission.prompt_tokens)].inc()
        for level, tokens in admission.hits.items():
            self._level_hits[level].inc(tokens)
        for cause, tokens in admission.misses.items():
            self._misses[cause].inc(tokens)
        self._saved.inc(admission.saved_seconds)
        self._prompt_tokens.inc(admission.prompt_tokens)
        self._prompt_size.observe(admission.prompt_tokens)
        self._tiers[self._info.tiers.of(admission.prompt_tokens)].inc()

    def _observe(self, report: StepReport) -> None:
        stats, pages = report.stats, self._info.pages
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._usage.set(stats.pages_in_use / pages)
        self._pages["in_use"].set(stats.pages_in_use)
        self._pages["cached"].set(stats.pages_cached)
        self._pages["free"].set(pages - stats.pages_in_use - stats.pages_cached)
        self._pinned.set(stats.pages_pinned)
        self._level_bytes["memory"].set((stats.pages_in_use + stats.pages_cached) * self._info.page_bytes)
        for level, size in stats.level_bytes.items():
            self._level_bytes[level].set(size)
        self._preemptions.inc(report.preemptions)
        self._recomputes.inc(report.tier_changes)
        self._draft_tokens.inc(report.draft_tokens)
        self._accepted_draft_tokens.inc(report.accepted_draft_tokens)
        self._evictions.inc(len(report.evictions))
        for age in report.evictions:
            self._eviction_age.observe(age)
        for admission in report.admissions:
            self._queue_time.observe(admission.queue_seconds)

    def _define_cache(self) -> None:
        info, counter = self._info, partial(self._metric, Counter)
        counters = partial(self._metric_by_label, Counter)
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.")
        self._results = counters(
            "longreach_cache_requests", "Prompts; a hit found half its tokens.", "result", _RESULTS
        )
        self._level_hits = counters(
            "longreach_cache_hit_tokens", "Prompt tokens found, by level.", "level", info.levels
        )
        self._misses = counters(
            "longreach_cache_missed_tokens", "Prompt tokens not found.", "cause", get_args(MissCause)
        )
        self._saved = counter("longreach_prefill_saved_seconds", "Estimated time that hits saved.")
        self._evictions = counter("longreach_evicted_pages", "Pages evicted from the prefix cache.")
        self._eviction_age = self._metric(
            Histogram, "longreach_eviction_age_seconds", "From last use to eviction.", buckets=_AGES
        )
        self._usage = self._metric(Gauge, "vllm:kv_cache_usage_perc", "Share of KV pages that requests hold.")
        self._pages = self._metric_by_label(
            Gauge, "longreach_kv_pages", "KV pages.", "state", ("in_use", "cached", "free")
        )
        self._pinned = self._metric(Gauge, "longreach_kept_pages", "Pages pinned for a request's ttl.")
        self._level_bytes = self._metric_by_label(
            Gauge, "longreach_cache_bytes", "KV in each level.", "level", info.levels
        )
        setup = {
            "model_name": self._model,
            "block_size": info.page_size,
            "num_gpu_blocks": info.pages,  # vLLM's name, on any device
            "cache_dtype": info.kv_dtype,
            "enable_prefix_caching": True,
        }
        described = Gauge("vllm:cache_config_info", "The KV cache's set-up.", setup, registry=self.registry)
        described.labels(**setup).set(1)

    def _define_requests(self) -> None:
        info, counter = self._info, partial(self._metric, Counter)
        counters = partial(self._metric_by_label, Counter)
        tiers = info.tiers.up_to(info.limit)
        finish_reasons = "stop", "length", "abort", "error"
        self._running = self._metric(Gauge, "vllm:num_requests_running", "Requests that hold KV pages.")
        self._waiting = self._metric(Gauge, "vllm:num_requests_waiting", "Requests that wait for KV pages.")
        self._preemptions = counter("vllm:num_preemptions", "Times that a request was preempted.")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of admitted requests.")
        self._prompt_size = self._metric(
            Histogram, "vllm:request_prompt_tokens", "Tokens in a prompt.", buckets=_TOKENS
        )
        self._tiers = counters("longreach_tier_requests", "Prompts, by tier of length.", "tier", tiers)
        self._recomputes = counter("longreach_tier_recomputes", "Replies that grew into the next tier.")
        self._draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Draft tokens proposed.")
        self._accepted_draft_tokens = counter(
            "vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted."
        )
        self.generated = counter("vllm:generation_tokens", "Tokens generated for clients.")
        self.finished = counters(
            "vllm:request_success", "Requests that ended.", "finished_reason", finish_reasons
        )
        self.refused = counters(
            "longreach_refused_requests", "Requests refused.", "reason", get_args(Refusal)
        )
        self.truncated = counter("longreach_truncated_requests", "Requests whose prompt was cut.")
        self.dropped_tokens = counter("longreach_dropped_tokens", "Tokens cut from prompts.")

    def _define_latencies(self) -> None:
        histogram = partial(self._metric, Histogram, buckets=_SECONDS)
        ttft = "Time to first token."
        self._queue_time = histogram("vllm:request_queue_time_seconds", "Time in the waiting queue.")
        self.ttft = histogram("vllm:time_to_first_token_seconds", ttft)
        self.ttft_by_result = self._metric_by_label(
            Histogram, "longreach_first_token_seconds", ttft, "result", _RESULTS, buckets=_SECONDS
        )
        self.inter_token = histogram("vllm:inter_token_latency_seconds", "From one token to the next.")
        self.latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")

    def _metric[Kind: (Counter, Gauge, Histogram)](
        self, kind: type[Kind], name: str, description: str, **options: Any
    ) -> Kind:
        return kind(name, description, ["model_name"], registry=self.registry, **options).labels(self._model)

    def _metric_by_label[Kind: (Counter, Gauge, Histogram), Value](
        self,
        kind: type[Kind],
        name: str,
        description: str,
        label: str,
        values: Iterable[Value],
        **options: Any,
    ) -> dict[Value, Kind]:
        family = kind(name, description, ["model_name", label], registry=self.registry, **options)
        return {value: family.labels(self._model, value) for value in values}
