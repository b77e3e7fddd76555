"""Prometheus metrics. Those that mean the same as vLLM's have its names, which routers look for."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from longreach_engine import Engine
from longreach_engine.config import PAGE_SIZE
from longreach_engine.messages import StepReport

_SECONDS = tuple(digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5))
_TOKENS = tuple(4**power for power in range(2, 11))
_FINISH_REASONS = ("stop", "length", "abort", "error")


class Metrics:
    def __init__(self, model: str, engine: Engine) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._pages = engine.info.pages
        engine.observers.append(self._observe)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, ["model_name"], registry=registry).labels(model)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, ["model_name"], registry=registry).labels(model)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, meaning, ["model_name"], registry=registry, buckets=buckets).labels(model)

        self._running = gauge("vllm:num_requests_running", "Requests that hold KV pages.")
        self._waiting = gauge("vllm:num_requests_waiting", "Requests that wait for KV pages.")
        self._usage = gauge("vllm:kv_cache_usage_perc", "Share of KV pages that requests hold, from 0 to 1.")
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens of admitted requests.")
        self._preemptions = counter("vllm:num_preemptions", "Times a request lost its pages to an older one.")
        self._queue_time = histogram("vllm:request_queue_time_seconds", "Wait for a request's first pages.")
        self._prompt_size = histogram("vllm:request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.generated = counter("vllm:generation_tokens", "Tokens generated for clients.")
        self.first_token = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = histogram("vllm:inter_token_latency_seconds", "From one token to the next.")
        self.latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self.truncated = counter("longreach_truncated_requests", "Requests whose prompt was cut.")
        self.dropped_tokens = counter("longreach_dropped_tokens", "Tokens cut from prompts.")

        labels = ["model_name", "finished_reason"]
        ended = Counter("vllm:request_success", "Requests that ended, by reason.", labels, registry=registry)
        self.ended = {reason: ended.labels(model, reason) for reason in _FINISH_REASONS}

        cache = {
            "model_name": model,
            "block_size": PAGE_SIZE,
            "num_gpu_blocks": engine.info.pages,  # vLLM's name, on any device
            "cache_dtype": engine.info.dtype,
            "enable_prefix_caching": True,
        }
        Gauge("vllm:cache_config_info", "The KV cache's set-up.", cache, registry=registry).labels(
            **cache
        ).set(1)

    def _observe(self, report: StepReport) -> None:
        self._running.set(report.load.running)
        self._waiting.set(report.load.waiting)
        self._usage.set(report.load.pages_in_use / self._pages)
        self._preemptions.inc(report.preemptions)
        for admission in report.admissions:
            self._queries.inc(admission.prompt_tokens)
            self._hits.inc(admission.cached_tokens)
            self._prompt_tokens.inc(admission.prompt_tokens)
            self._prompt_size.observe(admission.prompt_tokens)
            self._queue_time.observe(admission.queue_seconds)
