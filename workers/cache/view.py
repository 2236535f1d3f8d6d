"""The cache: the objects of each feed, built from the batches of EVENTS.

- A listing counts only at its end, and then replaces the feed's objects whatever their versions say.
  Versions cannot be trusted to rise, because they go back when etcd is restored.
- Events count only while the feed is listed. After a gap they are ignored until the next listing.
- A listing of Secrets that lacks a declared annotation does not count. The watcher makes another.
- The `changed` handler hears each change that the stream shows, and those that only a listing reveals. The
  worker passes them on to each controller's `Runner.changed`. An object that was replaced by another of the
  same name is reported as a deletion and a creation. `on_left` hears of an object that has left a feed's
  filter, or may have.
- Feeds of one kind with different filters have a table each. A controller reads its own through a `Reader`.

The tables can also hold answers to the worker's own writes, which the stream has yet to show. `OwnWrites`
puts them there through an overlay, which is the feed's `Cover`, and the cache leaves those keys to it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from decklog.data.filters import Filter, Subset, split_marks, stranger_error, stranger_mark, subset_of
from decklog.data.objects import Item, Key, Kind, version_number
from decklog.data.partitions import ALL, namespace_bit
from decklog.data.redaction import public_item
from decklog.data.secret_annotations import Patterns, covers
from decklog.data.streams.events import ENDINGS, Batch, BatchType, ChangeType, Feed
from decklog.data.table import Selection, Table

_OLD_WATCHER = "they come without the annotations that are declared: upgrade the watcher"

Handler = Callable[[Feed, Item | None, Item | None], None]
Transition = tuple[Item | None, Item | None]
"""An object before and after a change. None stands for its absence."""


def digest_of(item: Item | None) -> str | None:
    return None if item is None else item.digest


def _went_back(old: Item | None, new: Item | None, known_until: int) -> bool:
    """Whether an object vanished, or changed to a version that is no newer than what was known."""
    if new is None:
        return old is not None
    known = max(known_until, version_number(old.resource_version) if old else 0)
    return version_number(new.resource_version) <= known


class Comparison(NamedTuple):
    """A refresh has found the feed equal to the server's at a version that the stream had not reached.

    The events that the stream has yet to bring up to that version must then cancel out, as a creation and a
    deletion do. The cache skips the creation, which would show an object that is known to be gone.
    """

    version: int = 0
    awaited: Collection[Key] = ()
    """The exceptions: objects that the cache had from this worker's writes, and not yet from the stream."""

    def makes_void(self, item: Item) -> bool:
        """Whether the object was gone again, or a stranger again, at the compared version."""
        return version_number(item.resource_version) <= self.version and item.key not in self.awaited


@dataclass
class FeedState:
    listed: int = 0
    """The sequence in EVENTS at which the current listing began; 0 while the feed has none."""
    answered: int = 0
    """The sequence of the last BEGIN or UNAVAILABLE."""
    version: int = 0
    """The resourceVersion up to which the stream has shown the feed."""
    absent: bool = False
    """The cluster does not serve the kind."""
    problem: str = ""
    """Why the watcher cannot list the feed."""
    staged: dict[Key, Item] | None = None
    """The pages of a listing that has begun and not ended."""
    strangers: set[bytes] = field(default_factory=set)
    """The marks of the objects that exist, and that a filter by owner leaves out."""
    staged_strangers: set[bytes] = field(default_factory=set)
    compared: Comparison = field(default_factory=Comparison)
    partitions: int = ALL
    """The partitions of namespaces whose objects are kept. Only `decklog.workers.cache.shard` changes it."""

    def has(self, namespace: str) -> bool:
        """Whether that namespace's objects are kept. The empty name stands for all namespaces."""
        return self.partitions == ALL or bool(namespace and namespace_bit(namespace) & self.partitions)

    def narrowed(self, batch: Batch) -> Batch:
        """The batch without the changes to objects that are not kept."""
        if (partitions := self.partitions) == ALL:
            return batch
        return replace(
            batch, changes=[c for c in batch.changes if namespace_bit(c.item.namespace) & partitions]
        )


class Cover(Protocol):
    """Decides what a feed's table shows for the keys that it covers. The cache tells it about the stream."""

    def covered(self) -> Collection[Key]:
        """A live view, which changes as keys are covered and uncovered."""

    def take_event(self, item: Item, *, deleted: bool) -> Item | None:
        """Returns what the stream showed before."""

    def take_listed(self, key: Key, new: Item | None) -> Iterable[Transition]:
        """Returns the changes to report."""


