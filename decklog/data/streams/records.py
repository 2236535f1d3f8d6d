"""What the HISTORY stream carries: an intent before each write, and a record after each reconcile.

Content is named by digest. A record's `objects` holds the content that the store may not have yet; the rest
reached it with an earlier record, or through EVENTS. Times are seconds since the epoch.
"""

import enum

import msgspec

from decklog.data.objects import Ref
from decklog.data.streams.admissions import Admission
from decklog.data.streams.events import Feed, Position
from decklog.data.streams.quota import QuotaSync
from decklog.errors import ApiError, DecklogError, EffectError, api_error

TRIGGER_LIMIT = 32
"""Triggers kept for one reconcile. Beyond it, one that names no object stands for the rest of its tag."""


class TriggerType(enum.StrEnum):
    ADDED = "added"
    MODIFIED = "modified"
    DELETED = "deleted"
    LEFT = "left"
    """The object is no longer within the selector. If only a listing shows that, it may also be gone."""
    RESYNC = "resync"
    """The worker has just taken the key's partition, or a listing showed that writes may be lost."""
    TIMER = "timer"
    RETRY = "retry"
    SOURCE = "source"
    """A source has yielded the key. The trigger's tag is the source's name."""


class Trigger(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Why a key was queued. For a change, `ref` and `digest` name the version that caused it."""

    type: TriggerType
    at: float
    ref: Ref | None = None
    digest: str = ""
    tag: str = ""


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """An exception, with Secret values masked. `type` is its class name."""

    type: str
    message: str
    code: int = 0
    reason: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: ApiError | EffectError) -> "Failure":
        code = error.code if isinstance(error, ApiError) else 0
        return cls(type(error).__name__, str(error), code, error.reason)

    def exception(self) -> DecklogError:
        """The error that a failed call raised."""
        if self.type == EffectError.__name__:
            return EffectError(self.message, self.reason)
        return api_error(self.message, self.code, self.reason)


class Op(enum.StrEnum):
    """A way to read. The comment says what the result's digest names."""

    GET = "get"  # a cached object; no digest when there is none
    LIST = "list"  # the top piece of a list of cached objects, as `lists` describes it
    FETCH = "fetch"  # an object from an API server
    PAGE = "page"  # one page of a list from an API server
    DISCOVER = "discover"  # a JSON list of ApiResource
    OBSERVE = "observe"  # the JSON result of a read-only effect, which `ref.name` names, or of a dry run
    ELAPSED = "elapsed"  # a JSON number of seconds
    SETTLED = "settled"  # an object's Settlement as JSON, or null; no digest when `ensure` skipped a Secret


class Read(msgspec.Struct, frozen=True, array_like=True, gc=False):
    op: Op
    ref: Ref
    query: str = ""
    result: str = ""
    failure: Failure | None = None
    order: int = 0
    """Among the reconcile's awaited reads and writes, when this one finished, from 1."""


class Verb(enum.StrEnum):
    CREATE = "create"
    APPLY = "apply"
    PATCH = "patch"
    DELETE = "delete"
    EFFECT = "effect"
    """`ref.name` names the function, and the body is its arguments."""


class Write(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A request that changes something. With neither `after` nor `failure`, its outcome is unknown."""

    sequence: int
    verb: Verb
    ref: Ref
    subresource: str
    body: bytes
    """JSON, with Secret values masked."""
    at: float
    before: str = ""
    after: str = ""
    """The digest of the answer: the object, a Status for some deletions, or an effect's result."""
    failure: Failure | None = None
    order: int = 0


class Outcome(enum.StrEnum):
    OK = "ok"
    ERROR = "error"
    CONFLICT = "conflict"
    """A write met a newer version. The key runs again."""
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    """The worker stopped or lost the key."""
    GONE = "gone"
    """The object no longer exists, so no reconciler ran."""
    LEFT = "left"
    """The object is not within the controller's selector, if it exists, so no reconciler ran."""
    UNKNOWN = "unknown"
    """There are intents but no record: the reconcile is still running, or its worker died."""
    DENIED = "denied"
    """A webhook refused a request."""


class Intent(msgspec.Struct, frozen=True, tag="intent"):
    """A write about to be sent. `reconcile` is the id of the record that should follow."""

    reconcile: str
    controller: str
    primary: Ref
    worker: str
    write: Write
    version: str = ""


ABSENT = (Outcome.GONE, Outcome.LEFT)
"""The outcomes of a key that had no object to reconcile."""


class Record(msgspec.Struct, frozen=True, tag="record", omit_defaults=True):
    """One reconcile: all that it was given, and all that it did. The first read is the primary object."""

    id: str
    controller: str
    primary: Ref
    worker: str
    started: float
    duration: float
    outcome: Outcome
    triggers: list[Trigger] = []
    reads: list[Read] = []
    writes: list[Write] = []
    error: Failure | None = None
    requeue_after: float | None = None
    settings: str = ""
    """The digest of the controller's settings as JSON; empty when it has none."""
    source: str = ""
    """How `--controller` named the code. A hint for people: it is never loaded."""
    position: Position = Position()
    """How far the cache had followed EVENTS when the reconcile ended."""
    objects: dict[str, bytes] = {}
    quota: QuotaSync | None = None
    shadow: bool = False
    """The writes were not sent."""
    throttled: str = ""
    """Set when the key was slowed down as a hot loop; names the object, field and managers."""
    dry_runs: bool = False
    """Whether `ensure` could make dry runs. In a record without, it wrote with server-side apply."""
    version: str = ""
    """The version of the controller that ran; empty in the records of a release that had none."""
    declared: str = ""
    """The digest of the controller's watches and RBAC rules as JSON. Only some records carry that content."""
    secret_annotations: tuple[str, ...] = ()
    """The patterns of the annotations that its Secrets have, as the controller declared them."""
    admission: Admission | None = None
    """Set if this is a review. Its first reads are then the objects that the API server sent."""
    timings: list[tuple[int, int, int]] = []
    """Each call's `order`, and when it began and ended, in microseconds from `started`. Only traces use
    them, so the database does not keep them."""
    began: int = 0
    """The sequence of EVENTS up to which the cache had followed when the reconcile began."""
    versions: list[tuple[Feed, list[str]]] = []
    """Which of `objects` were read from the cache, for each sparse feed."""
    supplement: bool = False
    """It was sent before, and comes again only for the sake of its `objects`."""


HistoryEntry = Intent | Record

# A recorder of release 0.1 drops a whole message if a trigger in it has a type that it does not know. So in
# the stream, a source's trigger is spelled as a change to an object of this made-up kind. For the same
# reason, a denial is spelled as an error.
_SOURCE = Ref("decklog", "Source")
DENIAL_CODE = 403


def as_sent(record: Record) -> Record:
    """The record as it goes into HISTORY."""
    if record.outcome is Outcome.DENIED:
        return msgspec.structs.replace(record, outcome=Outcome.ERROR)
    if not record.triggers or all(trigger.type is not TriggerType.SOURCE for trigger in record.triggers):
        return record
    triggers = [
        Trigger(TriggerType.MODIFIED, t.at, _SOURCE, tag=t.tag) if t.type is TriggerType.SOURCE else t
        for t in record.triggers
    ]
    return msgspec.structs.replace(record, triggers=triggers)


def as_made(record: Record) -> Record:
    """The reverse of `as_sent`."""
    if (
        record.admission
        and record.error
        and record.error.code == DENIAL_CODE
        and record.error.type == "Denied"
    ):
        return msgspec.structs.replace(record, outcome=Outcome.DENIED)
    if not record.triggers or all(trigger.digest or trigger.ref != _SOURCE for trigger in record.triggers):
        return record
    triggers = [
        Trigger(TriggerType.SOURCE, t.at, tag=t.tag) if t.ref == _SOURCE else t for t in record.triggers
    ]
    return msgspec.structs.replace(record, triggers=triggers)


def pack_digests(digests: list[str]) -> bytes:
    return bytes.fromhex("".join(digests))


def unpack_digests(packed: bytes) -> list[str]:
    return [packed[start : start + 16].hex() for start in range(0, len(packed), 16)]
