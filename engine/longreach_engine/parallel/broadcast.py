"""A step's batch on its way from the leader to the followers: a header of sizes, and a body of int32."""

from array import array
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

from longreach_engine.kernels.batch import AttentionMetadata, Batch
from longreach_engine.plan import GroupPages, StateUpdate, Window
from longreach_engine.system.process_groups import ProcessGroup

_PARTS = 10  # of the body


def broadcast_batch(batch: Batch, group: ProcessGroup) -> None:
    attention = batch.attention
    parts = [
        batch.tokens,
        batch.slots,
        attention.context_lens,
        attention.query_lens,
        attention.table_offsets,
        attention.page_tables,
        batch.num_logits,
        batch.cos.ravel().view(np.int32),
        batch.sin.ravel().view(np.int32),
        np.frombuffer(_pack_group_pages(batch.group_pages), np.int32),
    ]
    header = torch.tensor([len(batch.cos), *map(len, parts)])
    for message in (header, torch.from_numpy(np.concatenate(parts))):
        group.send(dict.fromkeys(group.peers, message))


def receive_batch(group: ProcessGroup) -> Batch:
    header = torch.empty(1 + _PARTS, dtype=torch.long)
    group.receive({0: header})
    rope_configs, *sizes = header.tolist()
    body = torch.empty(sum(sizes), dtype=torch.int32)
    group.receive({0: body})
    tokens, slots, *attention, num_logits, cos, sin, packed = (part.numpy() for part in body.split(sizes))
    cos, sin = (each.view(np.float32).reshape(rope_configs, len(tokens), -1) for each in (cos, sin))
    numbers = iter(packed.tolist())
    group_pages = tuple(_unpack_group_pages(numbers) for _ in num_logits)
    return Batch(tokens, slots, cos, sin, AttentionMetadata(*attention), num_logits, group_pages)


def _pack_group_pages(chunks: tuple[GroupPages | None, ...]) -> "array[int]":
    """For each chunk, two lists: its windows, and its states with the source first."""
    packed = array("i")
    for windows, state in (each or GroupPages((), None) for each in chunks):
        states = [(0, state.source or array("i")), *state.targets] if state else []
        for items in (windows, states):
            packed.append(len(items))
            for number, pages in items:
                packed += array("i", [number, len(pages)]) + pages
    return packed


def _unpack_group_pages(numbers: Iterator[int]) -> GroupPages | None:
    windows, states = (
        [(next(numbers), array("i", islice(numbers, next(numbers)))) for _ in range(next(numbers))]
        for _ in range(2)
    )
    state = StateUpdate(states[0][1] or None, tuple(states[1:])) if states else None
    return GroupPages(tuple(Window(*each) for each in windows), state) if windows or state else None
