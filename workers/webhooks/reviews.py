"""Answers an AdmissionReview: it runs the handler, tells the verdict, and only then makes the record."""

import asyncio
import binascii
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from decklog.admission.configurations import entry_name
from decklog.admission.events import ReviewEvents
from decklog.admission.finalizers import crediting_finalizers
from decklog.admission.patches import carried_over, json_patch
from decklog.admission.reviewing import ReviewRun
from decklog.api.webhooks.context import Request
from decklog.api.webhooks.declaring import Webhook
from decklog.data.managed_fields import base_manager
from decklog.data.objects import Item, Key, Kind
from decklog.data.redaction import public_metadata
from decklog.data.streams.admissions import Role
from decklog.data.streams.events import Position
from decklog.data.streams.records import Outcome, Record
from decklog.engine.backend import Target
from decklog.engine.journal import Journal
from decklog.errors import DecklogError
from decklog.workers.ledgers.ledgers import Ledgers, Reserver
from decklog.workers.loading import Hosted
from decklog.workers.webhooks import protocol
from decklog.workers.webhooks.metrics import WebhookMetrics
from decklog.workers.webhooks.protocol import AdmissionRequest, Malformed
from decklog.workers.webhooks.reads import Reads, ReviewBackend

log = logging.getLogger("decklog.webhooks")

# A handler is stopped this much before its timeout, so that the API server hears our verdict, and history
# has the one that counted.
_ANSWER_SECONDS = 0.4
_RECORD_AFTER_SECONDS = 0.1  # The answer has left by then, and many records at once cost less CPU.
_ENDING_SECONDS = 2  # A record waits this long at most, to say whether its reservations have ended.
_NAME_LIMIT = 300  # A mutation sees a name before the API server has checked it.

Recorded = Callable[[Record, Journal | None], None]
"""Takes a record, and the journal that has what it read from the cache."""


class _Finished(msgspec.Struct):
    hosted: Hosted
    run: ReviewRun
    backend: ReviewBackend
    began: Position | None
    position: Position | None
    at: float
    caller: str


