"""Runs a process's webhooks in a thread with an event loop of its own.

So a reconciler that blocks delays no review, and its own write can come back through a webhook. The
thread starts before NATS is connected and ends after the last reconcile, and it depends on neither.
"""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

import msgspec
import uvloop
from prometheus_client import CollectorRegistry

from decklog.data.objects import Kind
from decklog.data.streams.admissions import Role
from decklog.data.streams.claims import COMMON_NAMESPACE
from decklog.data.streams.records import Outcome, Record
from decklog.engine.journal import Journal
from decklog.errors import ApiError, DecklogError
from decklog.kube.client import KubeClient, path_of
from decklog.kube.route import Credentials
from decklog.kube.served import served_kind
from decklog.service.health import Health
from decklog.service.hosts import bind_address
from decklog.workers.backend.history import HistoryWriter
from decklog.workers.ledgers.ledgers import Ledgers
from decklog.workers.ledgers.storing import Leases, NoLeases
from decklog.workers.loading import Hosted
from decklog.workers.webhooks.conversions import Conversions
from decklog.workers.webhooks.installed import Installed, Keeper
from decklog.workers.webhooks.local import LOOPBACK, Local, Registration
from decklog.workers.webhooks.metrics import WebhookMetrics
from decklog.workers.webhooks.outbox import Outbox
from decklog.workers.webhooks.reads import Reads, WorkerView
from decklog.workers.webhooks.reviews import Reviews
from decklog.workers.webhooks.server import Answerer, Server
from decklog.workers.webhooks.tokens import Tokens

log = logging.getLogger("decklog.webhooks")

_SELF_REVIEW = Kind(
    "authentication.k8s.io", "v1", "SelfSubjectReview", "selfsubjectreviews", namespaced=False
)
_FINISH_SECONDS = 10  # For the reviews that are under way when the listener closes.
_UNREGISTER_SECONDS = 5


