"""Runs one admission handler on a back end. Live work, shadow mode and replay all come here.

`run` reaches the verdict, and `record` writes it down. They are apart so that the answer need not wait for
the record.
"""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from functools import lru_cache
from typing import Any

import msgspec

from decklog.admission.patches import carried_over, json_patch
from decklog.api.controller import Controller
from decklog.api.declaring.settings import NoSettings, encode_settings
from decklog.api.failures import MESSAGE_LIMIT, failure_of, leaves, valid_text
from decklog.api.webhooks.context import AdmissionContext, Denied, Request
from decklog.api.webhooks.declaring import Webhook
from decklog.data.objects import digest
from decklog.data.redaction import MASK, masked_secret
from decklog.data.streams.admissions import OBJECT, OLD_OBJECT, Admission, Emitted, Reservation, Role
from decklog.data.streams.events import Position
from decklog.data.streams.records import DENIAL_CODE, Failure, Op, Outcome, Read, Record
from decklog.engine.backend import Backend
from decklog.engine.emitting import EVENT_MESSAGE_LIMIT
from decklog.engine.secret_fields import refuse_mask
from decklog.errors import DecklogError, InvalidObject
from decklog.models.resource import Resource, to_data
from decklog.models.secret import HANDLE_PREFIX, refuse_handle_as_text

# The API server cuts warnings that are longer, once there are 4,096 characters in all.
_WARNING_LIMIT = 256
_WARNINGS_LIMIT = 16
_EVENTS_LIMIT = 16
_NOWHERE = Position()
_HANDLE = HANDLE_PREFIX.encode()
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


