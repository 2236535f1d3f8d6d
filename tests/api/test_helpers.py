"""The small tools that controllers share."""

import asyncio
from datetime import UTC, datetime

import pytest

from decklog import (
    Condition,
    Conflict,
    DecklogError,
    InvalidObject,
    LabelRequirement,
    LabelSelector,
    Metadata,
    Object,
    OwnerReference,
    for_each,
    replace,
)
from decklog.api.status import merge_raw_conditions


async def test_for_each_starts_every_item_in_order_and_only_so_many_at_once():
    started, running, peaks = [], set(), []

    async def work(item):
        started.append(item)
        running.add(item)
        await asyncio.sleep(0)
        peaks.append(len(running))
        running.remove(item)

    await for_each(range(10), work, at_once=3)
    assert (started, max(peaks)) == (list(range(10)), 3)
    with pytest.raises(DecklogError, match="at_once"):
        await for_each(range(10), work, at_once=0)


async def test_for_each_raises_the_first_error_bare_and_cancels_the_rest():
    async def work(item):
        if item:
            raise Conflict("changed", 409)
        await asyncio.Event().wait()

    with pytest.raises(Conflict):
        await for_each(range(3), work, at_once=2)


def test_conditions_are_found_by_type():
    conditions = [Condition.of("Ready", False, "No"), Condition.of("Synced", True, "Yes")]
    assert [Condition.find(conditions, name) for name in ("Synced", "Other")] == [conditions[1], None]
    assert [Condition.holds(conditions, name) for name in ("Ready", "Synced", "Other")] == [
        False,
        True,
        False,
    ]


def test_a_long_message_is_cut_so_that_the_status_is_accepted():
    failed = Condition.of("Ready", False, "Failed", "x" * 40_000)
    (stored,) = merge_raw_conditions([], [failed], datetime.now(UTC))
    assert stored["message"] == "x" * 32_768


def test_an_invalid_selector_shows_with_nothing_to_match():
    LabelSelector(match_labels={"a": "b"}).validate()
    with pytest.raises(InvalidObject):
        LabelSelector(match_expressions=[LabelRequirement(key="a", operator="In")]).validate()


def test_only_a_controlling_owner_controls():
    plain = OwnerReference(api_version="v1", kind="Namespace", name="a", uid="1")
    controlling = replace(plain, name="b", controller=True)
    assert Object(metadata=Metadata(owner_references=[plain])).controlled_by is None
    assert Object(metadata=Metadata(owner_references=[plain, controlling])).controlled_by == controlling
