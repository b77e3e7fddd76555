"""Checks of a kernel backend against the reference backend in float32."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

import numpy as np
import torch

from longreach_engine import Sampling
from longreach_engine.config import FULL_ATTENTION, LayerKind, ModelShape, pages_for
from longreach_engine.execution.runner import build_batch
from longreach_engine.kernels.interface import KVShard, LinearWeights, NormWeights
from longreach_engine.kernels.reference import ReferenceKernels, merge
from longreach_engine.model.quantization import quantize
from longreach_engine.plan import Chunk, SamplingMetadata
from longreach_engine.positions.rope_config import read_rope_config
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.positions.tiers import Tiers

# A step has the number of tokens that it takes from each sequence.
MIXED_STEPS = [(130, 1, 63), (1, 1, 1), (0, 70, 1), (5, 1, 0)]
UNPAIRED_STEPS = [(1, 33), (1, 1), (1, 30), (64, 1)]
# Decodes on two documents, as (document, pages shared with it, length). The last shares nothing.
QUESTIONS = [
    (0, 4, 257),
    (0, 4, 400),
    (0, 3, 300),
    (0, 4, 320),
    (1, 2, 129),
    (1, 2, 190),
    (1, 2, 200),
    (1, 0, 70),
]


def dense(outputs, inputs, biased=True):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    return LinearWeights(weight, torch.randn(outputs) if biased else None)


def climbing(qkv):
    """Make scores rise until their exponentials overflow float32, in the pair that RoPE rotates least."""
    heads = qkv.view(len(qkv), 6, 64)
    heads[:, :4] = 0
    heads[:, :2, 31] = 8 * np.log(2)
    heads[:, 2:4, 31] = (torch.arange(len(qkv)) // 50 * 64 - 128)[:, None]
    return qkv


def by_shards(kv_cache, metadata, queries, count):
    """The first KV shard is read in place, and the others from a gathered copy of the pages."""
    pages = metadata.page_tables[::-1].copy()
    gathered = replace(metadata, page_tables=np.arange(len(pages), dtype=np.int32)[::-1].copy())
    results = [kv_cache.shard_attention(metadata, KVShard(0, count))(0, queries, None)]
    for first in range(1, count):
        results.append(
            kv_cache.shard_attention(gathered, KVShard(first, count))(
                0, queries, kv_cache.gather_pages(0, pages)
            )
        )
    return reduce(merge, results).out.flatten(1)


@dataclass(frozen=True)
class Subject:
    """A backend under test."""

    kernels: Callable  # builds it from a `ModelShape`
    rows: Callable  # copies a float32 tensor into its own type of activations
    tolerance: float  # the relative error of a row that rounding the inputs can cause
    stored: torch.dtype = torch.bfloat16  # the dtype of its KV cache

    def backends(self, head_size=64, group=1, sliding_window=FULL_ATTENTION):
        torch.manual_seed(0)
        shape = ModelShape(1, 64, 64, 2 * group, 2, head_size, 100, True, (LayerKind(sliding_window),))
        return self.kernels(shape), ReferenceKernels(shape, torch.float32)

    def assert_close(self, ours, exact, slack=1.0):
        assert ours.shape == exact.shape
        error = torch.as_tensor(ours).float().cpu() - exact
        assert (error.norm(dim=1) <= slack * self.tolerance * exact.norm(dim=1)).all()

    def check_linear_layers(self, rows, outputs, inputs, biased=True, quantization="none"):
        ours, exact = self.backends()
        first, second = (quantize(dense(outputs, inputs, biased), quantization) for _ in range(2))
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
        norm = NormWeights(torch.rand(inputs) + 0.5, 1e-5)
        for name, weights, operands in (
            ("linear", (first, norm), [30 * x]),
            ("gated_linear", (first, second, norm, "silu"), [30 * x]),
            ("norm_add", (norm,), [30 * x, x]),
            ("qk_norm", (NormWeights(torch.rand(1, 16) + 0.5, 1e-5),), [30 * x]),
            ("linear_add", (first,), [x, residual]),
        ):
            result = getattr(ours, name)(*weights)(*map(self.rows, operands))
            self.assert_close(result, getattr(exact, name)(*weights)(*operands))

    def check_attention(
        self,
        head_size,
        group,
        steps,
        edit=lambda qkv: qkv,
        stale=0.0,
        slack=1.5,
        order=torch.randperm,
        library=None,
        sliding_window=FULL_ATTENTION,
        rule="dynamic-ntk",
        shards=1,
    ):
        """Run sequences in different tiers, each step taking the given number of tokens from each.

        `edit` changes the random qkv, `stale` fills the pages beforehand, `order` permutes the page ids, and
        `slack` multiplies the tolerance.
        """
        lengths = np.sum(steps, axis=0)
        count = sum(pages_for(length) for length in lengths)
        rotary = read_rope_config({"rope_type": "default", "rope_theta": 1e4}, head_size, 256)
        rotary_embedding = RotaryEmbedding([rotary], Tiers(256, rule), head_size, 64 * count)
        kv_caches = [
            backend.allocate_kv_cache(count, rotary_embedding.grouping)
            for backend in self.backends(head_size, group, sliding_window)
        ]
        if library:
            kv_caches[0].library = library
        pages = iter(order(count).tolist())
        tables = [array("i", [next(pages) for _ in range(pages_for(length))]) for length in lengths]
        width, sampling = 2 * (group + 2) * head_size, SamplingMetadata(Sampling(), 0)

        if stale:
            everything = Chunk(0, array("i", [0] * 64 * count), 0, 1, array("i", range(count)), None)
            leftovers = self.rows(torch.full((64 * count, width), stale))
            kv_caches[0].bind(build_batch([everything], rotary_embedding)).rotate_and_store(0, leftovers)

        starts = np.zeros_like(lengths)
        for counts in steps:
            plan = [
                Chunk(
                    index,
                    array("i", [0] * size),
                    starts[index],
                    2**index,
                    tables[index],
                    None if index else sampling,
                )
                for index, size in enumerate(counts)
                if size
            ]
            starts += counts
            batch = build_batch(plan, rotary_embedding)
            ours, exact = (kv_cache.bind(batch) for kv_cache in kv_caches)
            qkv = edit(torch.randn(sum(counts), width))
            queries = ours.rotate_and_store(0, self.rows(qkv))
            expected = exact.attend(0, exact.rotate_and_store(0, qkv))
            self.assert_close(ours.attend(0, queries), expected, slack)
            self.assert_close(
                ours.attend_logits_rows(0, ours.logits_rows(queries)), exact.logits_rows(expected), slack
            )
            if shards > 1:
                alone = torch.as_tensor(queries)[:, : expected.shape[1]].contiguous()
                self.assert_close(by_shards(kv_caches[0], batch.attention, alone, shards), expected, slack)

    def check_sharing(self, group, decodes, **options):
        """Attention for a decode of each (document, shared pages, length): in one batch, and one by one."""
        backend, _ = self.backends(32, group, **options)
        kv_cache, width = backend.allocate_kv_cache(200), 2 * (group + 2) * 32
        rotary_embedding = RotaryEmbedding(
            [read_rope_config({"rope_type": "default", "rope_theta": 1e4}, 32, 256)], Tiers(256), 32, 256
        )
        for page in range(200):
            numbers = torch.randn(2 * 2 * 64 * 32).to(self.stored)
            kv_cache.pages.write(page, numbers.view(torch.uint8).numpy().data)
        own, plan = iter(range(100, 200)), []
        for document, shared, length in decodes:
            pages = [*range(50 * document, 50 * document + shared), *islice(own, pages_for(length) - shared)]
            plan.append(Chunk(0, array("i", [0]), length - 1, 1, array("i", pages), None))
        queries = self.rows(torch.randn(len(plan), width))
        together = kv_cache.bind(build_batch(plan, rotary_embedding)).attend(0, queries)
        alone = [
            kv_cache.bind(build_batch([chunk], rotary_embedding)).attend(0, queries[at : at + 1])
            for at, chunk in enumerate(plan)
        ]
        return torch.as_tensor(together), torch.cat([torch.as_tensor(each) for each in alone])
