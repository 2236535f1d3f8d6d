"""What a ledger says, and each way in which that changes. There is no I/O here.

`used` and the entries together are never less than what the objects use, now or once the admitted requests
end:

- Use grows only by a request, whose entry is written before it is admitted.
- An entry that ends is added to `used`. So it does not matter whether its request stored anything.
- Only a count lowers `used`. It lists the objects after the sheet was read, and so shows every request that
  had ended by then. It keeps each entry of which it cannot tell, and whatever was added to `used` meanwhile.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from decklog.api.webhooks.reserving import Amounts, Shortfall, amounts_of, as_text, excess
from decklog.data.objects import Key, version_number
from decklog.models.quantity import Quantity

_ZERO = Quantity()


class Listed(NamedTuple):
    """One object, as a count found it."""

    uid: str
    version: str
    amounts: Amounts


class Count(NamedTuple):
    """What the API server listed."""

    id: str
    basis: str
    """Equal for counts of the same population in the same namespaces."""
    objects: Mapping[Key, Listed]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """The reservation of one request."""

    namespace: str
    name: str
    uid: str
    amounts: dict[str, str]
    version: str = ""
    """The resourceVersion that an update replaces. Empty for a creation."""
    covered: dict[str, str] = {}
    """What the last count found in use under this name. A creation can succeed only once that is gone."""

    @property
    def slot(self) -> tuple[str, str, str]:
        """Requests for one slot exclude each other, as a retry does the first try."""
        return self.namespace, self.name, self.version

    @property
    def charge(self) -> Amounts:
        return excess(amounts_of(self.amounts), amounts_of(self.covered))

    def is_over(self, uid: str, version: str) -> bool:
        """Whether this stored version of an object shows that the request can store nothing more."""
        return uid == self.uid and (
            not self.version or version_number(version) > version_number(self.version)
        )

    def after(self, count: Count) -> "Entry | None":
        """What remains of it, given a count that began after its request did."""
        if (found := count.objects.get(Key(self.namespace, self.name))) is None:
            return replace(self, covered={})
        if self.is_over(found.uid, found.version):
            return None
        return replace(self, covered={} if self.version else as_text(found.amounts))


class Sheet(msgspec.Struct, frozen=True):
    count: str = ""
    """The id of the last count."""
    basis: str = ""
    used: dict[str, str] = {}
    entries: dict[str, Entry] = {}
    """By the id of the review."""

    def with_entry(self, review: str, entry: Entry) -> "Sheet":
        return replace(self, entries=self.entries | {review: entry})

    def without(self, ended: Collection[str]) -> "Sheet":
        """The requests of these reviews have ended, in whichever way."""
        added = (entry.amounts for review, entry in self.entries.items() if review in ended)
        return replace(
            self,
            used=as_text(_sum(map(amounts_of, (self.used, *added)))),
            entries={review: entry for review, entry in self.entries.items() if review not in ended},
        )

    def before(self, entry: Entry) -> "Sheet":
        """As it would be if the count had not found what this request has stored."""
        return replace(self, used=as_text(excess(amounts_of(self.used), amounts_of(entry.amounts))))

    def counted(self, count: Count, before: "Sheet", ended: Collection[str]) -> "Sheet":
        """With a count that began when the sheet was `before`, and those reviews' requests had `ended`.

        If someone else has counted since, that count stands: it may have dropped entries that this one
        missed.
        """
        if self.count != before.count:
            return self
        meanwhile = excess(amounts_of(self.used), amounts_of(before.used))
        used = _sum([*(each.amounts for each in count.objects.values()), meanwhile])
        entries = {
            review: remaining
            for review, entry in self.entries.items()
            if review not in ended
            and (remaining := entry.after(count) if review in before.entries else entry)
        }
        return Sheet(count.id, count.basis, as_text(used), entries)

    def shortfalls(self, entry: Entry, limits: Amounts) -> list[Shortfall]:
        """The limits that leave no room for the entry."""
        slots: dict[tuple[str, str, str], Amounts] = {}
        for other in self.entries.values():
            if other.slot != entry.slot:
                most = slots.setdefault(other.slot, {})
                most |= {name: max(each, most.get(name, _ZERO)) for name, each in other.charge.items()}
        all_used, all_reserved, found = amounts_of(self.used), _sum(slots.values()), []
        for name, requested in entry.charge.items():
            used, reserved = all_used.get(name, _ZERO), all_reserved.get(name, _ZERO)
            if used + reserved + requested > limits[name]:
                found.append(Shortfall(name, *map(str, (requested, used, reserved, limits[name]))))
        return found


def _sum(parts: Iterable[Amounts]) -> Amounts:
    total: Amounts = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, _ZERO) + amount
    return total
