"""Compares today's `ensure` with a record in which it wrote by server-side apply and made no dry runs.

The two send different requests for the same decision. A recorded apply names the desired object, so it
counts as the same write when today's code desires that object too.
"""

from typing import Any

import msgspec

from decklog.apply.clues import is_free_form
from decklog.apply.differences import Entry, Path
from decklog.apply.options import parse_paths
from decklog.apply.patches import identical, is_within, patched, replaced
from decklog.apply.plan import without_initial
from decklog.data.managed_fields import Owners, entries_of
from decklog.data.objects import digest
from decklog.data.redaction import MASK
from decklog.data.streams.records import Verb, Write
from decklog.engine.backend import Desired, Target
from decklog.replay.calls.matching import Unmatched, content


def as_sent_today(write: Write) -> Write:
    """An apply that could only create, as the creation that it stands for."""
    if write.verb is not Verb.APPLY or write.before:
        return write
    data = msgspec.json.decode(write.body)
    if data["metadata"].pop("resourceVersion", None) is None:
        return write  # An Event, which is still written so.
    return msgspec.structs.replace(write, verb=Verb.CREATE, body=msgspec.json.encode(data))


def settled_name(desired: Desired) -> str:
    """How such a record names a desired object that was known to need no write."""
    return digest(msgspec.json.encode(desired, order="deterministic"))


def take_equivalent(unmatched: Unmatched, write: Write, target: Target, before: bytes) -> Write | None:
    """Take the recorded patch, apply or both that did what this patch does. Returns them as one write."""
    assert target.desired is not None
    patch = unmatched.take(write)
    apply = unmatched.counterpart(msgspec.structs.replace(write, verb=Verb.APPLY))
    if apply is None or not _asks_the_same(apply, write, target, before):
        return patch
    if patch is None and (earlier := unmatched.counterpart(write)) and earlier.after == apply.before:
        unmatched.take(patch := earlier)
    unmatched.take(apply)
    return msgspec.structs.replace(apply, before=(patch or apply).before)


def differs_only_in_defaults(recorded: Write | None, write: Write, target: Target, before: bytes) -> bool:
    """Whether this patch leaves the object as the recorded one did, or as it was if there is none.

    It may also remove fields that could be the server's defaults. Today's `ensure` would learn from a dry run
    that they come back, where the original knew them from a table.
    """
    live = msgspec.json.decode(before)
    old = patched(live, content(recorded)) if recorded else live
    new = (replaced if target.whole_fields else patched)(live, content(write))
    for result in (old, new):
        result["metadata"] = result["metadata"] | {"resourceVersion": ""}
    managers = {entry.get("manager", "") for entry in entries_of(live)}
    applied = [
        fields for name in managers if name.startswith("decklog-") for fields in Owners.of(live, name).ours
    ]
    return _lacks_only_defaults(old, new, Owners(tuple(applied)), ())


def _lacks_only_defaults(old: Any, new: Any, owners: Owners, path: Path) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() | new.keys():
            below, place = owners.below(f"f:{key}"), (*path, key)
            if key not in old:
                # An empty selector selects all, where none selects nothing. A pod's is a plain map.
                is_selector = key.endswith("elector") and "containers" not in new
                fits = new[key] in ({}, []) and not is_selector
            elif key not in new:
                fits = not (below.applied or is_free_form(place))
            else:
                fits = _lacks_only_defaults(old[key], new[key], below, place)
            if not fits:
                return False
        return True
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(
            _lacks_only_defaults(was, now, _owners_of_entry(owners, was), (*path, Entry(number)))
            for number, (was, now) in enumerate(zip(old, new, strict=True))
        )
    return identical(old, new)


def _owners_of_entry(owners: Owners, entry: Any) -> Owners:
    members = (member for member, keys in owners.entries().items() if is_within(keys, entry))
    return owners.below(next(members, ""))


def _asks_the_same(apply: Write, write: Write, target: Target, before: bytes) -> bool:
    assert target.desired is not None
    applied, changes = content(apply), content(write)
    result = (replaced if target.whole_fields else patched)(msgspec.json.decode(before), changes)
    if target.kind.is_secret:  # Its values are masked, and its annotations are not in `before`.
        return is_within(_masked(_present(changes)), _masked(applied))
    desired = without_initial(target.desired.fields, parse_paths(**target.desired.options))
    return is_within(desired, applied) and is_within(applied, result)


def _present(patch: Any) -> Any:
    return patched({}, patch)


def _masked(value: Any) -> Any:
    return {key: _masked(entry) for key, entry in value.items()} if isinstance(value, dict) else MASK
