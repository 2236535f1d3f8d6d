"""Turns a change into triggers, by a controller's watches.

A watch's functions are the author's code. If one raises, we cannot know which keys it would have named, so
every key in its scope wakes: that costs time, but misses nothing.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from decklog.api.controller import Controller
from decklog.api.declaring.scope import keys_in
from decklog.api.declaring.watches import EVERY, CacheReader, Every, View
from decklog.data.objects import Item, Key, Kind
from decklog.data.streams.records import Trigger, TriggerType
from decklog.errors import DecklogError, OutOfScope

log = logging.getLogger("decklog.worker")


def triggers_for(
    controller: Controller[Any, Any],
    settings: Any,
    cache: CacheReader,
    kind: Kind,
    old: Item | None,
    new: Item | None,
    at: float,
    refused: Callable[[OutOfScope], None] | None = None,
    *,
    left: bool = False,
) -> Iterator[tuple[Key | Every, Trigger, float]]:
    """The keys to wake, each with its debounce. A key whose object is gone wakes only for that deletion.

    EVERY stands for all keys, or for those of one namespace: `reach_of` tells which from the trigger.
    `refused` hears of a mapping function that has left the controller's scope.
    `left` says that `old` has left the feed's filter, and was not deleted.
    """
    item = new or old
    assert item is not None
    view, feed = View(cache, controller, settings), controller.filters.get(kind)
    for watch in controller.rules.get(kind, ()):
        before, after, selector = old, new, watch.selector
        if selector and feed is not None and (selector.labels, selector.fields) != (feed.labels, feed.fields):
            before, after = selector.shown(kind, old), selector.shown(kind, new)
        gone = TriggerType.LEFT if left or new else TriggerType.DELETED
        change = TriggerType.MODIFIED if before and after else TriggerType.ADDED if after else gone
        try:
            keys, tag = watch.woken(before, after, view), watch.tag
            if keys and keys is not EVERY:
                _check_scope(controller.kind, keys)
        except Exception as error:
            message = "a watch of %s failed on %s, so every key in scope wakes: %r"
            log.warning(message, kind, item.key, error, extra={"controller": controller.name})
            keys, tag = EVERY, ""
            if isinstance(error, OutOfScope):
                if error.namespace != item.namespace:  # Workers that lack it never get as far as this error.
                    keys = set(keys_in(cache, controller.kind, error.namespace))
                if refused is not None:
                    refused(error)
        if not keys:
            continue
        trigger = Trigger(change, at, kind.ref(item.namespace, item.name), item.digest, tag)
        if keys is EVERY:
            yield EVERY, trigger, watch.debounce_seconds
            continue
        for key in sorted(keys):
            if (kind == controller.kind and key == item.key) or _is_primary(controller, cache, key):
                yield key, trigger, watch.debounce_seconds


def reach_of(controller: Controller[Any, Any], trigger: Trigger) -> str:
    """The namespace whose keys a trigger for EVERY wakes. The empty name stands for all."""
    return trigger.ref.namespace if controller.scoped and trigger.ref else ""


def _is_primary(controller: Controller[Any, Any], cache: CacheReader, key: Key) -> bool:
    return (item := cache.get(controller.kind, key)) is not None and controller.is_primary(item)


def _check_scope(primary: Kind, keys: Iterable[Key]) -> None:
    """A key of the wrong scope names no object, so it would wake nothing."""
    for key in keys:
        if key.name and bool(key.namespace) != primary.namespaced:
            advice = "give its key a namespace" if primary.namespaced else 'use Key("", name)'
            raise DecklogError(f"no {primary.kind} has the key {key}: {advice}")
