"""A back end that answers writes itself, so that a reconcile can go on without changing anything.

Shadow mode, event replay and the replay of a changed controller all use it. Its answers are
approximate: unless a dry run gave the answer, there is no admission and no defaulting.
An object keeps its resourceVersion, since only a server can issue one.
"""

import asyncio
import uuid
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol, get_type_hints

import msgspec

from decklog.apply.patches import patched, replaced
from decklog.data.objects import Item, Key, Kind, Ref, digest, parse_page
from decklog.data.redaction import MASK
from decklog.data.streams.records import Op, Verb, Write
from decklog.data.streams.settlements import Settlement
from decklog.data.table import Selection, Table
from decklog.engine.backend import Call, DryRun, Target
from decklog.engine.literals import Literal
from decklog.errors import ApiError, Conflict, Interrupted, NotFound
from decklog.models.resource import to_data

# A reconciler that writes or polls until it sees the server react would otherwise fill the memory.
ANSWER_LIMIT = 100_000

_decode, _encode = msgspec.json.decode, msgspec.json.encode


class Unanswerable(Interrupted):
    """The reconcile needs something that only the real world could tell it."""


class Reading(Protocol):
    """The part of a back end that changes nothing."""

    def get(self, kind: Kind, key: Key) -> Item | None: ...

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]: ...

    async def read(self, op: Op, target: Target) -> bytes: ...

    async def call(self, call: Call, write: None) -> bytes: ...

    async def dry_run(self, request: DryRun) -> bytes: ...

    async def recall(self, ref: Ref, uid: str) -> Settlement | None: ...

    def is_settled(self, ref: Ref, item: Item, desired_digest: str) -> bool: ...

    def elapsed(self) -> float: ...

    def mask(self, text: str) -> str: ...


def no_server() -> ApiError:
    """The answer to a dry run that no server can be asked for."""
    return ApiError("no API server can be asked", 501, "NotImplemented")


def overlaid(items: Sequence[Item], changes: dict[Key, Item | None], selection: Selection) -> Sequence[Item]:
    """A list's result, had these objects been otherwise. None is absent."""
    if not changes:
        return items
    changed = Table(filter(None, changes.values())).select(selection)
    return sorted([*(item for item in items if item.key not in changes), *changed], key=lambda item: item.key)


def _spec(obj: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in obj.items() if key not in ("metadata", "status")}


def _created(write: Write, now: str) -> dict[str, Any]:
    obj: dict[str, Any] = _decode(write.body)
    metadata = obj.setdefault("metadata", {})
    seed = digest(f"{write.ref} {write.sequence}".encode())
    metadata.setdefault("name", metadata.get("generateName", "") + seed[:5])
    if write.ref.namespace:
        metadata["namespace"] = write.ref.namespace
    metadata |= {"uid": str(uuid.UUID(seed)), "resourceVersion": "0", "creationTimestamp": now}
    if "spec" in obj:
        metadata["generation"] = 1
    return obj


def _changed(write: Write, target: Target, current: dict[str, Any], now: str) -> dict[str, Any]:
    changes = {"metadata": {"deletionTimestamp": now}} if write.verb is Verb.DELETE else _decode(write.body)
    obj: dict[str, Any] = (replaced if target.whole_fields else patched)(current, changes)
    was = current["metadata"]
    obj["metadata"] |= {
        field: was[field] for field in ("resourceVersion", "deletionTimestamp") if field in was
    }
    if "generation" in was and _spec(obj) != _spec(current):
        obj["metadata"]["generation"] += 1
    return obj


def _is_gone(body: bytes) -> bool:
    metadata = _decode(body).get("metadata", {})
    return "deletionTimestamp" in metadata and not metadata.get("finalizers")


