import asyncio

from longreach_server.fair_shares import Quota, Slots


def test_one_tenant_may_fill_a_quota_and_another_still_gets_its_share():
    quota = Quota(10, tenants=2)
    assert [quota.take("a", 10), quota.take("a", 1), quota.take("b", 5), quota.take("b", 1)] == [1, 0, 1, 0]
    quota.give_back("a", 10)
    assert [quota.take("b", 5), quota.take("b", 1)] == [True, False]


def test_tenants_take_turns_at_slots_and_one_that_leaves_loses_its_turn():
    async def check():
        slots = Slots(per_tenant=1)
        turns = {name: slots.request(name[0]) for name in ["a1", "a2", "a3", "b1", "b2", "c1", "d1"]}

        def holders_after(name):
            slots.release(name[0], turns.pop(name))
            return " ".join(name for name, turn in turns.items() if turn.done())

        holders = list(map(holders_after, ["d1", "a1", "a2", "b1", "c1", "b2"]))
        assert holders == ["a1 b1", "a2 b1", "b1 c1", "b2 c1", "a3 b2", "a3"]

    asyncio.run(check())
