"""Keeps the totals of each controller and each key equal to the sums of their rows of `reconciles`.

Whatever adds, removes or recounts such a row tells a `Tallies`, and writes that in the same transaction.
Reviews are in no total.
"""

from typing import Any

import sqlalchemy as sa

from decklog.data.streams.records import Outcome
from decklog.store.db.database import Transaction
from decklog.store.db.schema import SUMS, controller_totals, key_totals, reconciles
from decklog.store.query.history import FAILURES

_IDS = sa.select(controller_totals.c.controller, controller_totals.c.id).where(
    controller_totals.c.cluster == sa.bindparam("cluster")
)
_NO_DURATION = float("-inf")


class Tallies:
    """The changes of one transaction."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, int], list[Any]] = {}
        """What to add to each of `SUMS`, and then the longest duration among the added rows."""
        self._removed: dict[tuple[str, int], float] = {}
        """The longest duration among the removed rows."""

    def add(
        self, controller: str, object_: int, outcome: str, writes: int, duration: float, repeats: int
    ) -> None:
        sums = self._count(1, controller, object_, outcome, writes, duration, repeats)
        sums[-1] = max(sums[-1], float(duration))

    def remove(
        self, controller: str, object_: int, outcome: str, writes: int, duration: float, repeats: int
    ) -> None:
        self._count(-1, controller, object_, outcome, writes, duration, repeats)
        self._removed[controller, object_] = max(duration, self._removed.get((controller, object_), duration))

    def repeat(self, controller: str, object_: int) -> None:
        """Count one more repeat on a stored row."""
        self._of(controller, object_)[1] += 1

    def _of(self, controller: str, object_: int) -> list[Any]:
        return self._keys.setdefault((controller, object_), [0, 0, 0, 0, 0, 0.0, _NO_DURATION])

    def _count(
        self,
        sign: int,
        controller: str,
        object_: int,
        outcome: str,
        writes: int,
        seconds: float,
        repeats: int,
    ) -> list[Any]:
        sums = self._of(controller, object_)
        sums[0] += sign
        sums[1] += sign * (1 + repeats)
        sums[2] += sign * (outcome in FAILURES)
        sums[3] += sign * (outcome == Outcome.CONFLICT)
        sums[4] += sign * writes
        sums[5] += sign * seconds
        return sums

    def write(self, tx: Transaction) -> None:
        """Call it once the rows themselves have been changed."""
        if not self._keys:
            return
        controllers: dict[str, list[list[Any]]] = {}
        for (controller, _), sums in self._keys.items():
            controllers.setdefault(controller, []).append(sums[:-1])
        rows = [(tx.cluster, name, *map(sum, zip(*keys, strict=True))) for name, keys in controllers.items()]
        tx.merge(controller_totals, rows, on=("cluster", "controller"), sums=SUMS)
        ids = {row.controller: row.id for row in tx.connection.execute(_IDS, {"cluster": tx.cluster})}
        rows = [(ids[controller], object_, *sums) for (controller, object_), sums in self._keys.items()]
        tx.merge(key_totals, rows, on=("controller", "object"), sums=SUMS, highest=("longest",))
        for name in {controller for controller, _ in self._removed}:
            self._after_removal(tx, name, ids[name])

    def _after_removal(self, tx: Transaction, controller: str, id_: int) -> None:
        """Drop the totals that have no rows left, and find the longest duration again where it has gone."""
        key, row = key_totals.c, reconciles.c
        removed = {object_: most for (name, object_), most in self._removed.items() if name == controller}
        query = sa.select(key.object, key.listed, key.longest).filter_by(controller=id_)
        found = tx.among(query, key.object, removed)
        if emptied := [each.object for each in found if not each.listed]:
            tx.among(key_totals.delete().filter_by(controller=id_), key.object, emptied)
            tx.connection.execute(controller_totals.delete().filter_by(id=id_, listed=0))
        if shortened := [
            each.object for each in found if each.listed and each.longest <= removed[each.object]
        ]:
            # The expression keeps both engines on the index by object.
            ours = (row.object == key.object, row.controller.concat("") == controller, row.webhook == "")
            longest = sa.select(sa.func.max(row.duration)).where(*ours).scalar_subquery()
            tx.among(
                key_totals.update().filter_by(controller=id_).values(longest=longest), key.object, shortened
            )
