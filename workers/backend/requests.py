"""The HTTP request that carries out a write."""

import re
from typing import NamedTuple

import msgspec

from decklog.apply.ownership import makers_mark
from decklog.apply.patches import replacing_operations
from decklog.data.managed_fields import ensuring_manager
from decklog.data.streams.records import Verb
from decklog.engine.backend import Target
from decklog.errors import ApiError, api_error
from decklog.kube.client import JSON, path_of

_FORMS = {
    Verb.CREATE: ("POST", JSON),
    Verb.APPLY: ("PATCH", "application/apply-patch+yaml"),
    Verb.PATCH: ("PATCH", "application/merge-patch+json"),
    Verb.DELETE: ("DELETE", JSON),
}
_UNKNOWN_FIELDS = re.compile(r'strict decoding error: ((?:unknown|duplicate) field "[^"]*"(?:, )?)+$')


class Request(NamedTuple):
    method: str
    content_type: str
    path: str
    params: list[tuple[str, str]]
    body: bytes


def request_for(verb: Verb, target: Target, subresource: str, body: bytes, manager: str) -> Request:
    method, content_type = _FORMS[verb]
    if target.desired is not None:
        manager = ensuring_manager(manager)
    if verb is Verb.CREATE:
        data = msgspec.json.decode(body)
        data["metadata"]["managedFields"] = makers_mark(manager, target.kind.api_version)
        body = msgspec.json.encode(data)
    elif target.whole_fields:
        content_type = "application/json-patch+json"
        body = msgspec.json.encode(replacing_operations(msgspec.json.decode(body)))
    path = path_of(target.kind, target.namespace, "" if verb is Verb.CREATE else target.name, subresource)
    # By default the server drops a field that it does not know, with only a warning.
    params = [] if verb is Verb.DELETE else [("fieldManager", manager), ("fieldValidation", "Strict")]
    if verb is Verb.APPLY:
        params.append(("force", "true"))
    return Request(method, content_type, path, params, body)


def naming_unknown_fields(error: ApiError, target: Target) -> ApiError:
    """The server names an unknown field only after quoting the whole object, where it would be cut off."""
    if (found := _UNKNOWN_FIELDS.search(str(error))) is None:
        return error
    message = f"{target.ref} was refused ({found[0]}): check the spelling with `kubectl explain`"
    return api_error(message, error.code, error.reason)