class Webhooks:
    """`async with` returns once requests are answered. `credentials` are those that handlers read with."""

    def __init__(
        self,
        hosted: Sequence[Hosted],
        place: Installed | Local,
        credentials: Callable[[], Credentials],
        registry: CollectorRegistry,
        health: Health,
        *,
        namespaces: Sequence[str] = (),
        shadow: bool = False,
        now: Callable[[], float] = time.time,
    ) -> None:
        self.on_record: Callable[[Record], None] | None = None
        """Sees each record with all its content, in the webhooks' thread."""
        self._hosted = hosted
        self._place = place
        self._credentials = credentials
        self._metrics = WebhookMetrics(registry)
        self._health = health
        self._namespaces = namespaces
        self._shadow = shadow
        self._now = now
        self._started, self._ended = Future[None](), Future[None]()
        self._draining, self._stopping = asyncio.Event(), asyncio.Event()

    async def __aenter__(self) -> Self:
        self._home, self._loop, self.outbox = asyncio.get_running_loop(), uvloop.new_event_loop(), Outbox()
        self._metrics.unrecorded.set_function(lambda: self.outbox.lost)
        threading.Thread(target=self._run_thread, name="decklog-webhooks", daemon=True).start()
        try:
            await _waited(self._started)
        except BaseException:
            with suppress(Exception):
                await self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def drain(self) -> None:
        """Have the cluster send its requests elsewhere. Those that still come are answered."""
        self._tell(self._draining)

    async def close(self) -> None:
        """Returns once no request can be on its way here, and each that came has its record."""
        self.drain()
        self._tell(self._stopping)
        await _waited(self._ended)

    async def work_with(self, view: WorkerView, history: HistoryWriter) -> None:
        """Read a worker's cache and send it the records, until cancelled. Raises if the webhooks fail."""
        self._reads.view = view
        async with asyncio.TaskGroup() as group:
            group.create_task(self.outbox.keep_sending(history, view.worker))
            await _waited(self._ended)

    async def flush(self) -> None:
        """Until every request that has been answered has its record."""
        if not self._ended.done():
            await _waited(asyncio.run_coroutine_threadsafe(self._flush(), self._loop))

    def _tell(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # The thread has ended.
            self._loop.call_soon_threadsafe(event.set)

    def _run_thread(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self._ended.set_exception(error)
            if not self._started.done():
                self._started.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self) -> None:
        async with AsyncExitStack() as stack:
            keeper = await self._set_up(stack)
            stack.push_async_callback(self._stop, keeper)
            if await self._until_stopping(self._start(keeper)):
                self._started.set_result(None)
                # The token and the certificate are kept current during the drain too.
                async with asyncio.TaskGroup() as group:
                    keeping = group.create_task(keeper.run())
                    await self._draining.wait()
                    await keeper.drain()
                    await self._stopping.wait()
                    keeping.cancel()

    async def _set_up(self, stack: AsyncExitStack) -> Keeper | Registration:
        place, hosted, metrics = self._place, self._hosted, self._metrics
        installed = place if isinstance(place, Installed) else None
        listener = stack.enter_context(
            _listen(*((installed.host, installed.port) if installed else (LOOPBACK, 0)))
        )
        self.port: int = listener.getsockname()[1]
        kube = await stack.enter_async_context(KubeClient(self._credentials))
        shown = tuple(
            sorted({text for each in hosted for text in each.controller.secret_annotations.declared})
        )
        self._reads = reads = Reads(kube, self._namespaces, shown)
        # A run on this machine has an administrator's rights, and no namespace of its own.
        admin = (
            kube
            if isinstance(place, Installed)
            else await stack.enter_async_context(KubeClient(place.credentials))
        )
        ledgers = None
        if reserving := [each.controller.name for each in hosted if each.controller.reserving]:
            home = installed.address.namespace if installed else COMMON_NAMESPACE
            leases = (NoLeases if self._shadow else Leases)(admin, home)
            ledgers = Ledgers(reserving, leases, kube, self._namespaces, shown)
            await stack.enter_async_context(ledgers.running())
        self._reviews = Reviews(
            hosted, reads, ledgers, metrics, self._recorded, shadow=self._shadow, now=self._now
        )
        self._conversions = Conversions(hosted, reads, metrics, self._recorded, self._now)
        answerers: dict[Role, Answerer] = dict.fromkeys((Role.VALIDATE, Role.MUTATE), self._reviews.answer)
        self._tokens = tokens = Tokens(installed.now if installed else time.time)
        self._server = server = Server(
            listener,
            tokens,
            answerers | {Role.CONVERT: self._conversions.answer},
            client_ca=installed.client_ca if installed else None,
            callers=installed.callers if installed else (),
            refused=lambda status: metrics.refusals.labels(status).inc(),
        )
        metrics.expiry.set_function(lambda: server.certificate.expires if server.certificate else 0)
        controllers = [each.controller for each in hosted]
        if isinstance(place, Installed):
            self._reviews.unknown = _warning_once()
            return Keeper(place, controllers, kube, server, tokens, self._report, shadow=self._shadow)
        registration = Registration(
            place,
            controllers,
            admin,
            server,
            tokens,
            self._report,
            port=self.port,
            watched=self._namespaces,
            shadow=self._shadow,
        )
        self._reviews.unknown = registration.note_call
        return registration

    async def _start(self, keeper: Keeper | Registration) -> None:
        kube = self._reads.kube
        try:
            answer = await kube.request("POST", path_of(_SELF_REVIEW), body=b"{}")
            self._reviews.own_user = msgspec.json.decode(answer)["status"]["userInfo"]["username"]
        except ApiError as error:  # Kubernetes has it since 1.28.
            if any(each.controller.webhooks_required for each in self._hosted):
                raise DecklogError(
                    "the webhooks could not tell decklog's own requests from others, since a "
                    f"SelfSubjectReview failed; it needs Kubernetes 1.28 or later: {error}"
                ) from None
        webhooks = [webhook for each in self._hosted for webhook in each.controller.webhooks.values()]
        for kind in {webhook.kind for webhook in webhooks if not webhook.is_for_every_kind}:
            with suppress(ApiError):  # Its CRD may come later.
                if (plural := (await served_kind(kube, kind)).plural) != kind.plural:
                    raise DecklogError(
                        f"a webhook for {kind} would never be called, since the cluster calls them {plural}: "
                        f'give the model plural="{plural}"'
                    )
        await keeper.start()
        log.info("serving webhooks on port %d", self.port)

    async def _until_stopping(self, work: Coroutine[Any, Any, None]) -> bool:
        """Whether the work ended first."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work), group.create_task(self._stopping.wait())]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finished = tasks[0].done()
            for task in tasks:
                task.cancel()
        return finished

    async def _stop(self, keeper: Keeper | Registration) -> None:
        try:
            async with asyncio.timeout(_UNREGISTER_SECONDS):
                await keeper.stop()
        except (ApiError, TimeoutError) as error:
            if self._started.done():
                log.warning("the webhooks stay registered until the next run: %s", error or "no answer")
        await self._server.close(_FINISH_SECONDS)
        await self._flush()

    async def _flush(self) -> None:
        await self._reviews.flush()
        await self._conversions.flush()

    def _recorded(self, record: Record, journal: Journal | None) -> None:
        if record.outcome is Outcome.TIMEOUT:
            self._tokens.note_late_answer()
        self.outbox.put(record, journal.inputs if journal else ())
        if self.on_record is not None:
            cached = journal.cached if journal else {}
            self.on_record(msgspec.structs.replace(record, objects=cached | record.objects))

    def _report(self, problem: str) -> None:
        def tell() -> None:
            if problem:
                self._health.problem("webhooks", problem)
            else:
                self._health.ok("webhooks")

        self._home.call_soon_threadsafe(tell)


async def _waited(future: Future[None]) -> None:
    """Cancelling the wait leaves the future alone."""
    await asyncio.shield(asyncio.wrap_future(future))


def _listen(host: str, port: int) -> socket.socket:
    try:
        if (address := bind_address(host)) is None and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(
            (address or "", port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise DecklogError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another --webhook-port"
        ) from None


def _warning_once() -> Callable[[str], None]:
    told: set[str] = set()

    def warn(name: str) -> None:
        if name not in told:
            told.add(name)
            log.warning(
                "%s is configured for requests that this code has no webhook for, so they are allowed", name
            )

    return warn
