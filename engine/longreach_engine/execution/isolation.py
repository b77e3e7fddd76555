"""Keeping an exception in a step to the request that caused it."""

import logging
from dataclasses import dataclass
from typing import Any

from longreach_engine.config import PAGE_SIZE
from longreach_engine.execution.runner import ModelRunner
from longreach_engine.plan import Chunk, Plan, StepResult

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IsolatingRunner:
    """When a step raises, each half of its requests runs again, which only writes the same KV again."""

    inner: ModelRunner

    @property
    def kv_cache(self) -> Any:
        return self.inner.kv_cache

    def run(self, plan: Plan) -> StepResult:
        try:
            return self.inner.run(plan)
        except Exception as error:
            if not plan:
                raise
            requests = list(dict.fromkeys(chunk.request_id for chunk in plan))
            if len(requests) == 1:
                return self._fail(plan[0], error)
            _log.warning("A step of %d requests raised %r, so it runs again in halves.", len(requests), error)
        first_half = set(requests[: len(requests) // 2])
        first = self.run([chunk for chunk in plan if chunk.request_id in first_half])
        second = self.run([chunk for chunk in plan if chunk.request_id not in first_half])
        return StepResult(
            first.sampled | second.sampled,
            first.seconds + second.seconds,
            first.prompt_logprobs | second.prompt_logprobs,
            first.errors | second.errors,
        )

    def _fail(self, chunk: Chunk, error: Exception) -> StepResult:
        """A device that cannot run a dummy step either is broken, as after a CUDA fault, and that raises."""
        own_page = chunk.pages[chunk.start // PAGE_SIZE]  # it was to be written, so nothing else reads it
        self.inner.run([Chunk.dummy(1, own_page)])
        return StepResult({}, 0.0, errors={chunk.request_id: error})