class Cache:
    def __init__(self, feeds: Iterable[Feed], changed: Handler) -> None:
        self.feeds = {feed: FeedState() for feed in feeds}
        self.tables = {feed.subset: Table() for feed in self.feeds}
        self.on_left: Callable[[Feed, Item], None] = lambda feed, item: changed(feed, item, None)
        self.on_loss: Callable[[Feed], None] = lambda feed: None
        """Called when objects vanished or went back in time with no event, as when etcd is restored."""
        self.secret_annotations: Patterns = ()
        """Those that the controllers have declared."""
        self._published_annotations: Patterns = ()
        self._changed = changed
        self._places: dict[tuple[Kind, str], list[Feed]] = {}
        for feed in self.feeds:
            self._places.setdefault((feed.kind, feed.namespace), []).append(feed)
        self._covers: dict[Feed, Cover] = {}

    def reader(self, filters: Mapping[Kind, Filter]) -> "Reader":
        return Reader(self, filters)

    def get(self, subset: Subset, key: Key) -> Item | None:
        return self.tables[subset].items.get(key)

    def list(self, subset: Subset, selection: Selection) -> Sequence[Item]:
        return self.tables[subset].select(selection)

    def count(self, kind: Kind) -> int:
        """An object that several filters let through counts once for each."""
        subsets = {feed.subset for feed in self.feeds if feed.kind == kind}
        return sum(len(self.tables[subset].items) for subset in subsets)

    def newest_first(self, subset: Subset, keys: Iterable[Key]) -> Sequence[Key]:
        """The keys of these cached objects, beginning with the one that changed last."""
        items = self.tables[subset].items
        return sorted(keys, key=lambda key: -version_number(items[key].resource_version))

    def is_watched(self, kind: Kind, namespace: str) -> bool:
        """Whether the kind is watched in that namespace, and this worker keeps the objects there."""
        return any(self.feeds[feed].has(namespace) for feed in self.feeds_in(kind, namespace))

    def feeds_in(self, kind: Kind, namespace: str) -> Sequence[Feed]:
        """The feeds that watch the kind in that namespace: one for each filter."""
        return self._places.get((kind, "")) or self._places.get((kind, namespace), ())

    def item_of(self, kind: Kind, answer: bytes) -> Item:
        """An object from the API server, exactly as the watcher publishes it."""
        return public_item(kind, answer, self._published_annotations)

    def set_cover(self, feed: Feed, cover: Cover) -> None:
        self._covers[feed] = cover

    def invalidate(self) -> None:
        """Events were missed. The objects stay, so that the next listing can tell what changed."""
        for state in self.feeds.values():
            state.listed, state.answered, state.staged = 0, 0, None

    def apply(self, batch: Batch, sequence: int) -> None:
        """Take in one batch. Watch events go to `_apply_events`; a listing is staged until its END."""
        if (state := self.feeds.get(batch.feed)) is None:
            return
        kind, batch = batch.feed.kind, state.narrowed(batch)
        if kind.is_secret and not self._has_our_annotations(batch):
            state.listed, state.staged = 0, None
            state.problem = _OLD_WATCHER if batch.annotations is None else ""
        elif batch.type is BatchType.EVENTS:
            if state.listed:
                version = version_number(batch.resource_version)
                compared = state.compared if state.version < state.compared.version else None
                if (batch.strangers or batch.strangers_gone) and not (
                    compared and version <= compared.version
                ):
                    state.strangers.update(split_marks(batch.strangers))
                    state.strangers.difference_update(split_marks(batch.strangers_gone))
                self._apply_events(batch, compared)
                state.version = version
        elif batch.type is BatchType.BEGIN:
            state.answered, state.staged, state.staged_strangers = sequence, {}, set()
        elif batch.type is BatchType.UNAVAILABLE:
            state.answered, state.listed, state.staged, state.problem = sequence, 0, None, batch.detail
        elif state.staged is not None and batch.type is BatchType.PAGE:
            state.staged_strangers.update(split_marks(batch.strangers))
            known = self.tables[batch.feed.subset].items
            for change in batch.changes:
                # Reusing an unchanged item keeps a listing from doubling the memory.
                same = known.get(key := change.item.key)
                state.staged[key] = same if same and same.digest == change.item.digest else change.item
        elif state.staged is not None:  # The END of a listing.
            listing, state.staged = state.staged, None
            state.strangers, state.staged_strangers = state.staged_strangers, set()
            state.compared = Comparison()
            state.absent, state.problem = batch.absent, ""
            known_until, state.version = state.version, version_number(batch.resource_version)
            changes = self._replace(batch.feed, listing)
            state.listed = state.answered  # Only now, because webhooks read the table from another thread.
            self.report(batch.feed, changes, known_until=known_until)

    def report(self, feed: Feed, changes: Sequence[Transition], *, known_until: int = 0) -> None:
        """Tell the handlers of changes that no event has shown."""
        for old, new in changes:
            if old and not new and self._may_exist(feed, old.key):
                self.on_left(feed, old)
            else:
                self._notify(feed, old, new)
        if any(_went_back(old, new, known_until) for old, new in changes):
            self.on_loss(feed)

    def _may_exist(self, feed: Feed, key: Key) -> bool:
        """Whether an object that the feed lacks may still exist, outside the feed's filter."""
        return feed.filter.can_be_crossed or stranger_mark(key) in self.feeds[feed].strangers

    def _has_our_annotations(self, batch: Batch) -> bool:
        published = batch.annotations or ()
        if not (batch.type is BatchType.UNAVAILABLE or covers(published, self.secret_annotations)):
            return False
        if batch.type in (BatchType.END, BatchType.EVENTS):
            self._published_annotations = published
        return True

    def _apply_events(self, batch: Batch, compared: Comparison | None) -> None:
        """Put each change in the feed's table, and call the `changed` handler, which is the worker's."""
        feed, cover = batch.feed, self._covers.get(batch.feed)
        table, covered = self.tables[feed.subset], cover.covered() if cover else ()
        for change in batch.changes:
            item, deleted = change.item, change.type in ENDINGS
            key, new = item.key, None if deleted else item
            if compared and not deleted and key not in covered and compared.makes_void(item):
                continue  # The later event that deletes it is still reported, and wakes keys.
            old = cover.take_event(item, deleted=deleted) if cover and key in covered else table.put(key, new)
            if change.type is ChangeType.LEFT:
                self.on_left(feed, item)
            else:
                self._notify(feed, item if deleted else old, new)

    def _replace(self, feed: Feed, listing: dict[Key, Item]) -> Sequence[Transition]:
        """Put a listing in place of the feed's objects. Returns what that changed."""
        table, cover, changes = self.tables[feed.subset], self._covers.get(feed), list[Transition]()
        covered = cover.covered() if cover else ()
        namespace = feed.namespace
        gone = [key for key in table.items if namespace in ("", key.namespace) and key not in listing]
        for key in dict.fromkeys((*listing, *gone, *covered)):
            old, new = table.items.get(key), listing.get(key)
            if cover and key in covered:
                changes += cover.take_listed(key, new)
            elif old is not new:
                table.put(key, new)
                if digest_of(old) != digest_of(new):
                    changes.append((old, new))
        return changes

    def _notify(self, feed: Feed, old: Item | None, new: Item | None) -> None:
        if old and new and old.uid != new.uid:
            self._changed(feed, old, None)
            old = None
        if old or new:
            self._changed(feed, old, new)


