"""One step's input to the model, as plain arrays. Rows are the chunks' tokens, end to end."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Spans:
    """Where each chunk lies in its sequence. A row attends to its sequence up to its own position."""

    starts: NDArray[np.int32]  # [chunks] the position of the first row
    counts: NDArray[np.int32]  # [chunks] rows
    offsets: NDArray[np.int32]  # [chunks] where the sequence's page table begins in `tables`
    tables: NDArray[np.int32]  # page ids

    def positions(self) -> NDArray[np.int32]:
        first_rows = np.cumsum(self.counts, dtype=np.int32) - self.counts
        shifts = np.repeat(self.starts - first_rows, self.counts)
        return np.asarray(shifts + np.arange(len(shifts)), np.int32)


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int32]  # [rows]
    slots: NDArray[np.int32]  # [rows] page id * PAGE_SIZE + place in the page
    cos: NDArray[np.float32]  # [rows, head size / 2]
    sin: NDArray[np.float32]
    spans: Spans
    wanted_chunks: NDArray[np.intp]  # the chunks whose last row needs logits
    wanted_rows: NDArray[np.intp]  # those rows

    def wanted_spans(self) -> Spans:
        spans, chosen = self.spans, self.wanted_chunks
        last_positions = (spans.starts + spans.counts - 1)[chosen]
        return Spans(last_positions, np.ones_like(last_positions), spans.offsets[chosen], spans.tables)
