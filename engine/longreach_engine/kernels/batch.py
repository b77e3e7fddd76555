"""One step's input to the model, as NumPy arrays. A row is a token: the chunks' tokens lie end to end."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from longreach_engine.plan import GroupPages


@dataclass(frozen=True)
class AttentionMetadata:
    """Where each chunk lies in its sequence. A row attends to its sequence up to its own position."""

    context_lens: NDArray[np.int32]  # [chunks] tokens before the chunk, and so its first row's position
    query_lens: NDArray[np.int32]  # [chunks] rows in the chunk
    table_offsets: NDArray[np.int32]  # [chunks] where the sequence's page table begins in `page_tables`
    page_tables: NDArray[np.int32]  # the page ids of all chunks, end to end

    def positions(self) -> NDArray[np.int32]:
        """[rows] each token's position in its sequence."""
        first_rows = np.cumsum(self.query_lens, dtype=np.int32) - self.query_lens
        row_to_position = np.repeat(self.context_lens - first_rows, self.query_lens)
        return np.asarray(row_to_position + np.arange(len(row_to_position)), np.int32)

    def select(self, chunks: np.ndarray) -> "AttentionMetadata":
        """The chunks that a mask or an array of indices picks."""
        return AttentionMetadata(
            self.context_lens[chunks], self.query_lens[chunks], self.table_offsets[chunks], self.page_tables
        )


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int32]  # [rows]
    slots: NDArray[np.int32]  # [rows] the slot mapping: page id * PAGE_SIZE + offset in the page
    cos: NDArray[np.float32]  # [RoPE configs, rows, head size / 2]
    sin: NDArray[np.float32]
    attention: AttentionMetadata
    num_logits: NDArray[np.int32]  # [chunks] how many of a chunk's last rows need logits
    group_pages: tuple[GroupPages | None, ...] = ()  # of each chunk

    @cached_property
    def logits_indices(self) -> NDArray[np.intp]:
        """The rows that need logits."""
        skipped = (self.attention.query_lens - self.num_logits).cumsum()
        return np.asarray(np.repeat(skipped, self.num_logits) + np.arange(self.num_logits.sum()), np.intp)

    def logits_attention(self) -> AttentionMetadata:
        """The attention metadata of those rows alone."""
        every = self.attention
        context_lens = every.context_lens + every.query_lens - self.num_logits
        tails = AttentionMetadata(context_lens, self.num_logits, every.table_offsets, every.page_tables)
        return tails.select(self.num_logits > 0)
