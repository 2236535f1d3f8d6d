"""A survey ends early only when listening on could show nothing more."""

import asyncio

import pytest

from decklog.bus import survey
from decklog.bus.membership import BEAT_SECONDS, Membership
from decklog.data.streams.events import Position
from decklog.data.streams.members import BeatContent, Kept
from tests.faults.waiting import running


@pytest.mark.parametrize("awaited", ["a silent member", "events", "history"])
async def test_survey_listens_until_all_are_heard_and_all_is_stored(bus, monkeypatch, awaited):
    monkeypatch.setattr(survey, "_LISTEN_SECONDS", 600)
    await bus.events.append("feed", "")
    await bus.history.append("entries", [])
    tails = {"events": (await bus.events.state()).tail, "history": (await bus.history.state()).tail}
    stored = tails | {awaited: Position()}
    recorder = Membership(
        bus, "recorder", lambda: BeatContent(position=stored["events"], kept=Kept(stored["history"], "", []))
    )
    await Membership(bus, "worker").leave()
    worker = Membership(bus, "worker")
    async with running(worker.run()):
        await worker.joined.wait()
    is_silent = awaited == "a silent member"
    async with (
        running(recorder.run()),
        running(asyncio.sleep(600) if is_silent else worker.run()),
        running(survey.survey(bus)) as (surveying,),
    ):
        assert not (await asyncio.wait([surveying], timeout=2.2 * BEAT_SECONDS))[0]
        stored |= tails
        async with running(worker.run() if is_silent else asyncio.sleep(600)):
            found = await surveying
    assert [member.name for member in found.members] == [recorder.name, worker.name]