class Reviews:
    """In `shadow` mode, each request is allowed as it is, and reviewed afterwards."""

    def __init__(
        self,
        hosted: Sequence[Hosted],
        reads: Reads,
        ledgers: Ledgers | None,
        metrics: WebhookMetrics,
        recorded: Recorded,
        *,
        shadow: bool,
        now: Callable[[], float],
    ) -> None:
        self.own_user = ""
        """Whom the API server takes this worker for."""
        self.unknown: Callable[[str], None] = lambda name: None
        """Hears of each request for a webhook that no controller here has."""
        self._webhooks = {
            entry_name(each.controller.name, webhook, spared=spared): (each, webhook)
            for each in hosted
            for webhook in each.controller.webhooks.values()
            for spared in (False, True)
        }
        self._reads = reads
        self._ledgers = ledgers
        self._events = ReviewEvents(lambda path, body: reads.kube.request("POST", path, body=body))
        self._metrics = metrics
        self._recorded = recorded
        self._shadow = shadow
        self._now = now
        self._ids = random.Random()  # Its own, which no user's code seeds. It needs no system call.
        self._finished: list[_Finished] = []
        self._shadowing: set[asyncio.Task[object]] = set()

    async def answer(self, name: str, body: bytes, caller: str) -> bytes:
        asked = protocol.admission_request(body)
        hosted, webhook = self._webhooks.get(name) or (None, None)
        if hosted is None or webhook is None or not webhook.is_for(asked.operation, asked.sub_resource):
            # During an upgrade, the configuration is older or newer than some of the workers.
            self.unknown(name)
            return protocol.allowing(asked.uid)
        backend = ReviewBackend(self._reads, hosted)
        request = self._request(hosted, webhook, asked, backend)
        review = self._review(hosted, webhook, asked, request, backend, caller)
        if not self._shadow:
            return await review
        self._shadowing.add(task := asyncio.create_task(review))
        task.add_done_callback(self._shadowing.discard)
        return protocol.allowing(asked.uid)

    async def flush(self) -> None:
        """Make the records of all the requests that have been answered."""
        if self._shadowing:
            await asyncio.wait(self._shadowing)
        await self._events.flush()
        finished, self._finished = self._finished, []
        self._record(finished)

    def _request(
        self, hosted: Hosted, webhook: Webhook, asked: AdmissionRequest, backend: ReviewBackend
    ) -> Request:
        kind, sent = webhook.kind, asked.kind
        if webhook.is_for_every_kind:
            kind = Kind(sent.group, sent.version, sent.kind, asked.resource.resource)
        elif (sent.group, sent.version, sent.kind) != (kind.group, kind.version, kind.kind):
            raise Malformed(f"this webhook is for {kind.api_version} {kind.kind}: apply `decklog manifests`")
        new, old = asked.bodies()
        try:
            name = asked.name or Item.of(new or old).name
            if webhook.is_for_every_kind:
                shown = hosted.controller.secret_annotations.declared
                old, new = (body and public_metadata(kind, body, shown) for body in (old, new))
            elif kind.is_secret:  # The old one first, so that it is a changed value that gets another handle.
                old, new = (body and backend.vault.seal(body, "") for body in (old, new))
            if hosted.controller.masking.cover(kind):
                old, new = hosted.controller.masking.masked(kind, old, new)
        except (msgspec.DecodeError, binascii.Error, ValueError, AttributeError, TypeError, LookupError):
            raise Malformed(f"the request's object is not a {kind.kind}") from None
        own_user = bool(self.own_user) and asked.user_info.name == self.own_user
        own = (
            own_user
            and asked.options is not None
            and base_manager(asked.options.field_manager) == hosted.controller.field_manager
        )
        key = Key(asked.namespace[:_NAME_LIMIT] if kind.namespaced else "", name[:_NAME_LIMIT])
        return Request(
            key,
            asked.operation,
            asked.user_info,
            new,
            old,
            asked.sub_resource,
            asked.dry_run,
            own,
            own_user,
            kind if webhook.is_for_every_kind else None,
        )

    async def _review(
        self,
        hosted: Hosted,
        webhook: Webhook,
        asked: AdmissionRequest,
        request: Request,
        backend: ReviewBackend,
        caller: str,
    ) -> bytes:
        deadline = time.monotonic() + webhook.timeout_seconds - _ANSWER_SECONDS
        name, started = f"{self._ids.getrandbits(80):020x}", self._now()
        if webhook.reserves and self._ledgers is not None:
            binding = not (request.dry_run or self._shadow)
            backend.reserver = Reserver(self._ledgers, hosted.controller.name, name, binding=binding)
        reading: Any = backend  # An AdmissionContext has no call that needs the rest of a Backend.
        view = self._reads.view
        began = view.position() if view else None
        while True:
            run = ReviewRun(
                hosted.controller, webhook, hosted.settings, reading, request, id=name, started=started
            )
            await run.run(deadline - time.monotonic())
            if not backend.wanted or run.outcome is Outcome.TIMEOUT:
                break
            with suppress(TimeoutError):  # The next run then has no time, and says so.
                async with asyncio.timeout(deadline - time.monotonic()):
                    await backend.fetch_wanted()
        patch = run.patch
        if patch and (webhook.kind.is_secret or hosted.controller.masking.cover(run.context.kind)):
            patch = _unmasked_patch(run, bytes(asked.object), backend)
        if run.events and not (request.dry_run or self._shadow):
            self._events.send(hosted.controller.name, run)
        position = view.position() if view else None
        self._record_soon(_Finished(hosted, run, backend, began, position, time.monotonic(), caller))
        if run.allowed:
            if patch and hosted.controller.selector.has_selector:
                patch = crediting_finalizers(patch, hosted.controller, run)
            return protocol.allowing(asked.uid, patch=patch, warnings=run.warnings)
        self._give_back(run, backend.reserver)
        denied = run.outcome is Outcome.DENIED
        return protocol.refusing(asked.uid, run.refusal, denied=denied, warnings=run.warnings)

    def _give_back(self, run: ReviewRun, reserver: Reserver | None) -> None:
        """The request is refused, so it needs nothing that was reserved for it, by whichever webhook."""
        if reserver is not None:
            reserver.cancel()
        if self._ledgers is not None and run.webhook.role is Role.VALIDATE and not run.request.old:
            with suppress(msgspec.DecodeError):  # That may be why it was refused.
                self._ledgers.sightings.refused(Item.of(run.request.object).uid)

    def _record_soon(self, finished: _Finished) -> None:
        if not self._finished:
            asyncio.get_running_loop().call_later(_RECORD_AFTER_SECONDS, self._record_ready)
        self._finished.append(finished)

    def _record_ready(self) -> None:
        finished, self._finished, now, ready = self._finished, [], time.monotonic(), []
        for each in finished:
            reserver = each.backend.reserver
            if reserver is not None and reserver.is_waiting and now - each.at < _ENDING_SECONDS:
                self._record_soon(each)
            else:
                ready.append(each)
        self._record(ready)

    def _record(self, finished: Sequence[_Finished]) -> None:
        view = self._reads.view
        controllers = {each.hosted.controller for each in finished}
        current = {each for each in controllers if view and all(map(view.is_current, each.cached))}
        durations: dict[tuple[str, str, Outcome], list[float]] = defaultdict(list)
        for each in finished:
            controller, run, backend, began = each.hosted.controller, each.run, each.backend, each.began
            # Replay must not take the cache of a position for what was true, unless the review read that.
            position = each.position if controller in current and not backend.fetched else None
            record = run.record(
                caller=each.caller,
                reservations=tuple(backend.reserver.made.values()) if backend.reserver else (),
                worker=view.worker if view else "",
                shadow=self._shadow,
                position=position,
                began=began.sequence if began and position else 0,
            )
            self._recorded(record, run.journal)
            durations[controller.name, run.webhook.name, run.outcome].append(run.duration)
            if record.error and run.outcome is not Outcome.DENIED:
                about = {"controller": controller.name, "key": str(run.request.key), "id": record.id}
                log.warning(
                    "%s: %s: %s", run.webhook.name, record.error.type, record.error.message, extra=about
                )
        for labels, seconds in durations.items():
            self._metrics.count(*labels, seconds)


def _unmasked_patch(run: ReviewRun, body: bytes, backend: ReviewBackend) -> bytes:
    """The same change to the object itself, of which the handler saw handles or masks for some values."""
    assert run.change is not None
    before, target = msgspec.json.decode(body), Target(run.context.kind, *run.request.key)
    try:
        after = carried_over(before, *run.change)
        if target.kind.is_secret:
            after = msgspec.json.decode(backend.vault.unseal(msgspec.json.encode(after), target))
    except DecklogError as error:
        run.fail(error)
        return b""
    return msgspec.json.encode(json_patch(before, after))
