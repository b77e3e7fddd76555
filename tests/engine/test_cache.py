import random
from array import array
from collections import Counter

import pytest
import xxhash

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.config import PAGE_SIZE


def chain_of(cache, pages, namespace=(), tier=1):
    """A chain of one full page for each number, and one token more."""
    tokens = array("i", [page for page in pages for _ in range(PAGE_SIZE)] + [0])
    return cache.chain(tokens, tier, namespace)


def store(cache, pages, **scope):
    chain = chain_of(cache, pages, **scope)
    assert cache.attach(chain, cache.match(chain))
    cache.publish(chain, len(chain.tokens))
    cache.detach(chain)


def hits(cache, pages, **scope):
    return len(cache.match(chain_of(cache, pages, **scope)))


def test_a_page_hits_only_after_the_same_prefix():
    cache = PrefixCache(16, "model")
    store(cache, [1, 2, 3])
    assert [hits(cache, pages) for pages in ([1, 2, 3, 4], [1, 9, 3], [2, 3])] == [3, 1, 0]


def test_only_written_pages_are_published():
    cache = PrefixCache(16, "model")
    chain = chain_of(cache, [1, 2, 3])
    cache.attach(chain, [])
    cache.publish(chain, 2 * PAGE_SIZE - 1)
    assert hits(cache, [1, 2, 3]) == 1


def test_different_pages_forced_to_one_hash_miss():
    cache = PrefixCache(16, "model", digest=lambda _: b"same")
    store(cache, [1, 1])
    store(cache, [2])
    assert [hits(cache, [2]), hits(cache, [1, 1]), hits(cache, [1], tier=2)] == [0, 1, 0]


def test_the_parts_of_a_namespace_do_not_run_together():
    cache = PrefixCache(16, "model")
    store(cache, [1], namespace=("ab", "c"))
    assert [hits(cache, [1], namespace=parts) for parts in (("ab", "c"), ("a", "bc"), ("abc",), ())] == [
        1,
        0,
        0,
        0,
    ]


def test_keys_depend_on_the_model_and_on_a_random_seed():
    def key(identity, digest=None):
        cache = PrefixCache(1, identity, digest)
        return cache.keys(chain_of(cache, [1]))[0]

    fixed = xxhash.xxh3_128_digest
    assert key("old", fixed) == key("old", fixed) != key("new", fixed)
    assert key("old") != key("old")


def test_eviction_takes_the_least_recently_used_and_tails_first():
    cache = PrefixCache(7, "model")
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
    rng, cache = random.Random(seed), PrefixCache(12, "model", digest)
    live, written, found = [], {}, 0  # written: page -> the scope and prefix whose KV it holds

    def prefix(chain, index):
        return chain.scope, chain.tokens[: (index + 1) * PAGE_SIZE].tobytes()

    for _ in range(400):
        action = rng.choice(["start", "write", "write", "end"])
        if action == "start":
            chain = chain_of(cache, rng.choices(range(2), k=rng.randrange(5)), tier=rng.choice([1, 2]))
            matched = cache.match(chain)
            if cache.attach(chain, matched):
                found += len(matched)
                written.update(dict.fromkeys(chain.pages[len(matched) :]))
                live.append([chain, len(matched)])
        elif live and action == "write":
            chain, done = entry = rng.choice(live)
            if done < len(chain.tokens) // PAGE_SIZE:
                written[chain.pages[done]] = prefix(chain, done)
                entry[1] += 1
                cache.publish(chain, entry[1] * PAGE_SIZE)
        elif live:
            cache.detach(live.pop(rng.randrange(len(live)))[0])

        holders = Counter(page for chain, _ in live for page in chain.pages)
        assert cache.allocator.available == 12 - len(holders)
        for chain, done in live:
            assert all(written[chain.pages[index]] == prefix(chain, index) for index in range(done))
            assert all(holders[page] == 1 for page in chain.pages[done:])
    assert found
