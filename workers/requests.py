"""The HTTP request that carries out a write."""

from typing import Any, NamedTuple

import msgspec

from decklog.api.backend import Target
from decklog.api.controller import Controller
from decklog.api.ownership import creator
from decklog.api.server_defaults import WITHOUT_DEFAULTS
from decklog.data.records import Verb, Write
from decklog.kube.client import JSON, Params, path_of

_CREATING = frozenset({"create", "escalate", "*"})
_FORMS = {
    Verb.CREATE: ("POST", JSON),
    Verb.APPLY: ("PATCH", "application/apply-patch+yaml"),
    Verb.PATCH: ("PATCH", "application/merge-patch+json"),
    Verb.DELETE: ("DELETE", JSON),
}


class Request(NamedTuple):
    method: str
    content_type: str
    path: str
    params: Params
    body: bytes


def is_plain_create(write: Write) -> bool:
    """Whether it is an apply that can only create, and a POST does the same for a third less of the
    API server's time."""
    return (
        write.verb is Verb.APPLY
        and not write.before
        and (write.ref.group, write.ref.kind) in WITHOUT_DEFAULTS
    )


def _creates_by_name(controller: Controller[Any, Any], target: Target) -> bool:
    """RBAC sees no name in a POST, so a right to create only certain names needs the apply."""
    return any(
        rule.names and rule.resource in (target.kind.plural, "*") and _CREATING.intersection(rule.verbs)
        for rule in controller.permissions
    )


def request_for(write: Write, target: Target, body: bytes, controller: Controller[Any, Any]) -> Request:
    verb, manager = write.verb, controller.field_manager
    if is_plain_create(write) and not _creates_by_name(controller, target):
        data = msgspec.json.decode(body)
        del data["metadata"]["resourceVersion"]
        verb, manager, body = Verb.CREATE, creator(manager), msgspec.json.encode(data)
    elif target.as_creator:
        manager = creator(manager)
    path = path_of(
        target.kind, target.namespace, "" if verb is Verb.CREATE else target.name, write.subresource
    )
    # By default the server parses a body twice, for warnings that nobody reads: a fifth of its work.
    params = [] if verb is Verb.DELETE else [("fieldManager", manager), ("fieldValidation", "Ignore")]
    if verb is Verb.APPLY:
        params.append(("force", "true"))
    return Request(*_FORMS[verb], path, params, body)
