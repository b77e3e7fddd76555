import random
from array import array
from collections import Counter

import pytest
import xxhash

from longreach_engine.cache.eviction import Evictor
from longreach_engine.config import PAGE_SIZE
from support.driving import bare_cache


def table_of(cache, pages, namespace=(), tier=1):
    """A page table with one full page for each number, and one token more."""
    tokens = array("i", [page for page in pages for _ in range(PAGE_SIZE)] + [0])
    return cache.new_page_table(tokens, tier, namespace)


def start(cache, page_table):
    return cache.allocate(page_table, cache.find(page_table, page_table.reusable, 0)) is not None


def store(cache, pages, ttl=0, **scope):
    page_table = table_of(cache, pages, **scope)
    assert start(cache, page_table)
    cache.publish(page_table, len(page_table.tokens))
    pinned = ttl and cache.pin(page_table, ttl)
    cache.free(page_table)
    return pinned


def hits(cache, pages, **scope):
    return cache.find(table_of(cache, pages, **scope), len(pages), 0).spans


def test_a_page_hits_only_after_the_same_prefix():
    cache = bare_cache(16, "model")
    store(cache, [1, 2, 3])
    assert [hits(cache, pages) for pages in ([1, 2, 3, 4], [1, 9, 3], [2, 3])] == [3, 1, 0]


def test_only_written_pages_are_published():
    cache = bare_cache(16, "model")
    page_table = table_of(cache, [1, 2, 3])
    start(cache, page_table)
    cache.publish(page_table, 2 * PAGE_SIZE - 1)
    assert hits(cache, [1, 2, 3]) == 1


def test_different_pages_forced_to_one_hash_miss():
    cache = bare_cache(16, "model", digest=lambda _: b"same")
    store(cache, [1, 1])
    store(cache, [2])
    assert [hits(cache, [2]), hits(cache, [1, 1]), hits(cache, [1], tier=2)] == [0, 1, 0]


def test_the_parts_of_a_namespace_do_not_run_together():
    cache = bare_cache(16, "model")
    store(cache, [1], namespace=("ab", "c"))
    assert [hits(cache, [1], namespace=parts) for parts in (("ab", "c"), ("a", "bc"), ("abc",), ())] == [
        1,
        0,
        0,
        0,
    ]


def test_hashes_depend_on_the_model_and_on_a_random_seed():
    def key(identity, digest=None):
        cache = bare_cache(1, identity, digest)
        return cache.index.hashes(table_of(cache, [1]))[0]

    fixed = xxhash.xxh3_128_digest
    assert key("old", fixed) == key("old", fixed) != key("new", fixed)
    assert key("old") != key("old")


def test_eviction_takes_the_least_recently_used_and_tails_first():
    cache = bare_cache(7, "model")
    store(cache, [1, 2, 3])
    store(cache, [4, 5, 6])
    store(cache, [1, 2, 3])
    store(cache, [7, 8])
    assert [hits(cache, [1, 2, 3]), hits(cache, [4, 5, 6])] == [3, 1]


@pytest.mark.parametrize(
    "digest", [None, lambda data: xxhash.xxh3_64_digest(data)[:1].translate(bytes(range(8)) * 32)]
)
@pytest.mark.parametrize("seed", range(10))
def test_random_use_never_loses_a_page_or_gives_a_wrong_hit(seed, digest):
    rng, cache = random.Random(seed), bare_cache(12, "model", digest)
    live, written, found = [], {}, 0  # written: page -> the scope and prefix whose KV it holds

    def prefix(page_table, index):
        return page_table.scope, page_table.tokens[: (index + 1) * PAGE_SIZE].tobytes()

    for _ in range(400):
        action = rng.choice(["start", "write", "write", "end"])
        if action == "start":
            page_table = table_of(cache, rng.choices(range(2), k=rng.randrange(5)), tier=rng.choice([1, 2]))
            if start(cache, page_table):
                found += page_table.resumed
                written.update(dict.fromkeys(page_table.first_group_pages()[page_table.resumed :]))
                live.append([page_table, page_table.resumed])
        elif live and action == "write":
            page_table, done = entry = rng.choice(live)
            if done < len(page_table.tokens) // PAGE_SIZE:
                written[page_table.first_group_pages()[done]] = prefix(page_table, done)
                entry[1] += 1
                cache.publish(page_table, entry[1] * PAGE_SIZE)
        elif live:
            cache.free(live.pop(rng.randrange(len(live)))[0])

        holders = Counter(page for page_table, _ in live for page in page_table.first_group_pages())
        assert cache.allocator.available == 12 - len(holders)
        for page_table, done in live:
            assert all(
                written[page_table.first_group_pages()[index]] == prefix(page_table, index)
                for index in range(done)
            )
            assert all(holders[page] == 1 for page in page_table.first_group_pages()[done:])
    assert found


def scan(cache, start, count):
    for first in range(start, start + count):
        store(cache, [first, first])


def test_a_scan_of_one_off_prompts_does_not_flush_a_prefix_that_has_hit():
    cache = bare_cache(16, "model")
    for pages in ([1, 2, 3], [1, 2, 3], [4, 5, 6]):
        store(cache, pages)
    scan(cache, 100, 50)
    assert [hits(cache, [1, 2, 3]), hits(cache, [4, 5, 6])] == [3, 0]


def test_new_prefixes_that_keep_returning_displace_old_favourites():
    cache = bare_cache(20, "model")
    for pages in ([1] * 15, [1] * 15, *[[2] * 6, [3] * 6] * 2):
        store(cache, pages)
    assert [hits(cache, [2] * 6), hits(cache, [3] * 6)] == [6, 6]


def with_clock(pages):
    cache, now = bare_cache(pages, "model"), [0.0]
    cache.allocator.evictor = Evictor(pages, lambda: now[0])
    return cache, now


def test_a_pinned_prefix_outlasts_everything_until_its_time_is_up():
    cache, now = with_clock(16)
    assert store(cache, [1, 2, 3], ttl=60) == 3 * PAGE_SIZE
    now[0] = 59.9
    for first in range(100, 130):
        store(cache, [first] * 3)
        store(cache, [first] * 3)
    assert hits(cache, [1, 2, 3]) == 3
    now[0] = 61
    scan(cache, 200, 20)
    assert (hits(cache, [1, 2, 3]), cache.allocator.evictor.pinned) == (0, 0)


def test_pinning_takes_at_most_half_the_pool_and_yields_to_a_request_that_needs_it():
    cache, _ = with_clock(16)
    assert [store(cache, [first] * 5, ttl=60) // PAGE_SIZE for first in (1, 2, 3, 1)] == [5, 3, 0, 5]
    store(cache, [4] * 15)
    assert hits(cache, [4] * 15) == 15


@pytest.mark.parametrize("seed", range(20))
def test_a_page_never_outlasts_its_parent(seed):
    rng, (cache, now), live = random.Random(seed), with_clock(14), []
    for _ in range(500):
        now[0] += rng.random()
        page_table = table_of(cache, rng.choices(range(3), [5, 2, 1], k=rng.randrange(6)))
        page_table.tokens.extend(rng.choices(range(2), k=3))
        if start(cache, page_table):
            live.append(page_table)
        if live and rng.random() < 0.8:
            cache.publish(ending := live.pop(rng.randrange(len(live))), len(ending.tokens))
            if rng.random() < 0.3:
                cache.pin(ending, rng.choice([1, 3, 20]))
            cache.free(ending, len(ending.tokens))
        assert cache.allocator.evictor.pinned <= 7
        assert all(node.entries[0] for node in cache.index.nodes.values())
