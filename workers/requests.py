"""The HTTP request that carries out a write."""

from typing import NamedTuple

import msgspec

from decklog.api.backend import Target
from decklog.api.ownership import creator
from decklog.api.server_defaults import WITHOUT_DEFAULTS
from decklog.data.records import Verb, Write
from decklog.kube.client import JSON, Params, path_of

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


def request_for(write: Write, target: Target, body: bytes, manager: str) -> Request:
    verb = write.verb
    if is_plain_create(write):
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
