"""Bounded concurrency inside one reconcile."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from decklog.errors import DecklogError

T = TypeVar("T")


async def for_each(items: Sequence[T], work: Callable[[T], Awaitable[None]], *, at_once: int) -> None:
    """Await `work(item)` for every item, starting them in order and `at_once` at a time.

    The first error cancels the rest and is raised as it is, so a Conflict is still a quick retry. To go on
    past an error, catch it inside `work`.
    """
    if at_once < 1:
        raise DecklogError(f"for_each needs at_once of 1 or more, not {at_once}")
    waiting = iter(items)

    async def drain() -> None:
        for item in waiting:
            await work(item)
            if len(items) > at_once:
                # A settled item needs no request, and thousands of them must not hold up other keys.
                await asyncio.sleep(0)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(items), at_once)):
                group.create_task(drain())
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first


async def results_of(works: Sequence[Callable[[], Awaitable[T]]], *, at_once: int) -> list[T]:
    """The result of each, or the error of the first in the sequence that failed.

    All run to their end, since a write that is cancelled on its way has an unknown outcome.
    """
    results: dict[int, T] = {}
    errors: dict[int, Exception] = {}

    async def run(place: int) -> None:
        try:
            results[place] = await works[place]()
        except Exception as error:
            errors[place] = error

    await for_each(range(len(works)), run, at_once=at_once)
    if errors:
        raise errors[min(errors)]
    return [results[place] for place in range(len(works))]
