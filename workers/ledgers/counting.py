"""Counts what the objects that share some limits use. It asks the API server, since a cache may lag."""

import secrets
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import msgspec

from decklog.api.concurrency import for_each
from decklog.api.webhooks.reserving import Population, ReserveCall
from decklog.data.objects import Item, Key, Kind, Page, digest, parse_page
from decklog.data.redaction import public_item
from decklog.data.secret_annotations import Patterns
from decklog.kube.client import JSON, METADATA_LIST, NAMESPACE, KubeClient, path_of
from decklog.workers.ledgers.sheet import Count, Listed

_PAGE_SIZE = 500
_LISTS_AT_ONCE = 8


class Reach(NamedTuple):
    """Where a count looked."""

    population: Population
    basis: str
    namespaces: frozenset[str]
    """The empty name stands for all."""
    version: str
    """A resourceVersion of the kind, from which a watch shows all that happened after the count."""

    def includes(self, namespace: str) -> bool:
        return bool({"", namespace} & self.namespaces)


class Counter:
    """`watched` are the only namespaces that it may read, if there are any."""

    def __init__(self, kube: KubeClient, watched: Sequence[str], secret_annotations: Patterns) -> None:
        self._kube = kube
        self._watched = watched
        self._shown = secret_annotations

    async def count(self, call: ReserveCall) -> tuple[Count, Reach]:
        """Raises ApiError, and whatever the call's function raises."""
        population, objects, versions = call.population, dict[Key, Listed](), list[str]()

        async def count_in(namespace: str) -> None:
            async for page in self._pages(
                population.kind, namespace, population.labels, population.metadata_only
            ):
                versions.append(page.metadata.resource_version)
                for body in page.bodies(population.kind):
                    item = public_item(population.kind, body, self._shown)
                    objects[item.key] = Listed(item.uid, item.resource_version, call.function(item))

        namespaces = await self._namespaces(population)
        await for_each(namespaces, count_in, at_once=_LISTS_AT_ONCE)
        basis = digest(msgspec.json.encode([population, namespaces]))
        reach = Reach(population, basis, frozenset(namespaces), versions[-1] if versions else "")
        return Count(secrets.token_hex(8), basis, objects), reach

    async def _namespaces(self, population: Population) -> list[str]:
        if not population.kind.namespaced:
            return [""]
        if population.namespace:
            return [population.namespace]
        if not population.namespace_labels:
            return sorted(self._watched) or [""]
        pages = self._pages(NAMESPACE, "", population.namespace_labels, metadata_only=True)
        names = [Item.of(body).name async for page in pages for body in page.bodies(NAMESPACE)]
        return sorted(name for name in names if not self._watched or name in self._watched)

    async def _pages(
        self, kind: Kind, namespace: str, labels: str, metadata_only: bool
    ) -> AsyncIterator[Page]:
        """With no resourceVersion, a list is as new as the API server's storage."""
        path, accept, token = path_of(kind, namespace), METADATA_LIST if metadata_only else JSON, ""
        while True:
            params = ("limit", str(_PAGE_SIZE)), ("labelSelector", labels), ("continue", token)
            yield (page := parse_page(await self._kube.request("GET", path, params, accept=accept)))
            if not (token := page.metadata.token):
                return
