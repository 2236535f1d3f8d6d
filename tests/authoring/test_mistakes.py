"""Mistakes that raise no error still get a message that says what to do."""

import asyncio
import threading

from decklog.replay import save
from tests.authoring import planted
from tests.authoring.planted import Note, declared, note
from tests.processes import Installation


def warnings(caplog, words):
    """Those with these words. On a busy machine there may be others, of a loop that was held up."""
    messages = (record.getMessage() for record in caplog.records if record.name == "decklog.worker")
    return [message for message in messages if words in message]


def test_blocking_call_is_named_by_file_and_line(open_rig, caplog):
    def slow_library_call():
        for _ in range(200):
            threading.Event().wait(0 if warnings(caplog, "slow_library") else 0.05)

    async def reconcile(note, ctx):
        await asyncio.sleep(0)
        slow_library_call()

    with open_rig(declared(reconcile), replayed=False) as rig:
        rig.apply(note())
        rig.settle()
        rig.delete(Note, "a")
    message = warnings(caplog, "slow_library")[0]
    first = slow_library_call.__code__.co_firstlineno
    assert message.startswith(tuple(f"{__file__}:{first + n} (in slow_library_call) blocks" for n in (1, 2)))
    assert "ctx.observe" in message


def test_changing_a_cached_object_harms_nothing_and_is_reported_once(open_rig, caplog):
    seen = []

    async def reconcile(note, ctx):
        seen.append(dict(note.metadata.labels) | ctx.get(Note, note.metadata.name).metadata.labels)
        note.metadata.labels["touched"] = "yes"
        seen.append(ctx.get(Note, note.metadata.name).metadata.labels)

    with open_rig(declared(reconcile)) as rig:
        for copy in "ab":
            rig.apply(note(copy=copy))
            rig.settle()
        assert "labels" not in rig.get(Note, "a")["metadata"]
        rig.delete(Note, "a")
    assert len(seen) >= 4 and not any(seen)
    (message,) = warnings(caplog, "its own copy")
    assert "changed Note.metadata.labels in its own copy of Note default/a" in message


def test_replay_says_when_code_may_have_gone_around_the_context(open_rig, tmp_path):
    with open_rig(planted.impure, replayed=False) as rig:
        rig.apply(note())
        rig.settle()
        rig.delete(Note, "a")
    save(path := tmp_path / "impure.decklog", rig.recorded)
    result = Installation(tmp_path, rig.kubeconfig).run(
        "replay", path, "-c", "tests.authoring.planted:impure"
    )
    assert result.returncode == 1 and "data.token" in result.stdout
    assert "went around the context" in result.stderr and "ctx.observe" in result.stderr
