"""The context of an admission handler: the request, and the reads that a reconciler has."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, overload

import msgspec

from decklog.api.client import label_query
from decklog.api.context import Args, Context
from decklog.api.declaring.declarations import Declarations
from decklog.api.declaring.settings import S
from decklog.api.webhooks.reserving import Amount, Meter, Population, ReserveCall, Shortfall, amounts_of
from decklog.data.objects import Item, Key, Kind
from decklog.data.streams.admissions import Emitted, User
from decklog.data.table import Index
from decklog.engine.journal import Journal
from decklog.errors import DecklogError
from decklog.models.resource import R, Resource, T, from_json, kind_of
from decklog.models.secret import SEALED_ANNOTATIONS


class Denied(DecklogError):
    """Raise it in a webhook to refuse the request. Whoever sent the request is shown the message."""


class OverLimit(Denied):
    """What `AdmissionContext.reserve` raises. Each of its `shortfalls` is a limit that leaves no room."""

    def __init__(self, name: str, shortfalls: Sequence[Shortfall]) -> None:
        super().__init__(f"exceeded quota: {name}, {'; '.join(map(str, shortfalls))}")
        self.shortfalls = shortfalls


class AnyResource(Resource):
    """As a webhook's model, it stands for every namespaced kind. `ctx.kind` says which one a request is for.

    The handler and history get only the metadata. Annotations that may hold a copy of the rest are masked.
    """

    __kind__ = Kind("*", "*", "*", "*")


class Request(msgspec.Struct, frozen=True, gc=False):
    """What the API server asks about, with handles for Secret values. Absent objects are empty."""

    key: Key
    operation: str
    user: User
    object: bytes
    old: bytes
    subresource: str = ""
    dry_run: bool = False
    own: bool = False
    own_user: bool = False
    kind: Kind | None = None
    """Given only to a webhook for every kind."""

    @property
    def subject(self) -> bytes:
        """What the handler is called with: the new object, or the one that is to be deleted."""
        return self.object or self.old

    def item(self, body: bytes) -> Item:
        return Item(*self.key, "", "", "", body)


class AdmissionContext(Generic[S]):
    """The request, the reads, the clock and the settings of one review. All of it is recorded.

    A review cannot write to objects, since its request may be a dry run or may yet be refused. Where the
    namespace of a `get` or `fetch` is left out, it is that of the object under review.
    """

    def __init__(
        self,
        journal: Journal,
        controller: Declarations,
        settings: S,
        model: type[Resource],
        request: Request,
        *,
        id: str,
        started: float,
    ) -> None:
        self.id = id
        """What `decklog show` and `decklog replay` call this review."""
        self.settings = settings
        """The controller's settings."""
        self.operation = request.operation
        """CREATE, UPDATE or DELETE."""
        self.subresource = request.subresource
        """Such as `status`. Empty for the object itself."""
        self.user = request.user
        """Who sent the request."""
        self.dry_run = request.dry_run
        """Whether the request will store nothing, whatever the verdict."""
        self.own_write = request.own
        """Whether a reconcile of this controller sent this creation or update."""
        self.own_user = request.own_user
        """Whether the sender is the user that decklog runs as, for whichever controller and operation."""
        self.kind = request.kind or kind_of(model)
        """The kind of the object under review."""
        self._warnings: list[str] = []
        self._events: list[Emitted] = []
        self._reserved: set[str] = set()
        self._journal = journal
        journal.secret_annotations = controller.secret_annotations
        self._controller = controller
        self._model = model
        self._request = request
        self._started = started
        self._subject: Resource | None = None
        self._reading: Context[S] | None = None

    @cached_property
    def old(self) -> Any:
        """The stored object, in the webhook's model. None for a creation."""
        return self._decode(self._request.old) if self._request.old else None

    @property
    def now(self) -> datetime:
        """When the review started, in UTC."""
        return self._reader.now

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A standard logger whose lines name the controller, object and review."""
        return self._reader.log

    def warn(self, message: str) -> None:
        """Show a line to whoever sent the request, whether or not it is allowed."""
        self._warnings.append(str(message))

    def emit(self, reason: str, message: str, *, warning: bool = False) -> None:
        """Leave an Event about the object under review, whatever the verdict, unless this is a dry run.

        The answer does not wait for it. The controller needs `controller.allow(Event, "create")`.
        """
        self._events.append(Emitted(str(reason), str(message), bool(warning)))

    def get(self, model: type[R], name: str, namespace: str = "") -> R | None:
        """As `Context.get`."""
        return self._reader.get(model, name, namespace)

    def list(
        self,
        model: type[R],
        *,
        namespace: str = "",
        labels: Mapping[str, str] | None = None,
        owner: Resource | None = None,
        index: tuple[Index, str] | None = None,
        skip_invalid: bool = False,
    ) -> list[R]:
        """As `Context.list`."""
        return self._reader.list(
            model, namespace=namespace, labels=labels, owner=owner, index=index, skip_invalid=skip_invalid
        )

    async def fetch(self, model: type[R], name: str, namespace: str = "") -> R | None:
        """As `Client.fetch`. It sees an object that was created a moment ago, which the cache may not."""
        return await self._reader.fetch(model, name, namespace)

    def fetch_all(
        self, model: type[R], *, namespace: str = "", labels: Mapping[str, str] | None = None
    ) -> AsyncIterator[R]:
        """As `Client.fetch_all`."""
        return self._reader.fetch_all(model, namespace=namespace, labels=labels)

    @overload
    async def observe(self, function: Callable[[*Args], Awaitable[T]], /, *args: *Args) -> T: ...
    @overload
    async def observe(self, function: Callable[[*Args], T], /, *args: *Args) -> T: ...
    async def observe(self, function: Callable[[*Args], Any], /, *args: *Args) -> Any:
        """As `Context.observe`. Use it for a call that blocks, and to reveal a Secret's value."""
        return await self._reader.observe(function, *args)

    async def reserve(
        self,
        model: type[R],
        name: str,
        limits: Mapping[str, Amount],
        *,
        usage: Callable[[R], Mapping[str, Amount]] | None = None,
        labels: Mapping[str, str] | None = None,
        namespace: str = "",
        namespace_labels: Mapping[str, str] | None = None,
        revision: str = "",
    ) -> None:
        """Take this request's share of some limits, or raise OverLimit. The webhook needs `reserves=True`.

        The limits are shared by the objects of the kind under review that have `labels`, in one `namespace`,
        in those with `namespace_labels`, or else in all. `name` is what you call them together. No requests
        pass a limit together, in whichever workers they are reviewed.

        `usage` says how much an object, read as `model`, uses of each limit. Without it, each uses 1 of each.
        An update takes only what it adds, so one that adds nothing always passes. Give another `revision`
        whenever `usage` would answer differently for the same object.

        What a request takes is given back if it stores nothing. A dry run and shadow mode take nothing, and
        get the same verdict.
        """
        request, decode = self._request, self._journal.secret_annotations.decode
        if model is not self._model and kind_of(model) != self.kind:
            raise DecklogError(f"this review is of {self.kind}, so it cannot reserve {kind_of(model)}")
        if name in self._reserved:
            raise DecklogError(f"this review has reserved in {name} already: give all its limits in one call")
        if namespace and namespace_labels:
            raise DecklogError("give `reserve` a namespace or namespace_labels, and not both")
        self._reserved.add(name)
        most = amounts_of(limits)
        meter = Meter(most.keys(), labels or {}, usage and (lambda item: usage(decode(model, item))))
        selectors = label_query(labels or {}), namespace, label_query(namespace_labels or {})
        metadata_only = usage is None or issubclass(model, AnyResource)
        population = Population(self.kind, tuple(most), *selectors, revision, metadata_only)
        call = ReserveCall.of(name, population, most, meter, request.object, request.old)
        if call and (shortfalls := from_json(tuple[Shortfall, ...], await self._journal.observe(call))):
            raise OverLimit(name, shortfalls)

    def raw(self, obj: Resource | None = None) -> dict[str, Any]:
        """All fields, as JSON data: of the object under review, of `old`, or of one that was read."""
        if obj is not None and obj is not self.__dict__.get("old") and obj is not self._subject:
            return self._reader.raw(obj)
        data: dict[str, Any] = msgspec.json.decode(
            self._request.subject if obj is None or obj is self._subject else self._request.old
        )
        data.pop(SEALED_ANNOTATIONS, None)
        return data

    def _decode_subject(self) -> Resource:
        self._subject = self._decode(self._request.object or self._request.old)
        return self._subject

    def _decode(self, body: bytes) -> Resource:
        return self._journal.secret_annotations.decode(self._model, self._request.item(body), whole=True)

    @property
    def _reader(self) -> Context[S]:
        if self._reading is None:  # Many handlers read nothing.
            annotations = self._journal.secret_annotations  # A replay has set its own.
            self._reading = Context(
                self._journal,
                self._controller,
                self.settings,
                id=self.id,
                key=self._request.key,
                triggers=(),
                started=self._started,
            )
            self._journal.secret_annotations = annotations
        return self._reading
