"""Dividing a batch's segments between the stepwise and the chunked kernel, once a step for every layer.

A *chain* is the segments of one sequence. Its state stays in registers from the first to the last.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longreach_engine.kernels.gpu.transfer import static_buffer, upload
from longreach_engine.kernels.recurrence import Segments

TILE_ROWS = 64
_MIN_CHUNKED_ROWS = 16  # in a chain's average segment; shorter ones run faster row by row
_PLAN_COLUMNS = 10  # the most that a row adds to a plan, besides its states' pages


class RecurrencePlan(NamedTuple):
    """Int32 tables on the device. Those of ranges are padded with empty ones."""

    row_starts: Tensor  # these three as in `Segments`
    sources: Tensor
    targets: Tensor
    chain_offsets: Tensor  # [rows] how many rows of its chain come before a row
    chain_sources: Tensor  # [rows] its chain's first segment
    ended_segments: Tensor  # [rows] the segment whose last row it is, or -1
    stepwise_chains: Tensor  # [chains, 2] ranges of segments
    chunked_chains: Tensor
    tiles: Tensor  # [tiles, 2] ranges of rows: the chunked chains' segments, cut every TILE_ROWS


def upload_plan(segments: Segments, device: torch.device, buffer: Tensor | None = None) -> RecurrencePlan:
    """In a `buffer`, its sizes and addresses depend only on the number of rows, as CUDA graphs need."""
    row_starts, sources, targets, continues = segments
    rows, first_segments = int(row_starts[-1]), np.flatnonzero(continues == 0)
    chains = np.stack([first_segments, np.append(first_segments[1:], len(continues))], axis=1)
    chain_rows, chain_segments = np.diff(row_starts[chains])[:, 0], np.diff(chains)[:, 0]
    is_chunked = chain_rows >= _MIN_CHUNKED_ROWS * chain_segments

    chain_sources = first_segments.repeat(chain_rows)
    chain_offsets = np.arange(rows) - row_starts[chain_sources]
    ended_segments = np.full(rows, -1)
    ended_segments[row_starts[1:] - 1] = np.arange(len(continues))
    tiles = [
        (first, min(first + TILE_ROWS, row_starts[segment + 1]))
        for segment in np.flatnonzero(is_chunked.repeat(chain_segments))
        for first in range(row_starts[segment], row_starts[segment + 1], TILE_ROWS)
    ]
    tables = [row_starts, sources, targets, chain_offsets, chain_sources, ended_segments]
    tables += [chains[~is_chunked], chains[is_chunked], np.reshape(tiles, (-1, 2))]
    if buffer is not None:
        max_chunked = rows // _MIN_CHUNKED_ROWS  # segments, each of which may end in a partial tile
        lengths = [rows + 1, *[rows] * 6, max_chunked, max_chunked + rows // TILE_ROWS]
        tables = [_pad(table, length) for table, length in zip(tables, lengths, strict=True)]
    return RecurrencePlan(*upload([table.astype(np.int32, copy=False) for table in tables], device, buffer))


def allocate_plan_buffer(rows: int, state_pages: int, device: torch.device) -> Tensor:
    return static_buffer(rows * (2 * state_pages + _PLAN_COLUMNS), device)


def _pad(table: NDArray[np.integer], length: int) -> NDArray[np.int32]:
    padded = np.zeros((length, *table.shape[1:]), np.int32)
    padded[: len(table)] = table
    return padded
