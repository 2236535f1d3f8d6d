import asyncio
import random
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from decklog.bus import Bus, NatsOptions, Stream
from decklog.bus.connection import persist
from decklog.bus.pulling import PULL_SECONDS, Idle, IdleChecks


async def test_paused_reader_is_sent_nothing_and_then_all_that_gathered(nats_server):
    paused, resume, read = asyncio.Queue(), asyncio.Queue(), []

    async def pause():
        paused.put_nowait(len(read))
        await resume.get()

    async def follow():
        async with aclosing(numbers.follow(pause=pause)) as deliveries:
            async for delivery in deliveries:
                read.append(delivery.value)

    async with Bus.open(NatsOptions(nats_server.url), "default") as bus, asyncio.timeout(60):
        numbers = Stream(bus.connection, bus.health, "NUMBERS", "numbers", int, {})
        await numbers.state()
        client = await bus.connection.client()
        async with asyncio.TaskGroup() as group:
            reader = group.create_task(follow())
            await numbers.append("all", 0)
            assert await paused.get() == 1
            received = client.stats["in_msgs"]
            for number in range(1, 101):
                await numbers.append("all", number)
            assert client.stats["in_msgs"] == received + 100  # Only the acknowledgements.
            resume.put_nowait(None)
            assert await paused.get() == 101
            reader.cancel()
    assert read == list(range(101))


@pytest.fixture
async def numbers(nats_server):
    async with Bus.open(NatsOptions(nats_server.url), "default") as bus:
        stream = Stream(bus.connection, bus.health, "NUMBERS", "numbers", int, {})
        await stream.state()
        await stream.append("all", 0)
        yield stream


async def test_purge_behind_a_paused_reader_is_a_gap_though_nothing_follows_it(numbers, monkeypatch):
    monkeypatch.setattr("decklog.bus.pulling._CHECK_SECONDS", 3600)
    # Requests that expire early must not hide that the reader was away between two of them.
    monkeypatch.setattr("decklog.bus.pulling.in_step", lambda seconds: seconds / 5)
    rounds = []

    async def purge_after_the_second_round():
        rounds.append(None)
        if len(rounds) == 2:
            await numbers.trim(await numbers.append("all", 2))

    following = numbers.follow(pause=purge_after_the_second_round)
    async with asyncio.timeout(30), aclosing(following) as deliveries:
        assert (await anext(deliveries)).value == 0
        second = asyncio.ensure_future(anext(deliveries))
        await asyncio.sleep(PULL_SECONDS / 2)  # The reader has been idle, and has found nothing amiss.
        await numbers.append("all", 1)
        assert (await second).value == 1
        assert (await anext(deliveries)).gap == "messages were removed before they were read"


async def test_idle_reader_notices_a_wipe_without_asking_for_the_state(numbers, monkeypatch):
    monkeypatch.setattr(IdleChecks, "is_due", lambda checks, idle: False)
    async with asyncio.timeout(30), aclosing(numbers.follow()) as deliveries:
        assert (await anext(deliveries)).value == 0
        await numbers._api("STREAM.DELETE.NUMBERS")
        assert (await anext(deliveries)).gap == "the stream was wiped"


@pytest.mark.parametrize(("replicas", "expected"), [(1, [0, 11, 15.5]), (3, [*range(15), 15.5, 16.5])])
def test_idle_reader_of_one_replica_asks_seldom_or_after_being_away(monkeypatch, replicas, expected):
    checks, asked = IdleChecks(replicas), []
    for now in [*range(15), 15.5, 16.5]:
        monkeypatch.setattr("decklog.bus.pulling.time", SimpleNamespace(monotonic=lambda now=now: now))
        if checks.is_due(Idle(was_away=now == 15.5)):
            asked.append(now)
    assert asked == expected


async def test_values_appended_together_are_all_stored_in_order_whatever_their_size(nats_server):
    too_large_for_one_message = random.Random(0).randbytes(3 * 2**20)
    values = [("a", b"1"), ("b", too_large_for_one_message), ("a", b"2"), ("c", b"3")]
    async with Bus.open(NatsOptions(nats_server.url), "default") as bus, asyncio.timeout(30):
        stream = Stream(bus.connection, bus.health, "BODIES", "bodies", bytes, {})
        await persist(lambda: stream.append_all(values))  # The first attempt finds no stream.
        assert {subject: (await stream.last(subject))[1] for subject, _ in values} == dict(values)
