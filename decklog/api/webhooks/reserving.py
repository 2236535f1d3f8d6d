"""What `AdmissionContext.reserve` asks of a back end, and the answer, which history keeps."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import msgspec

from decklog.data.objects import Item, Kind, Ref
from decklog.data.table import labels_of
from decklog.engine.backend import Call
from decklog.errors import DecklogError
from decklog.models.quantity import Quantity

Amount = Quantity | int | str
Amounts = dict[str, Quantity]


class Shortfall(msgspec.Struct, frozen=True):
    """A limit that a request would pass. `reserved` is for other requests, which have not ended yet."""

    name: str
    requested: str
    used: str
    reserved: str
    limit: str

    @property
    def is_only_reserved(self) -> bool:
        """Whether the request would fit if those others came to nothing."""
        return Quantity.parse(self.used) + Quantity.parse(self.requested) <= Quantity.parse(self.limit)

    def __str__(self) -> str:
        amounts = {
            "requested": self.requested,
            "used": self.used,
            "reserved": self.reserved,
            "limited": self.limit,
        }
        if self.reserved == "0":
            del amounts["reserved"]
        return ", ".join(f"{what}: {self.name}={amount}" for what, amount in amounts.items())


class Population(msgspec.Struct, frozen=True):
    """The objects that share some limits. Whatever was counted for one population holds for an equal one."""

    kind: Kind
    names: tuple[str, ...]
    """Those of the limits."""
    labels: str
    namespace: str
    namespace_labels: str
    revision: str
    metadata_only: bool


@dataclass(frozen=True)
class Meter:
    """Tells what an object uses of the limits with these names."""

    names: Collection[str]
    labels: Mapping[str, str]
    usage: Callable[[Item], Mapping[str, Amount]] | None

    def __call__(self, item: Item) -> Amounts:
        if self.labels and not self.labels.items() <= labels_of(item).items():
            return {}
        used = self.usage(item) if self.usage else dict.fromkeys(self.names, 1)
        return amounts_of({name: used[name] for name in self.names if name in used})


@dataclass(frozen=True)
class ReserveCall(Call):
    """Its `function` is a Meter. The answer is a JSON list of Shortfall."""

    ledger: str
    population: Population
    limits: Amounts
    growth: Amounts
    new: Item
    old: Item | None

    @classmethod
    def of(
        cls, ledger: str, population: Population, limits: Amounts, meter: Meter, new: bytes, old: bytes
    ) -> "ReserveCall | None":
        """For a request with these objects, each empty if it has none. None if it adds nothing."""
        after, before = (Item.of(body) if body else None for body in (new, old))
        if after is None or not (growth := excess(meter(after), meter(before) if before else {})):
            return None
        chosen = {
            "labels": population.labels,
            "namespace": population.namespace,
            "namespace_labels": population.namespace_labels,
        }
        asked = {"requested": as_text(growth), "limits": as_text({name: limits[name] for name in growth})}
        arguments = msgspec.json.encode(asked | {key: value for key, value in chosen.items() if value})
        return cls(meter, (), arguments, ledger, population, limits, growth, after, before)

    @property
    def ref(self) -> Ref:
        return Ref("", "Ledger", "", self.ledger)


def amounts_of(given: Mapping[str, Amount]) -> Amounts:
    amounts = {
        name: amount if isinstance(amount, Quantity) else Quantity.parse(amount)
        for name, amount in sorted(given.items())
    }
    for name, amount in amounts.items():
        if amount.nanos < 0:
            raise DecklogError(f"the amount of {name} is {amount}: a reservation needs zero or more")
    return amounts


def excess(amounts: Amounts, base: Amounts) -> Amounts:
    """By how much each amount is above the base. One that is not is left out."""
    zero = Quantity()
    return {
        name: each - base.get(name, zero) for name, each in amounts.items() if each > base.get(name, zero)
    }


def as_text(amounts: Amounts) -> dict[str, str]:
    return {name: str(amount) for name, amount in amounts.items()}
