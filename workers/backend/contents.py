"""Decides which of the content that a reconcile read from the cache has to travel with its record.

A record names each object that was read by its digest, and a replay needs the content behind that digest.
`fill` adds it to the record, except in two cases: this worker has sent it before, or the recorder has stored
it from EVENTS, as it does for every feed that is not sparse.

Both cases assume that the database still has the content. So the worker keeps what a record left out until
the recorder's beats show that the record is stored. `review` sends it after all, in a supplement, and forgets
what has been sent, when:

- the recorder reports a loss: a gap in a stream, a wiped or restored database, or a cut by retention;
- HISTORY is wiped;
- the recorder is overdue, since a loss may then go unreported.

A new worker assumes that it has sent nothing. If a worker dies, what its records left out is missing only if
NATS or the database loses data at the same time.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from decklog.data.filters import is_metadata_only
from decklog.data.objects import Item, Kind, version_number
from decklog.data.streams.events import Feed, Position
from decklog.data.streams.lists import Piece
from decklog.data.streams.members import Beat, Kept
from decklog.data.streams.records import Record
from decklog.engine.journal import Input

OVERDUE_SECONDS = 10.0
"""How long the recorder may take to store a record. The watcher waits as long for one that has stopped."""
_UNCONFIRMED = 20_000
_VIEWS = 64  # If the recorder is more than this many reviews behind, records carry more content.
# While the recorder is behind, retention may remove content unannounced, but only what no record of the
# last ten minutes names.
_UNHEARD_SECONDS = 240.0
_LEAST_REMEMBERED = 10_000
_CARRIED_BYTES = 4 * 2**20  # In one record. More follows in supplements, so that any amount fits HISTORY.
_TRIGGER_BYTES = 4 * 2**20
_WOKEN_SECONDS = 3.0  # Long enough for the recorder to find a uid in some beat.
_WOKEN = 256


@dataclass(slots=True)
class _Unconfirmed:
    """A record that the recorder has not yet reported as stored, with all that it read from the cache."""

    inputs: Sequence[Input]
    began: int
    made: float
    number: int = 0
    """How many entries the history writer had been given, this record included."""
    stored_by: Position | None = None


class Contents:
    """`sparse` are those of the `feeds` that history need not keep whole.

    `cached` counts the cache, and `shown` gives the resourceVersion up to which EVENTS has shown it a feed.
    """

    def __init__(
        self,
        feeds: Collection[Feed] = (),
        sparse: Sequence[Feed] = (),
        cached: Callable[[], int] = int,
        shown: Callable[[Feed], int] = lambda feed: 0,
    ) -> None:
        self._shown = shown
        self.sparse = list(sparse)
        self._sparse = {feed.kind: [each for each in sparse if each.kind == feed.kind] for feed in sparse}
        self._whole = {
            kind: [feed for feed in feeds if feed.kind == kind]
            for kind in {feed.kind for feed in feeds} - self._sparse.keys()
        }
        self._cached = cached
        # Two generations, each larger than the cache, so that a list that keeps being read is sent once.
        self._sent: set[str] = set()
        self._sent_earlier: set[str] = set()
        self._forgotten_at = time.monotonic()
        self._kept_from: dict[Kind, int] = {}
        """The kinds whose versions the recorder keeps, with the sequence of EVENTS from which it does."""
        self._stored_until: dict[Feed, int] = {}
        """The resourceVersion up to which the recorder has stored each feed."""
        self._views: deque[tuple[Position, dict[Feed, int]]] = deque(maxlen=_VIEWS)
        """The feeds' versions at places in EVENTS that the recorder has yet to reach."""
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._last: Record | None = None
        self._losses: str | None = None
        self._epoch = ""
        self._away = True  # The recorder has not been heard yet, or is overdue.
        self._triggers: OrderedDict[str, tuple[Kind, Item]] = OrderedDict()
        self._trigger_bytes = 0
        self._woken: OrderedDict[str, float] = OrderedDict()

    def woke(self, kind: Kind, item: Item) -> None:
        """Hold a version that has woken a key until its record is made, since the cache may move on."""
        if item.digest not in self._triggers:
            self._triggers[item.digest] = (kind, item)
            self._trigger_bytes += len(item.body)
        while self._trigger_bytes > _TRIGGER_BYTES:
            self._trigger_bytes -= len(self._triggers.popitem(last=False)[1][1].body)
        if kind in self._sparse:
            self._woken[item.uid] = time.monotonic()
            self._woken.move_to_end(item.uid)
            if len(self._woken) > _WOKEN:
                self._woken.popitem(last=False)

    def woken(self) -> list[str]:
        """The uids of sparse feeds' objects that have lately woken a key. Beats take them to the recorder."""
        oldest = time.monotonic() - _WOKEN_SECONDS
        return [uid for uid, at in list(self._woken.items()) if at > oldest]

    def fill(self, record: Record, inputs: Sequence[Input], number: int) -> list[Record]:
        """The record with the content that is due, and any supplements. `number` entries precede it."""
        due: dict[str, tuple[bytes, Feed | None]] = {}
        for kind, read in inputs:
            self._gather(record, kind, read, due, is_read=True)
        for trigger in record.triggers:
            if (woke := self._triggers.pop(trigger.digest, None)) is not None:
                self._trigger_bytes -= len(woke[1].body)
                self._gather(record, *woke, due, is_read=False)
                inputs = inputs if inputs and inputs[0][1] is woke[1] else [*inputs, woke]
        for write in record.writes:
            if write.after in record.objects:
                self._sent.add(write.after)
        filled = list(_carrying(record, due)) if due else [record]
        self._unconfirmed.append(_Unconfirmed(inputs, record.began, time.monotonic(), number + len(filled)))
        self._last = record
        return filled

    def _gather(
        self,
        record: Record,
        kind: Kind,
        read: Item | Piece,
        due: dict[str, tuple[bytes, Feed | None]],
        *,
        is_read: bool,
    ) -> None:
        name = read.digest
        # A trigger may have waited since before a gap, which then swallowed its event.
        if name in self._sent or (is_read and isinstance(read, Item) and self._is_kept(record, kind, read)):
            return
        if name in self._sent_earlier:
            self._sent.add(name)
        elif not isinstance(read, Item):
            self._sent.add(name)
            due[name] = (read.content, None)
            for child in read.children:
                self._gather(record, kind, child, due, is_read=is_read)
        elif name not in record.objects:  # What is there already may be a simulated answer.
            self._sent.add(name)
            due[name] = (read.body, _feed_of(self._sparse.get(kind, ()), read) if is_read else None)

    def _is_kept(self, record: Record, kind: Kind, item: Item) -> bool:
        """Whether the recorder is known to have stored this version from EVENTS."""
        if (since := self._kept_from.get(kind)) is None or record.began < since:
            return False
        if (feed := _feed_of(self._whole[kind], item)) is None:
            return False
        # EVENTS may yet drop a newer version, and may never bring one that is only in the overlay.
        # The feed's own version is the lower of the two after etcd was restored.
        until = min(self._stored_until.get(feed, -1), self._shown(feed))
        return version_number(item.resource_version) <= until

    def note_followed(self, position: Position) -> None:
        """The cache shows EVENTS up to here."""
        if not self._views or self._views[-1][0] != position:
            feeds = (feed for feeds in self._whole.values() for feed in feeds)
            self._views.append((position, {feed: self._shown(feed) for feed in feeds}))

    def review(self, beats: Sequence[Beat], tail: Position, sent: int, submitted: int) -> list[Record]:
        """Learn from the recorder's beats what is stored or lost, and return the supplements that are due.

        The history writer has been given `submitted` entries. The first `sent` of them are in HISTORY, at or
        before `tail`.
        """
        said = [(beat.kept, beat.position) for beat in beats if beat.kept and beat.position]
        kept, events = max(said, key=lambda pair: pair[0].history.sequence, default=(None, None))
        lost, self._epoch = self._epoch not in ("", tail.epoch), tail.epoch
        if kept is not None:
            if self._losses is None:
                self._away = False
            lost |= self._losses not in (None, kept.losses)
            self._losses = kept.losses
        if not lost:
            self._confirm(kept, tail, sent)
        now, waiting = time.monotonic(), self._unconfirmed
        while waiting and (len(waiting) > _UNCONFIRMED or now > waiting[0].made + OVERDUE_SECONDS):
            if not self._away:
                lost = self._away = True
                break
            waiting.popleft()
        if lost or (self._away and now > self._forgotten_at + _UNHEARD_SECONDS):
            self._sent, self._sent_earlier, self._kept_from, self._forgotten_at = set(), set(), {}, now
        elif len(self._sent) > max(_LEAST_REMEMBERED, 2 * self._cached()):
            self._sent, self._sent_earlier = set(), self._sent
        if lost:
            return self.supplements(submitted)
        self._trust(kept, events)
        return []

    def _confirm(self, kept: Kept | None, tail: Position, sent: int) -> None:
        """Let go of the records that the recorder has stored."""
        waiting = self._unconfirmed
        for each in reversed(waiting):
            if each.stored_by is not None:
                break
            if each.number <= sent:
                each.stored_by = tail
        while kept and waiting and (place := waiting[0].stored_by):
            if place.epoch != kept.history.epoch or place.sequence > kept.history.sequence:
                break
            waiting.popleft()
            self._away = False

    def _trust(self, kept: Kept | None, events: Position | None) -> None:
        """Note of which kinds the recorder stores every version, and up to which version it has done so."""
        if kept is None or events is None or self._away:
            self._kept_from = {}
            return
        views = self._views
        while views and (views[0][0].epoch != events.epoch or views[0][0].sequence <= events.sequence):
            place, versions = views.popleft()
            self._stored_until = versions if place.epoch == events.epoch else {}
        kinds = [kind for kind, feeds in self._whole.items() if set(feeds) <= set(kept.whole)]
        self._kept_from = {kind: self._kept_from.get(kind, events.sequence) for kind in kinds}

    def supplements(self, submitted: int) -> list[Record]:
        """All that the unconfirmed records left out, unless it was sent since the last loss."""
        waiting, self._unconfirmed, self._kept_from = self._unconfirmed, deque(), {}
        if not waiting or self._last is None:
            return []
        inputs = list({read.digest: (kind, read) for each in waiting for kind, read in each.inputs}.values())
        # Some are triggers, which may be older than any record. So none can be taken for a current version.
        filled = self.fill(replace(_bare(self._last), began=0), inputs, submitted)
        if not filled[0].objects:
            self._unconfirmed.clear()
            return []
        return filled


def _feed_of(feeds: Sequence[Feed], item: Item) -> Feed | None:
    """The feed that publishes this version, if any. The worker may have fetched or trimmed it by itself."""
    trimmed = is_metadata_only(item.body)
    for feed in feeds:
        covers = feed.namespace in ("", item.namespace) and feed.filter.metadata_only == trimmed
        if covers and (not feed.filter.is_partial or feed.filter.admits(feed.kind, item.body)):
            return feed
    return None


def _bare(record: Record) -> Record:
    return replace(record, triggers=[], reads=[], writes=[], objects={}, versions=[], supplement=True)


def _carrying(record: Record, due: dict[str, tuple[bytes, Feed | None]]) -> Iterator[Record]:
    objects, versions, size = dict(record.objects), dict[Feed, list[str]](), 0
    for name, (body, feed) in due.items():
        if size > _CARRIED_BYTES:
            yield replace(record, objects=objects, versions=list(versions.items()))
            record, objects, versions, size = _bare(record), {}, {}, 0
        objects[name] = body
        size += len(body)
        if feed is not None:
            versions.setdefault(feed, []).append(name)
    yield replace(record, objects=objects, versions=list(versions.items()))
