"""Runs one reconcile on a back end, and returns its record.

Live work, shadow mode and replay all come here. Whatever the reconciler raises becomes the record's outcome,
so the caller gets a record even after a timeout or an interruption.
"""

import asyncio
import inspect
import math
import time
from collections.abc import Collection, Sequence
from typing import Any

from decklog.api.bridge import Bridge
from decklog.api.context import Context
from decklog.api.controller import Controller
from decklog.api.declaring.settings import NoSettings, encode_settings
from decklog.api.failures import explain, failure_of, leaves
from decklog.api.sync import SyncContext
from decklog.data.objects import Key, Kind
from decklog.data.streams.records import Failure, Outcome, Record, Trigger, TriggerType
from decklog.engine.backend import Backend
from decklog.errors import Conflict, Interrupted
from decklog.loop.clock import LoopTimeout
from decklog.loop.turns import current_usage


class ReconcileRun:
    """One run of a reconciler. After `run`, `context` holds its measurements and `error` what it raised."""

    def __init__(
        self,
        controller: Controller[Any, Any],
        settings: Any,
        backend: Backend,
        *,
        id: str,
        key: Key,
        triggers: Sequence[Trigger],
        started: float,
    ) -> None:
        # A plain `Journal`, unless the controller has declared secret fields, which a subclass then masks.
        self.journal = controller.masking.journal(backend)
        self.context = Context(
            self.journal, controller, settings, id=id, key=key, triggers=triggers, started=started
        )
        self.error: BaseException | None = None
        self._controller = controller
        self._started = started
        self._deadline: LoopTimeout | None = None
        self._bridge: Bridge | None = None
        self._interruption = ""

    @property
    def working(self) -> bool:
        """Whether a plain reconciler is running its own code in its thread."""
        return self._bridge is not None and self._bridge.working

    @property
    def outside(self) -> Collection[tuple[Kind, Key]]:
        """The objects that the reconciler was told are absent, and that exist outside a selector."""
        return self.context._absences.outside if self.journal.before_change else ()

    def interrupt(self, reason: str) -> None:
        """Cancel the reconciler. `run` still returns a record."""
        if self._deadline is not None and not self._deadline.expired():
            self._interruption = reason
            self._deadline.expire()

    async def run(self, *, timed: bool = True, **details: Any) -> Record:
        """Reconcile. `details` are the record's fields that only the caller knows, such as `worker`."""
        controller, context, journal = self._controller, self.context, self.journal
        began = time.monotonic()
        outcome, failure = Outcome.OK, None
        seconds, usage = controller.timeout.total_seconds() if timed else None, current_usage.get()
        deadline = LoopTimeout(seconds, usage.now if usage else None)
        try:
            async with deadline as self._deadline:
                if (primary := context._begin()) is None:
                    outcome = Outcome.LEFT if self._has_left() else Outcome.GONE
                elif inspect.iscoroutinefunction(controller.reconcile):
                    await controller.reconcile(primary, context)
                else:
                    bridge = self._bridge = Bridge(deadline.expire, seconds or math.inf)
                    await bridge.run(controller.reconcile, primary, SyncContext(context, bridge))
                if journal.before_change is not None:  # To do nothing is a decision too.
                    await journal.before_change()
        except BaseException as error:
            # `cancelling` alone does not tell: on Python 3.11, a TaskGroup whose child fails sets it too.
            task = asyncio.current_task()
            cancelled = isinstance(error, asyncio.CancelledError) and not deadline.expired()
            if isinstance(error, KeyboardInterrupt) or (cancelled and task is not None and task.cancelling()):
                raise
            self.error = error
            outcome, failure = self._judge(error, deadline.expired())
        finally:
            self._deadline = None
            journal.close()
        has_settings = not isinstance(context.settings, NoSettings)
        return Record(
            id=context.id,
            controller=controller.name,
            primary=controller.kind.ref(*context.key),
            started=self._started,
            duration=time.monotonic() - began,
            outcome=outcome,
            triggers=list(context.triggers),
            reads=list(journal.reads),
            writes=list(journal.writes),
            error=failure,
            requeue_after=context.requeue_after,
            settings=journal.keep(encode_settings(context.settings)) if has_settings else "",
            source=controller.loaded_as,
            secret_annotations=journal.secret_annotations.recorded,
            version=controller.version,
            objects=journal.objects,
            quota=context.quota,
            dry_runs=True,
            timings=journal.timings,
            **details,
        )

    def _has_left(self) -> bool:
        """Whether the key's object may exist outside the selector. Only its deletion shows otherwise."""
        read = self.journal.reads[0]
        changes = [trigger.type for trigger in self.context.triggers if trigger.ref == read.ref]
        unseen = self._controller.selector.is_partial and changes[-1:] != [TriggerType.DELETED]
        return unseen or bool(read.result or read.failure)

    def _judge(self, error: BaseException, expired: bool) -> tuple[Outcome, Failure]:
        outcome, message = Outcome.ERROR, ""
        if self._interruption or any(isinstance(leaf, Interrupted) for leaf in leaves(error)):
            return Outcome.INTERRUPTED, Failure("Interrupted", self._interruption or explain(error))
        if expired:
            outcome, message = Outcome.TIMEOUT, f"the reconcile took longer than {self._controller.timeout}"
        elif all(isinstance(leaf, Conflict) for leaf in leaves(error)):
            outcome = Outcome.CONFLICT
        traced = outcome is not Outcome.CONFLICT
        return outcome, failure_of(error, self.journal.backend.mask, message=message, traced=traced)
