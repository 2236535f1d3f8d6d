"""Checks a model's kind against what a cluster serves, to tell a wrong model from a missing object.

A model's plural is usually a guess, and its scope, version or name may be wrong. The API server answers all
of those with 404, as it does for an object that does not exist.

Each client discovers a group and version once. The remembered answer is trusted only when it says that a
model is right. Otherwise the server is asked again, since CRDs come and go.
"""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec

from decklog.data.builtin import usual_plural
from decklog.data.objects import ApiResource, Kind
from decklog.errors import NOT_SERVED, ApiError, NotFound, Unreachable
from decklog.kube.client import RBAC_ADVICE, KubeClient
from decklog.kube.discovery import resources_of, versions_of

log = logging.getLogger("decklog")

_WRONG_MODEL = "WrongModel"
_NO_SUCH_OBJECT = re.compile(r'\S+ ".*" not found')
_STABLE = re.compile(r"v\d+")


@dataclass
class _Known:
    resources: dict[str, list[ApiResource]] = field(default_factory=dict)
    """By apiVersion, with subresources."""
    kinds: dict[Kind, Kind] = field(default_factory=dict)
    """For each model that was found right, the kind as it is served."""


_known: WeakKeyDictionary[KubeClient, _Known] = WeakKeyDictionary()


def _known_to(client: KubeClient) -> _Known:
    return _known.get(client) or _known.setdefault(client, _Known())


def known_kind(client: KubeClient, kind: Kind) -> Kind | None:
    """What `served_kind` gives, if that takes no request."""
    return _known_to(client).kinds.get(kind)


async def served_kind(client: KubeClient, kind: Kind, *, listing_all: bool = False) -> Kind:
    """The kind to send a request to: the model's, with the plural that the cluster has for it.

    Raises ApiError if the cluster contradicts the model. A kind that discovery does not tell of is left
    as it is, for the request to find out. `listing_all` is for a list that names no namespace, which is
    the same request for both scopes.
    """
    if (served := known_kind(client, kind)) is not None:
        return served
    known, found = _known_to(client), None
    with suppress(ApiError):
        found = _match(known.resources.get(kind.api_version, []), kind, listing_all)
    # Reconciles that come here together each ask. Behind a lock, each would wait out the others' timeouts.
    found = found or _match(await _ask_if_told(client, kind), kind, listing_all)
    if found is None:
        return kind
    if found.kind.plural != kind.plural and kind not in known.kinds:
        log.warning("%s", _plural_advice(kind, found.kind))
    if found.kind.namespaced == kind.namespaced:
        known.kinds[kind] = found.kind
    return found.kind


async def watchable_resource(client: KubeClient, kind: Kind) -> ApiResource | None:
    """What the cluster serves for a cached kind at this moment, or None if its CRD is not installed.

    Raises ApiError if the model is wrong, since waiting would not mend that.
    """
    if (found := _match(await _ask(client, kind), kind, listing_all=False)) is not None:
        if found.kind.kind != kind.kind:
            raise _wrong_model(kind, found.kind)
        return found
    versions = await _other_versions(client, kind)
    # Kubernetes' own APIs are alpha and beta for some releases, which a controller may have to run on.
    unripe = kind.group.endswith(".k8s.io") and not any(map(_STABLE.fullmatch, versions))
    if versions and not (unripe and _STABLE.fullmatch(kind.version)):
        raise ApiError(_not_served(kind, versions), 400, _WRONG_MODEL)
    return None


async def explain_refusal(client: KubeClient, kind: Kind, error: ApiError, subresource: str = "") -> ApiError:
    """What to raise for a refused request about the model's kind. A plain NotFound is about the object."""
    asked = _known_to(client).kinds.get(kind, kind)
    # For a subresource that a CRD lacks, the server says that the object was not found.
    if not isinstance(error, NotFound) or (_NO_SUCH_OBJECT.fullmatch(str(error)) and not subresource):
        return with_plural_advice(kind, asked, error)
    try:
        resources = await _ask(client, kind)
        if (found := _match(resources, kind, listing_all=False)) is None:
            return NotFound(_not_served(kind, await _other_versions(client, kind)), 404, NOT_SERVED)
    except ApiError as failure:
        if failure.reason == _WRONG_MODEL:
            return failure
        return NotFound(f"{error}, and discovery cannot tell what is missing: {failure}", 404, NOT_SERVED)
    if subresource and all(each.kind.plural != f"{found.kind.plural}/{subresource}" for each in resources):
        return ApiError(
            f"{found.kind} {kind.version} has no {subresource} subresource: add it to `subresources` in "
            f"the CRD, or write the {subresource} with ctx.patch",
            400,
            _WRONG_MODEL,
        )
    if found.kind.plural != asked.plural or error.reason != "NotFound":
        return NotFound(f"the cluster did not serve {asked} just now ({error}): try again", 404, NOT_SERVED)
    return error


