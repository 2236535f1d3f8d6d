import asyncio
from collections import Counter
from random import Random

import pytest

from decklog.workers.backend.crowd import Crowd


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


async def test_requests_that_hang_leave_every_other_reconcile_one_at_a_time():
    crowd = Crowd(2)
    hanging = [asyncio.create_task(crowd.enter("hangs")) for _ in range(3)]
    first, second = (asyncio.create_task(crowd.enter("other")) for _ in range(2))
    await settle()
    assert [each.done() for each in (*hanging, first, second)] == [True, True, False, True, False]

    crowd.leave("other")
    await settle()
    assert (second.done(), hanging[2].done()) == (True, False)
    hanging[2].cancel()


@pytest.mark.parametrize("seed", range(20))
async def test_no_place_is_lost_or_given_twice_whenever_requests_are_cancelled(seed):
    random, crowd, inside, at_once = Random(seed), Crowd(4), Counter(), 4

    async def request(reconcile):
        await crowd.enter(reconcile)
        inside[reconcile] += 1
        try:
            assert inside.total() - len(+inside) < at_once
            for _ in range(random.randrange(6)):
                await asyncio.sleep(0)
        finally:
            inside[reconcile] -= 1
            crowd.leave(reconcile)

    tasks = []
    for _ in range(300):
        tasks += [asyncio.create_task(request(random.choice("abcdef"))) for _ in range(random.randrange(5))]
        if tasks:
            random.choice(tasks[-30:]).cancel()
        await asyncio.sleep(0)
    results = await asyncio.gather(*tasks, return_exceptions=True)

    assert {type(result) for result in results} == {type(None), asyncio.CancelledError}
    later = [asyncio.create_task(crowd.enter("later")) for _ in range(at_once + 1)]
    await settle()
    assert [each.done() for each in later] == [True] * at_once + [False]
    later[-1].cancel()