class ReviewRun:
    """One run of a handler. After `run`, its attributes hold the verdict."""

    def __init__(
        self,
        controller: Controller[Any, Any],
        webhook: Webhook,
        settings: Any,
        backend: Backend,
        request: Request,
        *,
        id: str,
        started: float,
    ) -> None:
        self.journal = controller.masking.journal(backend)
        self.context = AdmissionContext(
            self.journal, controller, settings, webhook.model, request, id=id, started=started
        )
        self.webhook = webhook
        self.request = request
        self.outcome = Outcome.OK
        self.error: BaseException | None = None
        self.refusal = ""
        """Why the request was denied or could not be reviewed, as its sender may be told."""
        self.change: tuple[Resource, Resource] | None = None
        """What a mutation was given and what it returned, if they differ."""
        self.changed: dict[str, Any] | None = None
        """The whole object after that change."""
        self.patch = b""
        """For a Secret or secret fields it has handles and masks, and is only for the record."""
        self.duration = 0.0
        self._controller = controller
        self._started = started
        self._deadline: asyncio.Timeout | None = None
        self._interrupted = False

    @property
    def allowed(self) -> bool:
        return self.outcome is Outcome.OK or (self.outcome is not Outcome.DENIED and self.webhook.fails_open)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The API server drops a warning that has a control character in it."""
        if not (given := self.context._warnings):
            return ()
        lines = (" ".join(self._public(text).split()) for text in given)
        printable = ("".join(filter(str.isprintable, line[:_WARNING_LIMIT])) for line in lines)
        return tuple(dict.fromkeys(filter(None, printable)))[:_WARNINGS_LIMIT]

    @property
    def events(self) -> tuple[Emitted, ...]:
        if not (given := self.context._events):
            return ()
        return tuple(
            Emitted(self._public(each.reason), self._public(each.message)[:EVENT_MESSAGE_LIMIT], each.warning)
            for each in list(dict.fromkeys(given))[:_EVENTS_LIMIT]
        )

    def interrupt(self, reason: str) -> None:
        """Cancel the handler, as its timeout would."""
        self._interrupted = True
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def run(self, seconds: float | None) -> None:
        """Whatever the handler raises becomes the outcome."""
        began, subject = time.monotonic(), None
        try:
            subject = self.context._decode_subject()
            handling = self.webhook.function(subject, self.context)
            try:
                awaited = handling.send(None)
            except StopIteration as end:  # Most handlers never wait, and a timer costs as much as they do.
                result = end.value
            else:
                left = None if seconds is None else began + seconds - time.monotonic()
                async with asyncio.timeout(0 if self._interrupted else left) as self._deadline:
                    result = await _resumed(handling, awaited)
            self._take(subject, result)
        except BaseException as error:
            task = asyncio.current_task()
            cancelled = isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling()
            if cancelled or isinstance(error, KeyboardInterrupt):
                raise
            self._judge(error, unreadable=subject is None)
        self.duration = time.monotonic() - began
        expired = self._deadline is not None and self._deadline.expired()
        if expired or (seconds is not None and self.duration > seconds):
            limit = self.webhook.timeout_seconds
            self._judge(TimeoutError(f"the webhook did not answer within its {limit} s"), unreadable=False)
            self.outcome = Outcome.TIMEOUT
        self._deadline = None

    def fail(self, error: DecklogError) -> None:
        """The verdict cannot be carried out."""
        self._judge(error, unreadable=False)

    def record(
        self,
        *,
        worker: str,
        shadow: bool = False,
        position: Position | None = None,
        began: int = 0,
        caller: str = "",
        reservations: tuple[Reservation, ...] = (),
    ) -> Record:
        """The arguments are those fields of the record and its admission that only the caller knows."""
        controller, webhook, request, journal = self._controller, self.webhook, self.request, self.journal
        primary, settings = self.context.kind.ref(*request.key), self.context.settings
        reads = [Read(Op.FETCH, primary, OBJECT, journal.keep(request.object))] if request.object else []
        if request.old:
            reads.append(Read(Op.FETCH, primary, OLD_OBJECT, journal.keep(request.old)))
        validators, namespaces = _declared(controller, webhook.name, request.operation, request.subresource)
        return Record(
            self.context.id,
            controller.name,
            primary,
            worker,
            self._started,
            self.duration,
            self.outcome,
            reads=reads + journal.reads,
            error=None if self.error is None else self._failure(self.error),
            settings="" if isinstance(settings, NoSettings) else journal.keep(encode_settings(settings)),
            source=controller.loaded_as,
            version=controller.version,
            secret_annotations=journal.secret_annotations.recorded,
            objects=journal.objects,
            admission=Admission(
                webhook.name,
                webhook.role,
                request.operation,
                request.user,
                request.subresource,
                request.dry_run,
                request.own,
                self.allowed,
                self.patch,
                self.warnings,
                validators,
                namespaces,
                own_user=request.own_user,
                kind=request.kind,
                events=self.events,
                reservations=reservations,
                caller=caller,
            ),
            shadow=shadow,
            position=position or _NOWHERE,
            began=began,
        )

    def _take(self, given: Resource, result: object) -> None:
        webhook, request = self.webhook, self.request
        if webhook.role is Role.VALIDATE:
            if result is not None:  # `return False` must not let a request through.
                raise DecklogError(f"{webhook.function.__name__} returned a value: raise Denied to refuse")
            return
        if not isinstance(result, webhook.model):
            raise DecklogError(
                f"{webhook.function.__name__} returned {type(result).__name__}: return the "
                f"{webhook.model.__name__}, or a changed copy"
            )
        # A model is frozen, but its dicts and lists are not.
        untouched = self.context._decode(request.object)
        if result == untouched:
            return
        old, data = given if given == untouched else untouched, _decode(request.object)
        recorded = changed = carried_over(data, old, result)
        if webhook.kind.is_secret:
            refuse_handle_as_text(webhook.kind.ref(*request.key), changed)
            shown = self.journal.secret_annotations.recorded
            recorded = masked_secret(
                changed, shown, lambda text: text if text.startswith(HANDLE_PREFIX) else MASK
            )
        elif self._controller.masking.cover(kind := self.context.kind):
            # Only a mask that the handler has copied is still there once its change is carried over.
            unmasked = _decode(request.object.replace(MASK.encode(), b""))
            refuse_mask(kind.ref(*request.key), _encode(carried_over(unmasked, old, result)))
        if operations := json_patch(data, recorded):
            patch = _encode(operations)
            if _HANDLE in patch and not (webhook.kind.is_secret or _HANDLE in request.object):
                raise DecklogError(
                    "a SecretValue cannot be put where it would be public: refer to its Secret"
                )
            self.change, self.changed, self.patch = (old, result), changed, patch

    def _judge(self, error: BaseException, *, unreadable: bool) -> None:
        self.error, self.change, self.changed, self.patch = error, None, None, b""
        if denials := [leaf for leaf in leaves(error) if isinstance(leaf, Denied)]:
            self.outcome = Outcome.DENIED
            self.refusal = self._public("; ".join(map(str, denials)))[:MESSAGE_LIMIT] or "no reason was given"
            return
        self.outcome = Outcome.ERROR
        if unreadable and isinstance(error, InvalidObject):
            self.refusal = self._public(str(error))[:MESSAGE_LIMIT]
        else:  # The message may quote what the handler read, which the sender may have no right to see.
            self.refusal = f"it failed with {type(error).__name__}: see `decklog show {self.context.id}`"

    def _failure(self, error: BaseException) -> Failure:
        if self.outcome is Outcome.DENIED:
            return Failure(Denied.__name__, self.refusal, DENIAL_CODE)
        return failure_of(error, self.journal.backend.mask)

    def _public(self, text: str) -> str:
        return valid_text(self.journal.backend.mask(text))


@types.coroutine
def _resumed(work: Coroutine[Any, Any, Any], awaited: Any) -> Generator[Any, Any, Any]:
    """Await the rest of a coroutine that has been run up to its first wait."""
    step: Callable[[Any], Any]
    while True:
        try:
            step, value = work.send, (yield awaited)
        except BaseException as error:
            step, value = work.throw, error
        try:
            awaited = step(value)
        except StopIteration as end:
            return end.value


@lru_cache(1024)
def _declared(
    controller: Controller[Any, Any], name: str, operation: str, subresource: str
) -> tuple[tuple[str, ...], str]:
    webhook = controller.webhooks[name]
    validators = controller.validators(webhook.kind, operation, subresource)
    return tuple(each.name for each in validators), namespaces_mark(webhook)


def namespaces_mark(webhook: Webhook) -> str:
    """Equal for webhooks with the same namespaces and match conditions, and empty for the usual choice."""
    choice = [to_data(webhook.namespaces), webhook.system_namespaces, *webhook.match_conditions]
    return digest(msgspec.json.encode(choice, order="deterministic"))[:8] if any(choice) else ""
