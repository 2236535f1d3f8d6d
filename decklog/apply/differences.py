"""Places in an object, and what can be found at one when a desired object is compared with a live one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from decklog.apply.patches import identical
from decklog.data.managed_fields import Owners
from decklog.data.paths import EntryName, EntryWith, format_path

ABSENT: Any = msgspec.UNSET

_encode = msgspec.msgpack.Encoder(order="sorted").encode


class Entry(NamedTuple):
    """A step into a list: to the nth of the entries that have these key fields, or this value.

    In a list whose entries the server does not tell apart there is neither, and `number` is the position.
    """

    number: int
    keys: tuple[tuple[str, Any], ...] = ()
    value: Any = None


Path = tuple[str | Entry, ...]


def identity_of(entry: Any, keys: tuple[str, ...]) -> Entry:
    """What tells an entry of a merged list from the others: these key fields, or with none, its value."""
    if keys and isinstance(entry, dict):
        return Entry(
            0, tuple((key, entry[key]) for key in keys if isinstance(entry.get(key), str | int | float))
        )
    return Entry(0, value=entry if isinstance(entry, str) else msgspec.json.encode(entry, order="sorted"))


class Values:
    """Looks up places in one object. Each of its lists is searched once."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self._indexes: dict[tuple[int, tuple[str, ...]], dict[Entry, list[Any]]] = {}

    def __getitem__(self, path: Path) -> Any:
        """ABSENT if the object has no such place."""
        value = self.obj
        for step in path:
            if isinstance(step, str):
                value = value.get(step, ABSENT) if isinstance(value, dict) else ABSENT
            else:
                found = self._matching(value, step) if isinstance(value, list) else []
                value = found[step.number] if step.number < len(found) else ABSENT
        return value

    def _matching(self, entries: list[Any], step: Entry) -> list[Any]:
        if not step.keys and step.value is None:
            return entries
        keys = tuple(dict(step.keys))
        if (index := self._indexes.get((id(entries), keys))) is None:
            index = self._indexes[id(entries), keys] = {}
            for entry in entries:
                index.setdefault(identity_of(entry, keys), []).append(entry)
        return index.get(step._replace(number=0), [])


def describe(paths: Iterable[Path], limit: int = 5) -> str:
    """The places as a user would name them in an option of `ensure`."""
    texts = list(dict.fromkeys(format_path(map(_readable, path)) for path in paths))
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def _readable(step: str | Entry) -> str | int | EntryWith:
    if isinstance(step, str):
        return step
    if not step.keys:
        return (
            step.number
            if step.value is None
            else EntryName(step.value if isinstance(step.value, str) else "*")
        )
    key, value = step.keys[0]
    return EntryName(value) if key == "name" else EntryWith(key, str(value))


def name_of(value: Any) -> str:
    """A short digest, by which a settlement names a place or a difference."""
    try:
        return xxh3_64_hexdigest(_encode(value))
    except OverflowError:  # JSON has integers that MessagePack cannot hold.
        return xxh3_64_hexdigest(msgspec.json.encode(value, order="sorted"))


class Difference(msgspec.Struct, frozen=True, gc=False):
    """A place where the live value is not the wanted one. Either can be ABSENT."""

    path: Path
    live: Any
    wanted: Any
    owners: Owners
    name: str

    @classmethod
    def at(cls, path: Path, live: Any, wanted: Any, owners: Owners) -> "Difference":
        sides = [] if live is ABSENT else [live], [] if wanted is ABSENT else [wanted]
        return cls(path, live, wanted, owners, name_of((path, sides)))

    @property
    def removes(self) -> bool:
        return self.wanted is ABSENT

    def remains_in(self, obj: Values) -> bool:
        """Whether that object has the same value here as the live one."""
        found = obj[self.path]
        # The server shows some empty lists as null.
        return identical(found, self.live) or (found is None and self.live is ABSENT and self.wanted == [])


class Leftover(NamedTuple):
    """A live value that is not desired, and stays because `ensure` did not set it."""

    path: Path
    value: Any
    owners: Owners
    orphaned: bool = False
    """Whether it is what is left of a value from which our own fields are being removed."""
