"""Stepping an engine's core in the test's own process."""

from array import array
from collections import defaultdict
from itertools import count

import pytest
import torch

from longreach_engine import EngineConfig, Sampling
from longreach_engine.cache.levels import LowerLevels
from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.layout import KVLayout
from longreach_engine.messages import Request
from longreach_engine.sampling.grammars import GrammarCompiler
from longreach_engine.startup.core import load_core
from support.models import LIMIT

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = {  # the settings that choose each, and how far its logprobs may be from float32's
    "reference": ({}, 1e-3),
    "numba": ({"dtype": "bfloat16"}, 0.2),
    "triton": ({"kernels": "triton", "device": TRITON_DEVICE, "kv_memory": 2**21, "max_running": 4}, 1e-3),
}
EACH_BACKEND = ["reference", *(pytest.param(name, marks=pytest.mark.slow) for name in ("numba", "triton"))]
# Steps are bounded by tokens alone, so that how a prefill is chunked does not depend on the machine's speed.
TEST_DEFAULTS = {"device": "cpu", "dtype": "float32", "max_context": LIMIT, "step_time": 3600}


def bare_cache(pages, identity, digest=None):
    return PrefixCache(pages, identity, KVLayout.full_attention(1), LowerLevels(None), digest)


class Driver:
    def __init__(self, core):
        self.core, self.reports, self.outputs = core, [], defaultdict(list)
        self.errors, self._ids = {}, count()

    @classmethod
    def load(cls, model, **settings):
        return cls(load_core(EngineConfig(str(model), **TEST_DEFAULTS | settings)))

    def add(self, prompt, max_tokens=8, namespace=(), **sampling):
        request = next(self._ids)
        sampling = Sampling(max_tokens, **{"seed": 1, "ignore_eos": True, "logprobs": 5} | sampling)
        matcher = sampling.grammar and GrammarCompiler(self.core.info).matcher(sampling.grammar, namespace)
        self.core.scheduler.add(Request(request, array("i", prompt), sampling, namespace), matcher)
        return request

    def step(self):
        self.reports.append(self.core.step())
        for output in self.reports[-1].outputs:
            self.outputs[output.request_id].append(output)
        self.errors |= {failure.request_id: failure.error for failure in self.reports[-1].failures}

    def finish(self):
        for _ in range(20_000):
            if self.core.scheduler.idle:
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def run_together(self, prompts, max_tokens=8, **sampling):
        requests = [self.add(prompt, max_tokens, **sampling) for prompt in prompts]
        self.finish()
        return [self.outputs[request] for request in requests]

    def run(self, prompt, max_tokens=8, **sampling):
        return self.run_together([prompt], max_tokens, **sampling)[0]

    @property
    def preemptions(self):
        return sum(report.preemptions for report in self.reports)
