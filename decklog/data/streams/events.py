"""What the EVENTS stream carries: for each feed, listings and the changes that follow them."""

import enum
from collections.abc import Sequence

import msgspec

from decklog.data.filters import EVERYTHING, Filter, Subset, is_metadata_only, subset_of
from decklog.data.objects import Item, Kind

_FILTERED = "~filtered"


class Position(msgspec.Struct, frozen=True, array_like=True):
    """A place in a stream. A wiped stream starts again at 1, under a new `epoch`."""

    epoch: str = ""
    sequence: int = 0


class Feed(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """One list-and-watch: `Feed(kind, namespace, filter)`. An empty namespace stands for all."""

    kind: Kind
    place: str = ""
    """The namespace, with a suffix if there is a filter. Release 0.1 ignores `filter`, and during an upgrade
    its workers would otherwise take some of a kind's objects for all."""
    filter: Filter = EVERYTHING

    def __post_init__(self) -> None:
        if self.filter and not self.place.endswith(_FILTERED):
            msgspec.structs.force_setattr(self, "place", self.place + _FILTERED)

    @property
    def namespace(self) -> str:
        return self.place.removesuffix(_FILTERED)

    @property
    def form(self) -> tuple[Kind, bool]:
        """Feeds of one form show one version of an object alike, so history keeps their events together."""
        return self.kind, self.filter.metadata_only

    @property
    def subset(self) -> Subset:
        """Feeds that differ only in their namespace fill one table."""
        return subset_of(self.kind, self.filter)

    def may_have(self, body: bytes) -> bool:
        """Whether a version is of the feed's form and within its filter, as far as the version shows."""
        if is_metadata_only(body) != self.filter.metadata_only:
            return False
        known = msgspec.structs.replace(self.filter, fields="") if self.filter.metadata_only else self.filter
        return known.admits(self.kind, body)

    def __str__(self) -> str:
        text = f"{self.kind} in {self.namespace}" if self.namespace else str(self.kind)
        return f"{text} ({self.filter})" if self.filter else text


def feeds_of(kind: Kind, namespaces: Sequence[str], filter: Filter = EVERYTHING) -> list[Feed]:
    return [Feed(kind, name, filter) for name in (namespaces if kind.namespaced and namespaces else [""])]


class ChangeType(enum.StrEnum):
    ADDED = "added"
    MODIFIED = "modified"
    DELETED = "deleted"
    LEFT = "left"
    """A change has taken the object out of the feed's filter. It was not deleted."""


ENDINGS = (ChangeType.DELETED, ChangeType.LEFT)
"""After these, the feed no longer has the object."""


class Change(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A watch event. DELETED and LEFT carry the last state that the feed may show, with a new version."""

    type: ChangeType
    item: Item
    entered: bool = False
    """On a MODIFIED: the change has brought the object into the feed's filter."""


class BatchType(enum.StrEnum):
    BEGIN = "begin"
    """A listing starts. Any unfinished listing of the feed is void."""
    PAGE = "page"
    """Part of a listing; every change is ADDED."""
    END = "end"
    """The listing is whole and replaces the reader's view: what it lacks was deleted, or has left."""
    EVENTS = "events"
    """Changes, in order. With none, it only moves `resource_version` on."""
    UNAVAILABLE = "unavailable"
    """The feed cannot be listed, as `detail` explains. Its view is not current until the next END."""


class Batch(msgspec.Struct, frozen=True, omit_defaults=True):
    """One message of the EVENTS stream."""

    feed: Feed
    type: BatchType
    time: float
    changes: list[Change] = []
    resource_version: str = ""
    """Where a watch may resume. Only END and EVENTS have one."""
    listing: int = 0
    """The stream sequence of the BEGIN that this batch builds on."""
    absent: bool = False
    """On an END: the cluster does not serve the kind, so the listing is empty."""
    detail: str = ""
    """On a BEGIN, why the feed is listed; on UNAVAILABLE, why it cannot be."""
    gap: bool = False
    """On a BEGIN: the feed was not being watched up to here, so events may have been missed.
    On an END: the same, because the API server held the listing up."""
    missed_since: float | None = None
    """With `gap`: the batches since this time were still catching up, so the gap reaches back to it.
    On EVENTS: the changes come late, and may have been made at any time since then."""
    names: tuple[str, ...] = ()
    """On a BEGIN: the kind's singular and short names."""
    annotations: tuple[str, ...] | None = None
    """In a feed of Secrets: the patterns of the annotations that its objects have. Release 0.1 says None."""
    strangers: bytes = b""
    """In a feed that filters by owner, on PAGE and EVENTS: the joined marks of strangers that now exist."""
    strangers_gone: bytes = b""
    """Likewise, of those that were deleted or are strangers no more. No mark is in both."""
    writers: tuple[str, ...] | None = None
    """Set if the feed is sparse, so that history keeps only the objects that mattered: the field managers
    of the controllers."""
