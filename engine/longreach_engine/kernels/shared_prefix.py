"""Finding the decodes of a batch that share a prefix, so that attention can read its KV once for them all."""

from typing import NamedTuple

from longreach_engine.config import PAGE_SIZE
from longreach_engine.kernels.batch import AttentionMetadata


class SharedPrefixGroup(NamedTuple):
    """Chunks `first` up to `stop`, whose page tables begin with the same `pages` pages."""

    first: int
    stop: int
    pages: int


def shared_prefix_groups(metadata: AttentionMetadata) -> list[SharedPrefixGroup]:
    """Adjacent decodes are grouped if they share half of their context. Any other chunk is a group of one."""
    groups: list[SharedPrefixGroup] = []
    query_lens, offsets = metadata.query_lens.tolist(), metadata.table_offsets.tolist()
    full_pages, tables = (metadata.context_lens // PAGE_SIZE).tolist(), metadata.page_tables
    for chunk, own_pages in enumerate(full_pages):
        both_decodes = chunk > 0 and query_lens[chunk] == query_lens[chunk - 1] == 1
        if both_decodes and tables[offsets[chunk]] == tables[offsets[chunk - 1]]:
            first, _, group_pages = groups[-1]
            compared = min(group_pages, own_pages)
            same = tables[offsets[chunk] :][:compared] == tables[offsets[first] :][:compared]
            common = compared if same.all() else int(same.argmin())
            if common and 2 * common >= max(own_pages, full_pages[first]):
                groups[-1] = SharedPrefixGroup(first, chunk + 1, common)
                continue
        groups.append(SharedPrefixGroup(chunk, chunk + 1, own_pages))
    return groups
