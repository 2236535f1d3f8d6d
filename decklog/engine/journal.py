"""Writes down each exchange between a reconcile and its back end.

A reconcile is a function of what it read, so these notes are all that replay needs. Each read and write names
its content by digest. Each one that was awaited also gets a number when it finishes, so that a replay can
finish concurrent calls in the same order. Secret values are masked before anything is noted.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import cache, lru_cache
from typing import Any

import msgspec

from decklog.data.objects import Item, Key, Kind, Ref, digest
from decklog.data.redaction import MASK, masked_secret
from decklog.data.streams.lists import Piece, cut
from decklog.data.streams.records import Failure, Op, Read, Verb, Write
from decklog.data.streams.settlements import NOTHING_TO_NOTE, Settlement
from decklog.data.table import Selection
from decklog.engine.backend import Backend, Call, DryRun, Target, refresh_of
from decklog.engine.literals import literals_in, words_in
from decklog.errors import NOT_SERVED, ApiError, DecklogError, EffectError, Interrupted, NotFound
from decklog.models.annotation_access import NO_ANNOTATIONS
from decklog.models.resource import to_data
from decklog.models.secret import HANDLE_PREFIX, refuse_handle_as_text

_encode = msgspec.json.Encoder().encode
_HANDLE = HANDLE_PREFIX.encode()

Input = tuple[Kind, Item | Piece]
"""What one read of the cache gave: an object, or the top piece of a list."""


def _masked(value: str) -> str:
    return value if value.startswith(HANDLE_PREFIX) else MASK


def _recordable(ref: Ref) -> Ref:
    """A record that cannot be decoded would take the others in its message with it."""
    try:
        (ref.namespace + ref.name + ref.cluster).encode()
    except (TypeError, UnicodeError):
        names = ", ".join(repr(part) for part in (ref.cluster, ref.namespace, ref.name) if part != "")
        raise DecklogError(f"{names} cannot name a {ref.kind}: give strings") from None
    return ref


@lru_cache(maxsize=1024)
def _as_json(settlement: Settlement | None) -> bytes:
    return msgspec.json.encode(settlement, order="deterministic")


class Journal:
    """Cached reads repeat their answer until the reconcile writes to that object or kind, or refreshes it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.reads: list[Read] = []
        self.writes: list[Write] = []
        self.objects: dict[str, bytes] = {}
        """Content that did not come from the cache, such as the API server's answers, by digest."""
        self.cached: dict[str, bytes] = {}
        """Content that came from the cache, by digest."""
        self.inputs: list[Input] = []
        """The cached reads, of which the worker sends those that history may lack."""
        # The context sets these two. They decide how much of a Secret is masked.
        self.secret_annotations = NO_ANNOTATIONS
        self.settings: object = None
        self.timings: list[tuple[int, int, int]] = []
        """Each awaited call's number, beginning and end, in microseconds since the reconcile started."""
        self.before_change: Callable[[], Awaitable[None]] | None = None
        """Awaited before each write and effect, which it may refuse."""
        self._began = time.monotonic_ns()
        self._closed = False
        self._writers: set[asyncio.Task[Any] | None] = set()
        self._gets: dict[tuple[Kind, Key], Item | None] = {}
        self._lists: dict[Kind, dict[Selection, tuple[Sequence[Item], Piece]]] = {}
        self._recalls: dict[Ref, int] = {}
        self._finished = 0

    def close(self) -> None:
        """End the reconcile's writes, as a task group would.

        When one branch of `asyncio.gather` fails, the others run on. Their writes could otherwise go out
        during the key's next reconcile, or after the key has moved to another worker.
        """
        self._closed = True
        for task in filter(None, self._writers):
            task.cancel()

    def keep(self, content: bytes) -> str:
        """Make the content part of the record, and return its digest."""
        name = digest(content)
        if name not in self.cached:
            self.objects[name] = content
        return name

    def get(self, kind: Kind, key: Key) -> Item | None:
        if (kind, key) not in self._gets:
            ref = _recordable(kind.ref(*key))
            try:
                item = self._gets[kind, key] = self.backend.get(kind, key)
            except ApiError as error:
                self.reads.append(Read(Op.GET, ref, failure=Failure.of(error)))
                raise
            self.reads.append(Read(Op.GET, ref, "", item.digest if item else ""))
            if item:
                self.cached[item.digest] = item.body
                self.inputs.append((kind, item))
        return self._gets[kind, key]

    def list(self, kind: Kind, selection: Selection) -> tuple[Sequence[Item], Piece]:
        """The items, and the root of the tree of pieces by which the record names them."""
        lists = self._lists.setdefault(kind, {})
        if selection not in lists:
            try:
                items = self.backend.list(kind, selection)
            except ApiError as error:
                self.reads.append(Read(Op.LIST, kind.ref(), str(selection), failure=Failure.of(error)))
                raise
            self.cached.update({item.digest: item.body for item in items})
            lists[selection] = items, (top := cut(items))
            self.inputs.append((kind, top))
            self.cached.update((piece.digest, piece.content) for piece in top.walk())
            self.reads.append(Read(Op.LIST, kind.ref(), str(selection), top.digest))
        return lists[selection]

    async def refresh(self, kinds: Collection[Kind]) -> None:
        async def refreshed() -> bytes:
            await self.backend.refresh(kinds)
            return b'"done"'

        await self._read(*refresh_of(kinds), refreshed())
        self._gets = {(kind, key): item for (kind, key), item in self._gets.items() if kind not in kinds}
        for kind in kinds:
            self._lists.pop(kind, None)

    def is_settled(self, ref: Ref, item: Item, desired_digest: str) -> bool:
        if settled := self.backend.is_settled(ref, item, desired_digest):
            self.reads.append(Read(Op.SETTLED, ref, desired_digest))
        return settled

    def note_secret(self, ref: Ref, query: str, secret: dict[str, Any]) -> None:
        """Keep a Secret, without its values, for a replay to compare. Nothing is asked of the back end."""
        content = self.keep(self._without_values(ref, secret))
        self.reads.append(Read(Op.OBSERVE, ref, query, content))

    async def recall(self, ref: Ref, uid: str, *, whole: bool = False) -> Settlement | None:
        """The object's settlement. It is recorded as a read unless it is empty, which replay assumes.

        Unless it is asked for `whole`, it lacks the desired object's digest, so that history can store one
        settlement for many objects.
        """
        self._recalls[ref] = self._recalls.get(ref, 0) + 1
        number = str(self._recalls[ref])
        if (settlement := await self.backend.recall(ref, uid)) is not None and not whole:
            settlement = msgspec.structs.replace(settlement, desired="")
        if settlement != NOTHING_TO_NOTE:
            content = self.keep(_as_json(settlement))
            self.reads.append(Read(Op.SETTLED, ref, number, content, None, self._next()))
        return settlement

    async def dry_run(self, verb: Verb, target: Target, data: dict[str, Any]) -> bytes:
        request = DryRun(verb, target, *self._bodies(target, data))
        return await self._read(Op.OBSERVE, target.ref, request.query, self.backend.dry_run(request))

    def elapsed(self) -> float:
        seconds = self.backend.elapsed()
        self.reads.append(Read(Op.ELAPSED, Ref("", "Clock"), "", self.keep(_encode(seconds))))
        return seconds

    async def read(self, op: Op, target: Target) -> bytes:
        return await self._read(op, _recordable(target.ref), target.query, self.backend.read(op, target))

    async def fetch(self, target: Target) -> Item | None:
        """One object from the API server, or None. Raises NotFound if its kind is not served."""
        try:
            return Item.of(await self.read(Op.FETCH, target))
        except NotFound as error:
            if error.reason == NOT_SERVED:
                raise
            return None

    async def observe(self, call: Call) -> bytes:
        arguments = self.backend.mask(call.arguments.decode())
        return await self._read(Op.OBSERVE, call.ref, arguments, self.backend.call(call, None))

    async def effect(self, call: Call) -> bytes:
        if self.before_change is not None:
            await self.before_change()
        arguments = self.backend.mask(call.arguments.decode()).encode()
        write = self._begin(Verb.EFFECT, call.ref, "", arguments, None)
        return await self._write(write, self.backend.call(call, write))

    async def write(
        self, verb: Verb, target: Target, data: dict[str, Any], before: Item | None, subresource: str = ""
    ) -> bytes:
        """Note the write, have the back end send it, and note the answer. `before` is what it changes."""
        if self.before_change is not None:
            await self.before_change()
        body, recorded = self._bodies(target, data)
        write = self._begin(verb, target.ref, subresource, recorded, before)
        try:
            return await self._write(write, self.backend.write(write, target, body))
        finally:
            if target.remote is None:
                self._gets.pop((target.kind, write.ref.key), None)
                self._lists.pop(target.kind, None)

    def _bodies(self, target: Target, data: dict[str, Any]) -> tuple[bytes, bytes]:
        """A write as it is sent, and as it is recorded."""
        recorded = body = _encode(data)
        if target.kind.is_secret:
            refuse_handle_as_text(target.ref, data)
            recorded = self._without_values(target.ref, data)
        elif _HANDLE in body and _HANDLE in _encode([data.get("data"), data.get("spec")]):
            raise DecklogError(
                f"a SecretValue cannot be written to {target.ref}, where it would be public: "
                "refer to its Secret instead"
            )
        return body, recorded

    def _without_values(self, ref: Ref, secret: dict[str, Any]) -> bytes:
        """A Secret as it is recorded. From here on, its values are masked wherever else they turn up."""

        @cache
        def recorded_words() -> set[str]:
            # A value that the record has anyway, in the settings or an object that was read by name, is no
            # secret. The primary object is such a read. Lists are left out, since they can be long.
            got = (self.cached[read.result] for read in self.reads if read.op is Op.GET and read.result)
            return words_in([*got, _encode(to_data(self.settings))])

        self.backend.note_literals(ref, literals_in(secret, recorded_words))
        return _encode(masked_secret(secret, self.secret_annotations.recorded, _masked))

    def _begin(self, verb: Verb, ref: Ref, subresource: str, body: bytes, before: Item | None) -> Write:
        if self._closed:
            raise Interrupted("the reconcile has ended: await every task that a reconciler starts")
        version = ""
        if before is not None:
            version = before.digest if before.digest in self.cached else self.keep(before.body)
        write = Write(len(self.writes), verb, _recordable(ref), subresource, body, time.time(), version)
        self.writes.append(write)
        return write

    def _next(self) -> int:
        self._finished += 1
        return self._finished

    def _finish(self, began: int) -> int:
        """The next number, for a call that began at this reading of the monotonic clock."""
        order, now = self._next(), time.monotonic_ns()
        self.timings.append((order, (began - self._began) // 1000, (now - self._began) // 1000))
        return order

    async def _read(self, op: Op, ref: Ref, query: str, answer: Awaitable[bytes]) -> bytes:
        began = time.monotonic_ns()
        try:
            result = await answer
        except (ApiError, EffectError) as error:
            self.reads.append(Read(op, ref, query, "", Failure.of(error), self._finish(began)))
            raise
        self.reads.append(Read(op, ref, query, self.keep(result), None, self._finish(began)))
        return result

    async def _write(self, write: Write, answer: Awaitable[bytes]) -> bytes:
        replace, began = msgspec.structs.replace, time.monotonic_ns()
        self._writers.add(task := asyncio.current_task())
        try:
            result = await answer
        except (ApiError, EffectError) as error:
            self.writes[write.sequence] = replace(write, failure=Failure.of(error), order=self._finish(began))
            raise
        finally:
            self._writers.discard(task)
        self.writes[write.sequence] = replace(write, after=self.keep(result), order=self._finish(began))
        return result