class Simulation:
    """Reads go to `reading`, with the simulated writes laid over them. No write or effect reaches it."""

    def __init__(self, reading: Reading, now: float) -> None:
        self._reading = reading
        self._now = now
        self._answers = 0
        self._bodies: dict[str, bytes] = {}
        """By digest, each object handed out: any of them may be what a write starts from."""
        self._written: dict[Ref, dict[Key, Item | None]] = {}
        """By kind and cluster, what the reconcile made of each object. None is deleted."""
        self._tried: dict[tuple[Ref, bytes], bytes] = {}
        """By request, the answers to dry runs, which are better than any that could be made up."""

    def get(self, kind: Kind, key: Key) -> Item | None:
        written = self._overlay(Op.GET, kind.ref(*key), "")
        item = written[key] if key in written else self._reading.get(kind, key)
        self._hand_out([item] if item else ())
        return item

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]:
        written = self._overlay(Op.LIST, kind.ref(), str(selection))
        items = overlaid(self._reading.list(kind, selection), written, selection)
        self._hand_out(items)
        return items

    async def refresh(self, kinds: Collection[Kind]) -> None:
        """Past events have nothing newer to wait for."""
        await self._pause()

    async def read(self, op: Op, target: Target) -> bytes:
        written = self._overlay(op, target.ref, target.query)
        if op is Op.FETCH and target.ref.key in written:
            await self._pause()
            if (item := written[target.ref.key]) is None:
                raise _not_found(target.ref)
            return item.body
        answer = await self._reading.read(op, target)
        if op is Op.FETCH:
            self._bodies[digest(answer)] = answer
        elif op is Op.PAGE:
            page = parse_page(answer)
            served = map(Item.of, page.bodies(target.kind))
            items = [item for listed in served if (item := written.get(listed.key, listed))]
            self._hand_out(items)
            if written:
                page.items = [msgspec.Raw(item.body) for item in items]
                return _encode(page)
        return answer

    async def write(self, write: Write, target: Target, body: bytes) -> bytes:
        # The answer is recorded, so it is built from `write.body`, in which Secret values are masked.
        await self._pause()
        now = to_data(datetime.fromtimestamp(self._now, UTC))
        written = self._written.get(_kind_of(write.ref), {})
        if write.verb is Verb.CREATE and written.get(write.ref.key):
            raise Conflict(f"{write.ref} already exists", 409, "AlreadyExists")
        if (tried := self._tried.get((write.ref, write.body))) is not None:
            return self.land(write, tried)
        if not write.before:
            obj = _created(write, now)
        elif write.ref.key in written and written[write.ref.key] is None:
            raise _not_found(write.ref)
        else:
            obj = _changed(write, target, _decode(self._bodies[write.before]), now)
        if target.kind.is_secret and (plain := obj.pop("stringData", None)):
            obj["data"] = obj.get("data", {}) | dict.fromkeys(plain, MASK)
        return self.land(write, _encode(obj))

    def land(self, write: Write, answer: bytes) -> bytes:
        """Show this answer to the reconcile's later reads, and return it."""
        item = Item.of(answer)
        self._bodies[item.digest] = answer
        key = Key(write.ref.namespace, write.ref.name or item.name)
        gone = _is_gone(answer) if b'"deletionTimestamp"' in answer else write.verb is Verb.DELETE
        self._written.setdefault(_kind_of(write.ref), {})[key] = None if gone else item
        return answer

    async def call(self, call: Call, write: Write | None) -> bytes:
        if write is None:
            return await self._reading.call(call, None)
        await self._pause()
        if get_type_hints(call.function).get("return") is not type(None):
            raise Unanswerable(f"the effect {call.ref.name} was not run, and the reconcile needs its result")
        return b"null"

    async def dry_run(self, request: DryRun) -> bytes:
        ref = request.target.ref
        if ref.key in self._overlay(Op.OBSERVE, ref, request.query):
            raise no_server()  # The server does not have the version that this reconcile has made up.
        answer = self._tried[ref, request.recorded] = await self._reading.dry_run(request)
        return answer

    async def recall(self, ref: Ref, uid: str) -> Settlement | None:
        return await self._reading.recall(ref, uid)

    def remember(self, uid: str, settlement: Settlement) -> None:
        """No server has answered, so there is nothing to remember."""

    def is_settled(self, ref: Ref, item: Item, desired_digest: str) -> bool:
        return self._reading.is_settled(ref, item, desired_digest)

    def settle(self, item: Item, desired_digest: str) -> None:
        """Likewise."""

    def elapsed(self) -> float:
        return self._reading.elapsed()

    def note_literals(self, secret: Ref, literals: Sequence[Literal]) -> None:
        """Only a live back end masks."""

    def mask(self, text: str) -> str:
        return self._reading.mask(text)

    async def _pause(self) -> None:
        """Yields as a request would, so that timeouts and other reconciles get to run."""
        self._answers += 1
        if self._answers > ANSWER_LIMIT:
            raise Unanswerable(
                f"the reconcile was given {ANSWER_LIMIT:,} simulated answers, and still went on"
            )
        await asyncio.sleep(0)

    def _overlay(self, op: Op, ref: Ref, query: str) -> dict[Key, Item | None]:
        """What to lay over the real answer to this read."""
        return self._written.get(_kind_of(ref), {})

    def _hand_out(self, items: Iterable[Item]) -> None:
        self._bodies.update((item.digest, item.body) for item in items)


def _kind_of(ref: Ref) -> Ref:
    return Ref(ref.group, ref.kind, cluster=ref.cluster)


def _not_found(ref: Ref) -> NotFound:
    return NotFound(f"{ref} was not found", 404, "NotFound")
