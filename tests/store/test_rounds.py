import asyncio
from contextlib import aclosing

from decklog.bus import Bus, NatsOptions, Stream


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
