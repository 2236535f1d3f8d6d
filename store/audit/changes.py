"""Reads out of an object's versions what they show about the request behind each change.

The API server leaves times in an object, by its own clock and in whole seconds: when it was created, when its
deletion was asked for, and when each field manager last set a field. Such a *stamp* that the version before
did not have was made during the request.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from decklog.data.managed_fields import ManagerEntry
from decklog.data.nesting import at_any_depth
from decklog.data.streams.events import ChangeType


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str = ""
    generate_name: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    finalizers: list[str] | None = None
    managed_fields: list[ManagerEntry] | None = None


class _Body(msgspec.Struct):
    metadata: _Metadata


_SET_BY_DELETION = {"foregroundDeletion", "orphan"}
_decode = at_any_depth(msgspec.json.Decoder(_Body).decode)


class Stamp(NamedTuple):
    second: float
    manager: str | None = None


class Change(NamedTuple):
    """One event. `at` is when the watcher saw it, by the watcher's clock."""

    id: int
    type: ChangeType
    at: float
    listed: bool = False
    uid: str = ""
    version: str = ""
    version_before: str = ""
    seen_before: float | None = None
    """When the version before was seen."""
    created: float | None = None
    is_generated: bool = False
    """Its name may be one that the server made up."""
    stamps: Sequence[Stamp] = ()
    """Those of the field managers that are new in this version."""
    latest_stamp: float = 0
    marked: float | None = None
    """The second in which its deletion was asked for, if this version is the first to show that."""
    was_terminating: bool = False
    was_held: bool = False
    """The version before had a finalizer that no deletion can remove."""
    was_finalized: bool = False
    """Nothing held the version before, so the request that made it may have removed the object too."""


def metadata_in(body: bytes | None) -> _Metadata:
    try:
        return _decode(body).metadata if body else _Metadata()
    except msgspec.DecodeError:
        return _Metadata()


def _stamp_of(entry: ManagerEntry) -> Stamp | None:
    try:
        return Stamp(datetime.fromisoformat(entry.time or "").timestamp(), entry.manager)
    except ValueError:
        return None


def change_of(event: Any, new: _Metadata, before: tuple[Any, _Metadata] | None) -> Change:
    """`event` is a row of `events`, and `before` is the one before it in its feed, with its metadata."""
    type_ = ChangeType(event.type)
    earlier, old = before if before and type_ is not ChangeType.ADDED else (None, _Metadata())
    timed = [(entry, stamp) for entry in new.managed_fields or () if (stamp := _stamp_of(entry))]
    marked = None
    if new.deletion_timestamp and not old.deletion_timestamp and earlier:
        marked = new.deletion_timestamp.timestamp() - (new.deletion_grace_period_seconds or 0)
    return Change(
        event.id,
        type_,
        event.at,
        event.listed,
        new.uid,
        event.resource_version,
        earlier.resource_version if earlier else "",
        earlier.at if earlier else None,
        new.creation_timestamp.timestamp() if new.creation_timestamp else None,
        bool(new.generate_name),
        [stamp for entry, stamp in timed if entry not in (old.managed_fields or ())],
        max((stamp.second for _, stamp in timed), default=0),
        marked,
        old.deletion_timestamp is not None,
        not _SET_BY_DELETION.issuperset(old.finalizers or ()),
        old.deletion_grace_period_seconds == 0 and not old.finalizers,
    )
