"""Answers a ConversionReview. It needs neither the cache nor NATS, since a listing may be waiting for it.

Each read of an object in another version is a conversion, so only failures are recorded. The token in a
CRD is no great secret. So what is recorded is not the object that was sent, but the one that the API server
holds under its name.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from cachetools import TTLCache

from decklog.admission.converting import convert, recorded_conversion, version_of
from decklog.api.controller import Controller
from decklog.api.failures import explain, valid_text
from decklog.api.webhooks.versions import Versions
from decklog.data.objects import Item, Key
from decklog.engine.backend import Target
from decklog.errors import ApiError
from decklog.models.resource import kind_of
from decklog.workers.loading import Hosted
from decklog.workers.webhooks import protocol
from decklog.workers.webhooks.metrics import WebhookMetrics
from decklog.workers.webhooks.protocol import Malformed
from decklog.workers.webhooks.reads import Reads
from decklog.workers.webhooks.reviews import Recorded

log = logging.getLogger("decklog.webhooks")

_TURN_SECONDS = 0.002  # A long list lets reviews in this often.
_QUIET_SECONDS = 300  # Every list of the kind fails on the same object, again and again.
_MESSAGE_LIMIT = 1000


class Conversions:
    def __init__(
        self,
        hosted: Sequence[Hosted],
        reads: Reads,
        metrics: WebhookMetrics,
        recorded: Recorded,
        now: Callable[[], float],
    ) -> None:
        self._crds = {
            str(versions.kind): (each.controller, versions)
            for each in hosted
            for versions in each.controller.converted
        }
        self._reads = reads
        self._metrics = metrics
        self._recorded = recorded
        self._now = now
        self._told: TTLCache[tuple[str, Key], None] = TTLCache(1024, _QUIET_SECONDS)
        self._recording: asyncio.Task[None] | None = None

    async def answer(self, name: str, body: bytes, _caller: str) -> bytes:
        asked = protocol.conversion_request(body)
        if name not in self._crds:
            return protocol.unconverted(asked.uid, f"this worker has no conversions for {name}")
        controller, versions = self._crds[name]
        target, objects, turn = asked.wanted.rpartition("/")[2], [], time.monotonic()
        for given in map(bytes, asked.objects or ()):
            try:
                objects.append(convert(versions, given, target))
            except Exception as error:
                return protocol.unconverted(
                    asked.uid, self._failed(controller, versions, given, target, error)
                )
            if time.monotonic() > turn + _TURN_SECONDS:
                await asyncio.sleep(0)
                turn = time.monotonic()
        self._metrics.conversions.labels(name, "ok").inc(len(objects))
        return protocol.converted(asked.uid, objects)

    async def flush(self) -> None:
        if self._recording is not None:
            await asyncio.wait([self._recording])

    def _failed(
        self, controller: Controller[Any, Any], versions: Versions, body: bytes, target: str, error: Exception
    ) -> str:
        """Returns what the API server is told."""
        name = str(versions.kind)
        try:
            key, source = Item.of(body).key, version_of(body)
        except (msgspec.DecodeError, RecursionError):
            raise Malformed("each of request.objects must have an apiVersion and metadata") from None
        self._metrics.conversions.labels(name, "error").inc()
        if key.name and (name, key) not in self._told and (self._recording is None or self._recording.done()):
            self._told[name, key] = None
            self._recording = asyncio.create_task(self._record(controller, versions, key, target))
        told = f"{versions.kind.ref(*key)} cannot be converted from {source} to {target}: {explain(error)}"
        return valid_text(told[:_MESSAGE_LIMIT])

    async def _record(
        self, controller: Controller[Any, Any], versions: Versions, key: Key, target: str
    ) -> None:
        if target not in versions.by_name:
            return
        with suppress(ApiError):
            stored = await self._reads.request(Target(kind_of(versions.storage.model), *key))
            record = recorded_conversion(
                versions,
                stored,
                target,
                id=secrets.token_hex(10),
                controller=controller.name,
                worker=view.worker if (view := self._reads.view) else "",
                started=self._now(),
                source=controller.loaded_as,
                version=controller.version,
            )
            if record.error is not None:
                about = {"controller": controller.name, "key": str(key), "id": record.id}
                log.warning("cannot convert to %s: %s", target, record.error.message, extra=about)
                self._recorded(record, None)