class Reader:
    """The cache as one controller sees it: of each kind, the table that has its filter."""

    def __init__(self, cache: Cache, filters: Mapping[Kind, Filter]) -> None:
        self.subsets = {kind: subset_of(kind, filters[kind]) for kind in filters}
        self.lent: dict[tuple[Kind, Key], Item] = {}
        """Terminating primary objects outside the selector, which the controller sees until it lets go."""
        self._cache = cache
        self._filters = filters

    def get(self, kind: Kind, key: Key) -> Item | None:
        """Raises ApiError for a stranger."""
        if (item := self._cache.get(self.subsets[kind], key)) is not None:
            return item
        state = self._state(kind, key.namespace) if self._filters[kind].owner else None
        if state is not None and stranger_mark(key) in state.strangers:
            raise stranger_error(kind, key, self._filters[kind])
        return self.lent.get((kind, key))

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]:
        return self._cache.list(self.subsets[kind], selection)

    def is_watched(self, kind: Kind, namespace: str) -> bool:
        return (state := self._state(kind, namespace)) is not None and state.has(namespace)

    def _state(self, kind: Kind, namespace: str) -> FeedState | None:
        for feed in self._cache.feeds_in(kind, namespace):
            if feed.filter == self._filters[kind]:
                return self._cache.feeds[feed]
        return None
