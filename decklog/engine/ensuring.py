"""Carries out one `Context.ensure`.

It reads the object from the cache. If there is none, it creates it. Otherwise it checks that the object is
the controller's and lets `decklog.apply.converging` decide what to send, for which it plays the `Server`.
Every request goes through the journal, and from there to the back end.

Where a filter keeps the object, or all but its metadata, out of the cache, it is read from the API server.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from decklog.apply.converging import converge, note_creation
from decklog.apply.differences import Values, name_of
from decklog.apply.options import as_tuple, parse_paths
from decklog.apply.ownership import refuse_foreign, with_other_primary
from decklog.apply.plan import Patch, PlanInput, creation, without_initial
from decklog.data.filters import STRANGER, is_metadata_only
from decklog.data.objects import Item, Key
from decklog.data.redaction import public_item
from decklog.data.streams.records import Verb
from decklog.data.streams.settlements import Settlement
from decklog.engine.backend import Desired, Target
from decklog.engine.desired_secret import DesiredSecret, with_annotations
from decklog.engine.initial_keys import initial_where_present
from decklog.engine.journal import Journal
from decklog.errors import ApiError

Fields = dict[str, Any]
Send = Callable[[Verb, Target, Fields, Item | None], Awaitable[Item]]

_RBAC = "rbac.authorization.k8s.io"
_TRIAL_SUFFIX = "-dry0run"
_TRIAL_STEM = 40  # With the suffix, short enough for every kind.


class Ensuring:
    """One object's `ensure`, which `run` carries out. The other public methods are those of `Server`.

    `send` is `Client._send`, which hands a write to the journal. `primary` is the primary object's owner
    reference. With `look_first`, an object that the cache lacks may exist outside a selector, so the API
    server is asked before it is created.
    """

    def __init__(
        self,
        journal: Journal,
        send: Send,
        log: Callable[[], logging.LoggerAdapter[logging.Logger]],
        target: Target,
        desired: Desired,
        *,
        manager: str,
        primary: Fields,
        adopt: bool,
        look_first: bool = False,
    ) -> None:
        self.ref = target.ref
        self._journal = journal
        self._send = send
        self._log = log
        self._target = msgspec.structs.replace(target, desired=desired)
        self._fields, self._options = desired
        if target.kind.group == _RBAC and self._fields.get("aggregationRule"):
            # Kubernetes writes the rules of such a ClusterRole, and each reset would revoke them all.
            self._options = {
                **self._options,
                "initial": [*as_tuple(self._options.get("initial", ())), "rules"],
            }
        self._manager = manager
        self._primary = primary
        self._adopt = adopt
        self._look_first = look_first
        self._item: Item
        self._created: list[Values | None] = []  # The answer of `from_nothing`, once it has been asked for.

    async def run(self) -> Item:
        """Read the object, then `_create` or `_update` it. Returns the object as it is afterwards."""
        kind = self._target.kind
        try:
            found = self._journal.get(kind, Key(self.ref.namespace, self.ref.name))
        except ApiError as error:
            if error.reason != STRANGER:
                raise
            found, self._look_first = None, True
        if kind.is_secret:
            return await self._run_for_secret(found)
        if is_metadata_only(found.body) if found else self._look_first:
            found = await self._journal.fetch(self._target)
        if found is None:
            await self._create()
        else:
            self._item = found
            await self._update(self._read(found.body))
        return self._item

    async def patch(self, patch: Patch) -> Values:
        self._item = await self._send(Verb.PATCH, *self._request(patch), self._item)
        return Values(self._read(self._item.body))

    async def try_patch(self, patch: Patch) -> Values:
        return Values(self._read(await self._journal.dry_run(Verb.PATCH, *self._request(patch))))

    async def from_nothing(self) -> Values | None:
        if not self._created:
            self._created.append(await self._try_create())
        return self._created[0]

    async def recall(self) -> Settlement | None:
        return await self._journal.recall(self.ref, self._item.uid)

    async def desire_is_unchanged(self) -> bool:
        known = await self._journal.recall(self.ref, self._item.uid, whole=True)
        return known is not None and known.desired == self._desired_digest()

    def remember(self, settlement: Settlement) -> None:
        settlement = msgspec.structs.replace(settlement, desired=self._desired_digest())
        self._journal.backend.remember(self._item.uid, settlement)

    async def note_refusal(self) -> None:
        if (known := await self._journal.recall(self.ref, self._item.uid, whole=True)) is not None:
            self._journal.backend.remember(self._item.uid, msgspec.structs.replace(known, ask_first=True))

    def warn(self, message: str) -> None:
        self._log().warning("%s", message)

    async def _run_for_secret(self, cached: Item | None) -> Item:
        """The cache has no values, so each version of a Secret is read live once and then remembered."""
        secret = DesiredSecret(self._journal, self.ref, self._fields, self._options)
        self._fields, self._options = secret.desired, secret.paths
        fingerprint = await secret.fingerprint()
        if cached and self._journal.is_settled(self.ref, cached, fingerprint):
            return cached
        if (cached or self._look_first) and (fetched := await self._journal.fetch(self._target)):
            self._item = fetched
            live = await secret.compare_with(fetched)
            self._options = initial_where_present(self._options, live)
            await self._update(live)
        else:
            await self._create()
        item = public_item(self._target.kind, self._item.body, self._journal.secret_annotations.recorded)
        self._journal.backend.settle(item, fingerprint)
        return item

    async def _create(self) -> None:
        """If the cache was behind and the object exists, this meets a conflict and the key is retried."""
        self._item = await self._send(Verb.CREATE, self._target, self._creation(), None)
        note_creation(self, self._comparison(self._read(self._item.body)))

    async def _update(self, live: Fields) -> None:
        """Refuse someone else's object. Otherwise `converge` compares, and calls `patch` if it must."""
        refuse_foreign(
            self.ref,
            live,
            self._fields,
            primary=self._primary,
            manager=self._manager,
            adopt=self._adopt,
            just_created=self._was_just_created,
        )
        self._fields = with_other_primary(self._fields, live, self._primary)
        await converge(self, self._comparison(live))

    def _was_just_created(self) -> bool:
        """Whether this reconcile created it. In shadow mode and replay, no managedFields would show that."""
        return any(w.verb is Verb.CREATE and w.ref == self.ref and w.after for w in self._journal.writes)

    async def _try_create(self) -> Values | None:
        """What a creation would give, by a dry run. The object exists, so that uses another name."""
        name, data = self.ref.name, self._creation()
        trial = name[:_TRIAL_STEM].rstrip(".-") + _TRIAL_SUFFIX
        data["metadata"] = data["metadata"] | {"name": trial}
        try:
            answer = await self._journal.dry_run(Verb.CREATE, self._target, data)
        except ApiError as error:
            if 400 <= error.code < 500 or error.code == 501:
                return None
            raise
        return Values(self._read(answer.replace(_escaped(trial), _escaped(name))))

    def _desired_digest(self) -> str:
        """Tells whether the desired object has changed since its settlement was made.

        It leaves out initial values, which may be new each time. A Secret has none, since its values could
        be guessed from it.
        """
        if self._target.kind.is_secret:
            return ""
        if self._options.get("initial"):
            return name_of(without_initial(self._fields, parse_paths(**self._options)))
        return name_of(self._fields)

    def _creation(self) -> Fields:
        return creation(self._fields, parse_paths(**self._options))

    def _comparison(self, live: Fields) -> PlanInput:
        return PlanInput(self._fields, live, self._manager, parse_paths(**self._options))

    def _request(self, patch: Patch) -> tuple[Target, Fields]:
        """The patch, with the uid and resourceVersion of the compared version as its precondition."""
        version = {"uid": self._item.uid, "resourceVersion": self._item.resource_version}
        data = patch.fields | {"metadata": patch.fields.get("metadata", {}) | version}
        return msgspec.structs.replace(self._target, whole_fields=patch.whole), data

    def _read(self, body: bytes) -> Fields:
        obj: Fields = msgspec.json.decode(body)
        return with_annotations(obj) if self._target.kind.is_secret else obj


def _escaped(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]
