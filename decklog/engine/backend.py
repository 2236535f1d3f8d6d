"""All that a reconcile can ask of the world. Live, shadow and replay each implement `Backend`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlencode

import msgspec

from decklog.data.objects import Item, Key, Kind, Ref, digest
from decklog.data.streams.records import Op, Verb, Write
from decklog.data.streams.settlements import Settlement
from decklog.data.table import Selection
from decklog.engine.literals import Literal
from decklog.models.secret import SecretValue

RECORDED_NAME = "__decklog_name__"
"""The attribute in which `recorded_as` notes a function's name for history."""


def name_of_function(function: Callable[..., Any]) -> str:
    """What history calls it."""
    return getattr(function, RECORDED_NAME, "") or function.__name__


def refresh_of(kinds: Collection[Kind]) -> tuple[Op, Ref, str]:
    """How a record names a refresh of these kinds."""
    return Op.OBSERVE, Ref("", "Cache", "", "refresh"), ", ".join(sorted(map(str, kinds)))


class Remote(msgspec.Struct, frozen=True):
    """Another cluster: what history calls it, and its kubeconfig."""

    name: str
    kubeconfig: SecretValue


class Desired(NamedTuple):
    """What one `ensure` asks for: the object as JSON data, and the paths of each option."""

    fields: dict[str, Any]
    options: Mapping[str, Sequence[str]]


class DryRun(NamedTuple):
    """A write that the server only tries. `recorded` is `body` with Secret values masked."""

    verb: Verb
    target: "Target"
    body: bytes
    recorded: bytes

    @property
    def query(self) -> str:
        """Tells it from other dry runs on the same object in a recording."""
        return f"dry run of {self.verb} {digest(self.recorded)[:12]}"


class Target(msgspec.Struct, frozen=True):
    """What an API request addresses."""

    kind: Kind
    namespace: str = ""
    name: str = ""
    remote: Remote | None = None
    params: tuple[tuple[str, str], ...] = ()
    metadata_only: bool = False
    desired: Desired | None = None
    """Set on the requests of `ensure`."""
    whole_fields: bool = False
    """A patch replaces each top-level or metadata field that it names, so that null inside is a value."""

    @property
    def ref(self) -> Ref:
        return self.kind.ref(self.namespace, self.name, self.remote.name if self.remote else "")

    @property
    def query(self) -> str:
        """With the ref, this tells one read from another in a recording."""
        shape = (("as", "metadata"),) if self.metadata_only else ()
        return urlencode((("version", self.kind.version), *self.params, *shape))


@dataclass(frozen=True)
class Call:
    """An effect or an observation. `arguments` is `args` as JSON, with handles for Secret values."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    arguments: bytes

    @property
    def ref(self) -> Ref:
        return Ref("", "Effect", "", name_of_function(self.function))


class Backend(Protocol):
    """Serves one reconcile. Results and errors come back with Secret values already replaced."""

    def get(self, kind: Kind, key: Key) -> Item | None:
        """From the cache. Raises ApiError for a namespace that is not watched."""

    def list(self, kind: Kind, selection: Selection) -> Sequence[Item]:
        """From the cache, sorted by key. Raises ApiError as `get` does."""

    async def refresh(self, kinds: Collection[Kind]) -> None:
        """Wait until the cache of these kinds is as new as the key's newest trigger."""

    async def read(self, op: Op, target: Target) -> bytes:
        """FETCH, PAGE or DISCOVER from an API server. Raises ApiError."""

    async def write(self, write: Write, target: Target, body: bytes) -> bytes:
        """Send `body`, which is `write.body` unmasked, and return the answer. Raises ApiError."""

    async def call(self, call: Call, write: Write | None) -> bytes:
        """Run an effect (`write` is given) or an observation; the result as JSON. Raises EffectError."""

    async def dry_run(self, request: DryRun) -> bytes:
        """What the server would answer. Raises ApiError, with code 501 if there is no server to ask."""

    async def recall(self, ref: Ref, uid: str) -> Settlement | None:
        """What the last `ensure` of this object learnt, if that is known."""

    def remember(self, uid: str, settlement: Settlement) -> None:
        """Keep the object's settlement for later reconciles, in any worker."""

    def is_settled(self, ref: Ref, item: Item, desired_digest: str) -> bool:
        """Whether this version of a Secret is what the server made of the desired one with this digest.

        A Secret needs this besides its settlement, since the cache cannot show whether its values are right.
        """

    def settle(self, item: Item, desired_digest: str) -> None:
        """Make `is_settled` true of this version of a Secret, for later reconciles in this worker."""

    def elapsed(self) -> float:
        """Seconds since the reconcile started."""

    def note_literals(self, secret: Ref, literals: Sequence[Literal]) -> None:
        """The reconciler has put these values in a Secret, so those that are not public are to be masked."""

    def mask(self, text: str) -> str:
        """Text from the reconciler, without the Secret values that it may hold."""