def with_plural_advice(kind: Kind, served: Kind, error: ApiError) -> ApiError:
    """RBAC that was printed from a wrong plural grants nothing, however often it is applied."""
    if served.plural == kind.plural or RBAC_ADVICE not in str(error):
        return error
    message = str(error).replace(RBAC_ADVICE, f": {_plural_advice(kind, served)}")
    return ApiError(message, error.code, error.reason)


async def _ask(client: KubeClient, kind: Kind) -> list[ApiResource]:
    try:
        resources = await resources_of(client, kind.group, kind.version, subresources=True)
    except msgspec.DecodeError:
        raise ApiError(f"discovery of {kind.api_version} is malformed: check the kubeconfig", 502) from None
    known = _known_to(client)
    if known.resources.get(kind.api_version) != resources:
        known.resources[kind.api_version] = resources
        known.kinds = {k: served for k, served in known.kinds.items() if k.api_version != kind.api_version}
    return resources


async def _ask_if_told(client: KubeClient, kind: Kind) -> list[ApiResource]:
    """A server that refuses discovery may still serve the request. One that is silent would be again."""
    try:
        return await _ask(client, kind)
    except Unreachable:
        raise
    except ApiError:
        return []


def _match(resources: list[ApiResource], kind: Kind, listing_all: bool) -> ApiResource | None:
    """The resource that the model stands for. A plural that its author gave is never replaced."""
    whole = [found for found in resources if "/" not in found.kind.plural]
    by_plural = next((found for found in whole if found.kind.plural == kind.plural), None)
    by_name = next((found for found in whole if found.kind.kind.lower() == kind.kind.lower()), None)
    guessed = kind.plural == usual_plural(kind.group, kind.kind)
    found = (by_name or by_plural) if guessed else (by_plural or by_name)
    if found is None:
        return None
    served = found.kind
    # Code that knows only a resource's plural can list it by giving that as the kind.
    named = served.kind == kind.kind or kind.kind == kind.plural
    scoped = served.namespaced == kind.namespaced or (listing_all and kind.namespaced)
    if not (named and scoped and (guessed or served.plural == kind.plural)):
        raise _wrong_model(kind, served)
    return found


async def _other_versions(client: KubeClient, kind: Kind) -> list[str]:
    """The versions other than the model's at which the cluster serves the kind."""
    serving = []
    with suppress(msgspec.DecodeError):
        for version in await versions_of(client, kind.group):
            if version != kind.version:
                resources = await _ask_if_told(client, msgspec.structs.replace(kind, version=version))
                if any(
                    found.kind.plural == kind.plural or found.kind.kind == kind.kind for found in resources
                ):
                    serving.append(version)
    return serving


def _wrong_model(kind: Kind, served: Kind) -> ApiError:
    scope = "namespaced" if served.namespaced else "cluster-scoped"
    corrections = ", ".join(
        f"{option}={msgspec.json.encode(right).decode() if isinstance(right, str) else right}"
        for option in ("kind", "plural", "namespaced")
        if (right := getattr(served, option)) != getattr(kind, option)
    )
    message = f"{served} is the {scope} kind {served.kind}: correct the model with {corrections}"
    return ApiError(message, 400, _WRONG_MODEL)


def _not_served(kind: Kind, versions: list[str]) -> str:
    if versions:
        return (
            f"the cluster serves {kind} at {' and '.join(versions)}, not at {kind.version}: "
            "correct the version in the model"
        )
    return f"the cluster does not serve {kind.api_version} {kind.kind}: install its CRD, or correct the model"


def _plural_advice(kind: Kind, served: Kind) -> str:
    return (
        f"the plural of {kind.kind} is {served.plural}, but its RBAC is printed for {kind.plural}: "
        f'give the model plural="{served.plural}", and apply `decklog manifests` again'
    )
