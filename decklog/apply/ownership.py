"""Whether `ensure` may change an object that exists: only if the controller made it or owns it."""

from collections.abc import Callable

import msgspec

from decklog.data.managed_fields import (
    Fields,
    base_manager,
    entries_of,
    fields_of,
    is_from_ensure,
    mutating_manager,
    owned_in_metadata,
)
from decklog.data.objects import Ref
from decklog.errors import NotOwned

_MARK = "f:generateName"


def makers_mark(manager: str, api_version: str) -> list[Fields]:
    """The managedFields to send with a creation, by which the object is known as ours for good.

    The server drops a manager's entry once others have edited all its fields, and an object that has only a
    name gets no entry at all. So the entry also lists `generateName`, which nothing but a creation sets.
    """
    entry = {"manager": manager, "operation": "Update", "apiVersion": api_version, "fieldsType": "FieldsV1"}
    return [entry | {"fieldsV1": {"f:metadata": {_MARK: {}}}}]


def same_owner(one: Fields, other: Fields) -> bool:
    """Whether two owner references name one object, at any API version, or a deleted namesake of it."""
    return _owner_name(one) == _owner_name(other)


def refuse_foreign(
    ref: Ref,
    live: Fields,
    desired: Fields,
    *,
    primary: Fields,
    manager: str,
    adopt: bool,
    just_created: Callable[[], bool],
) -> None:
    """Raise NotOwned unless the live object is the controller's. `primary` is an owner reference."""
    owners = live["metadata"].get("ownerReferences") or ()
    wanted = desired["metadata"].get("ownerReferences") or ()
    controller = next((owner for owner in owners if owner.get("controller")), None)
    successor = next((owner for owner in wanted if owner.get("controller")), None)
    if controller and successor and not same_owner(controller, successor):
        raise NotOwned(f"{ref} is controlled by {_describe(controller)}: rename one of them")
    if adopt or any(same_owner(owner, primary) for owner in owners):
        return
    is_primary = live["metadata"].get("uid") == primary["uid"]
    if is_primary or _was_made_by(live, manager) or _only_exists(live, desired) or just_created():
        return
    if controller and not successor:
        raise NotOwned(
            f"{ref} is controlled by {_describe(controller)}: rename one of them, "
            "or pass adopt=True to set fields on it all the same"
        )
    raise NotOwned(
        f"{ref} exists, and this controller neither made nor owns it: rename one of them, "
        "or pass adopt=True to take it over"
    )


def with_other_primary(desired: Fields, live: Fields, primary: Fields) -> Fields:
    """The desired object, with the reference of another primary object that controls the live one.

    All of a controller's keys write under one field manager, so that reference would otherwise look like a
    field that this key no longer wants.
    """
    wanted = desired["metadata"].get("ownerReferences") or []
    for owner in live["metadata"].get("ownerReferences") or ():
        is_other = _owner_name(owner)[:2] == _owner_name(primary)[:2] and not same_owner(owner, primary)
        if is_other and owner.get("controller") and not any(same_owner(owner, each) for each in wanted):
            return desired | {"metadata": desired["metadata"] | {"ownerReferences": [*wanted, owner]}}
    return desired


def holds_finalizer(body: bytes, manager: str, *, terminating: bool = False) -> bool:
    """Whether the object has a finalizer from this manager's controller, and if asked, is terminating."""
    if b'"f:finalizers"' not in body or (terminating and b'"deletionTimestamp"' not in body):
        return False
    obj = msgspec.json.decode(body)
    if terminating and "deletionTimestamp" not in obj["metadata"]:
        return False
    managers = manager, mutating_manager(manager)
    ours = (entry for entry in entries_of(obj) if base_manager(entry.get("manager", "")) in managers)
    added = owned_in_metadata(ours, "finalizers")
    return any(f'v:"{name}"' in added for name in obj["metadata"].get("finalizers") or ())


def _owner_name(owner: Fields) -> tuple[str, str, str]:
    return owner["apiVersion"].rpartition("/")[0], owner["kind"], owner["name"]


def _describe(owner: Fields) -> str:
    group, kind, name = _owner_name(owner)
    return f"{kind} {name} ({group})" if group else f"{kind} {name}"


def _was_made_by(live: Fields, manager: str) -> bool:
    entries = [entry for entry in entries_of(live) if not entry.get("subresource")]
    for entry in entries:
        if is_from_ensure(entry, manager):
            return True
        if entry.get("manager") == manager:
            # Without the mark, a `ctx.create` shows only as the one writer in the object's first second.
            alone = len(entries) == 1 and entry.get("time") == live["metadata"].get("creationTimestamp")
            fields = fields_of(entry)
            if _MARK in fields.get("f:metadata", ()) or (alone and fields.keys() - {"f:metadata"}):
                return True
    return False


def _only_exists(live: Fields, desired: Fields) -> bool:
    """Whether only a name is desired and nobody has set a field, so that there is nothing to take."""
    bare = desired.keys() <= {"apiVersion", "kind", "metadata"}
    bare = bare and desired["metadata"].keys() <= {"name", "namespace"}
    return bare and not any(not entry.get("subresource") for entry in entries_of(live))
