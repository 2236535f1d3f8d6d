"""What the record of a review holds beyond that of a reconcile: who asked for what, and the answer."""

import enum

import msgspec

from decklog.data.objects import Kind

OBJECT = "under review"
OLD_OBJECT = "before the request"
"""The queries of the reads by which a record names the objects that the API server sent."""

RESERVED_SECONDS = 40.0
"""The longest that a request holds a reservation. The API server gives every write up after 34 s."""


class User(msgspec.Struct, frozen=True, omit_defaults=True, rename={"name": "username"}):
    """Who sent a request, as the API server authenticated them."""

    name: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: dict[str, tuple[str, ...]] = {}


class Role(enum.StrEnum):
    VALIDATE = "validate"
    MUTATE = "mutate"
    CONVERT = "convert"


class Loss(msgspec.Struct, frozen=True, array_like=True):
    """Reviews that were answered while there was no room for their records."""

    count: int
    since: float
    until: float


class Emitted(msgspec.Struct, frozen=True, array_like=True):
    """An Event that a review asked for. A dry run and shadow mode do not create it."""

    reason: str
    message: str
    warning: bool = False


class Reservation(msgspec.Struct, frozen=True, array_like=True):
    """What a request took of some shared limits."""

    ledger: str
    amounts: dict[str, str]
    ended: bool = False
    """Whether the request was seen to end, in the moments before its record was made."""


class Admission(msgspec.Struct, frozen=True, omit_defaults=True):
    """One request and its verdict. The reason for a denial is the record's `error`."""

    webhook: str
    role: Role
    operation: str
    """CREATE, UPDATE or DELETE. For a conversion, the version that was wanted."""
    user: User = User()
    subresource: str = ""
    dry_run: bool = False
    own: bool = False
    """Whether the controller itself sent the request."""
    allowed: bool = True
    """What the webhook decided, or its failure policy did. In shadow mode, the request went on anyway."""
    patch: bytes = b""
    """A JSON patch, with Secret values masked. Empty if nothing was changed."""
    warnings: tuple[str, ...] = ()
    validators: tuple[str, ...] = ()
    """The controller's validating webhooks for this kind and operation, so that replay knows a new one."""
    namespaces: str = ""
    """Stands for the webhook's choice of namespaces, so that replay notices another."""
    lost_before: Loss | None = None
    events: tuple[Emitted, ...] = ()
    own_user: bool = False
    """Whether the sender is the user that decklog ran as."""
    kind: Kind | None = None
    """The object's kind, if the webhook is for every kind. The record then has only the object's metadata."""
    reservations: tuple[Reservation, ...] = ()
    caller: str = ""
    """The address that the review came from. All else about the request is that caller's word."""
