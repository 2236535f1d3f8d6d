"""Carries out a reconcile that the runner has started: it checks, runs the reconciler, and records.

Before the reconciler runs, the installation must have claimed the key's namespace, the cache must show the
key's earlier writes, and the key's lease must still hold. If one of those fails, there is no record and the
key is retried. Otherwise `ReconcileRun` runs it on the live back end, and its record goes to `HistoryWriter`.
"""

import logging
import traceback
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from decklog.api.declared import declared
from decklog.api.reconciling import ReconcileRun
from decklog.data.objects import Key, Kind, digest
from decklog.data.streams.lists import Piece
from decklog.data.streams.records import ABSENT, Outcome, Record, Trigger
from decklog.engine.backend import Backend
from decklog.engine.journal import Journal
from decklog.errors import ApiError, DecklogError
from decklog.workers.backend.live import LiveBackend, World
from decklog.workers.backend.shadow import ShadowBackend
from decklog.workers.cache.view import Reader
from decklog.workers.claims import Claim
from decklog.workers.diagnostics.hotloops import HotLoops, Stalls
from decklog.workers.diagnostics.metrics import ReconcileMetrics
from decklog.workers.diagnostics.mistakes import Mutations
from decklog.workers.loading import Hosted
from decklog.workers.scheduling.leavers import Leavers
from decklog.workers.scheduling.reconcile import RunningReconcile

log = logging.getLogger("decklog.worker")


class Result(NamedTuple):
    record: Record | None = None
    """None if the reconciler could not start, or left no record. The key is then retried."""
    rest_seconds: float = 0


class Executor:
    def __init__(
        self,
        hosted: Hosted,
        world: World,
        view: Reader,
        leavers: Leavers,
        metrics: ReconcileMetrics,
        claim: Claim | None,
    ) -> None:
        self._hosted = hosted
        self._controller = hosted.controller
        self._world = world
        self._view = view
        self._leavers = leavers
        self._outside: dict[Key, Collection[tuple[Kind, Key]]] = {}
        """What each key's last reconcile took for absent, and then found outside a selector."""
        self._metrics = metrics
        self._claim = claim
        self._hot_loops = HotLoops(hosted.controller.field_manager)
        self._stalls = Stalls()
        self._mutations = Mutations()
        declarations = msgspec.json.encode(declared(hosted.controller, hosted.settings))
        self._declared = Piece(digest(declarations), declarations, ())

    async def execute(self, reconcile: RunningReconcile, triggers: list[Trigger]) -> Result:
        """Make the checks, then `_run`. Failures are only logged: one key must not stop the worker."""
        try:
            await self._leavers.renew(reconcile.key)  # No watch keeps an object outside the selector current.
            await self._claim_namespace(reconcile)
            await self._world.own_writes.confirm(reconcile.author)
            if reconcile.admit(exists=self._exists(reconcile.key)):
                return await self._run(reconcile, triggers)
        except ApiError as error:
            log.warning("cannot check that the key is current: %s", error, extra=self._about(reconcile))
        except Exception as error:
            # The error's message is left out, because it may hold a Secret's value that nothing has masked.
            place, about = "".join(traceback.format_tb(error.__traceback__)), self._about(reconcile)
            log.error("the reconcile left no record: %s\n%s", type(error).__name__, place, extra=about)
        return Result()

    def forget(self, moved: Callable[[Key], bool]) -> None:
        """Drop what is kept about keys that have gone to another worker."""
        self._metrics.declared.forget(moved)
        self._outside = {key: found for key, found in self._outside.items() if not moved(key)}
        self._world.settlements.forget(self._controller.name, moved)

    async def _claim_namespace(self, reconcile: RunningReconcile) -> None:
        if self._claim is not None and self._exists(reconcile.key):
            try:
                await self._claim.secure(reconcile.key.namespace)
            except DecklogError as error:
                log.warning("cannot claim the key's namespace: %s", error, extra=self._about(reconcile))

    def _exists(self, key: Key) -> bool:
        return self._view.get(self._controller.kind, key) is not None

    async def _run(self, reconcile: RunningReconcile, triggers: list[Trigger]) -> Result:
        """Run the reconciler, decide whether the key must rest, and hand the record to `HistoryWriter`."""
        world, key, started = self._world, reconcile.key, self._world.now()
        reconcile.run = run = ReconcileRun(
            self._controller,
            self._hosted.settings,
            self._backend(reconcile),
            id=reconcile.id,
            key=key,
            triggers=triggers,
            started=started,
        )
        began = world.follower.position
        self._mutations.sample(run.context)
        record = await run.run(worker=world.worker, shadow=world.shadow)
        if outside := run.outside:
            self._outside[key] = outside
        for warning in self._mutations.warnings(run.context, record):
            log.warning("%s", warning, extra=self._about(reconcile))
        rest, report = self._stalls.judge(key, outlived_lease=not reconcile.has_key())
        if record.writes and not (rest or world.shadow):
            rest, report = self._hot_loops.judge(record, run.journal.cached | record.objects)
        record = msgspec.structs.replace(
            record,
            began=began.sequence if began else 0,
            position=world.follower.position,
            throttled=report,
            declared=self._declare(run.journal),
        )
        world.history.record(record, run.journal.inputs)
        if record.outcome in ABSENT:
            self._metrics.declared.drop(key)
        elif not reconcile.revoked:
            self._metrics.declared.update(key, run.context.measurements)
        self._metrics.count(record, waited_seconds=max(started - triggers[0].at, 0))
        self._log(reconcile, record)
        if world.hooks.recorded is not None:
            world.hooks.recorded(record, run.journal)
        return Result(record, rest)

    def _declare(self, journal: Journal) -> str:
        """Add the controller's declarations to the record's content, and return their digest.

        They travel like a piece of a cached list, so that the worker sends them only once.
        """
        journal.cached[self._declared.digest] = self._declared.content
        journal.inputs.append((self._controller.kind, self._declared))
        return self._declared.digest

    def _backend(self, reconcile: RunningReconcile) -> Backend:
        world = self._world
        live = LiveBackend(world, self._controller, self._view, reconcile, self._hosted.secret_settings)
        live.outside = self._outside.pop(reconcile.key, ())
        backend: Backend = ShadowBackend(live) if world.shadow else live
        wrap = world.hooks.wrap_backend
        return backend if wrap is None else wrap(backend, reconcile.key)

    def _log(self, reconcile: RunningReconcile, record: Record) -> None:
        if record.throttled:
            log.warning("slowed down: %s", record.throttled, extra=self._about(reconcile))
        if record.error and record.outcome is not Outcome.CONFLICT:
            log.warning("%s: %s", record.error.type, record.error.message, extra=self._about(reconcile))
        elif log.isEnabledFor(logging.DEBUG):
            log.debug("%s, %d writes", record.outcome, len(record.writes), extra=self._about(reconcile))

    def _about(self, reconcile: RunningReconcile) -> dict[str, str]:
        return {"controller": self._controller.name, "key": str(reconcile.key), "id": reconcile.id}
