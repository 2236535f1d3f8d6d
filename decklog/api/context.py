"""The context: a reconciler's only contact with the world.

Every call goes through the reconcile's `Journal`, which records it and hands it to a back end. So this code
is the same whether the reconcile is live, in shadow mode or being replayed. The calls that also work on a
remote cluster are inherited from `Client`.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, Generic, TypeVar, TypeVarTuple, cast, get_type_hints, overload

import msgspec

from decklog.api.client import Client
from decklog.api.concurrency import results_of
from decklog.api.declaring.declarations import Declarations, cached_kind, check_get, check_list
from decklog.api.declaring.metrics import Counter, Gauge, Measurements, Metric
from decklog.api.declaring.scope import namespace_of, require_in_scope
from decklog.api.declaring.settings import S
from decklog.api.declaring.watches import children_of, select
from decklog.api.desired import desired_of, require_ownable
from decklog.api.listing import read_list
from decklog.api.status import (
    Condition,
    StatusValue,
    merge_conditions,
    merge_raw_conditions,
    status_fields,
    status_in,
    status_patch,
)
from decklog.data.filters import STRANGER
from decklog.data.objects import Item, Key, Kind
from decklog.data.streams.quota import QuotaSync
from decklog.data.streams.records import Trigger, TriggerType, Verb
from decklog.data.table import Index
from decklog.engine.absences import Absences
from decklog.engine.backend import Call, Remote, Target
from decklog.engine.emitting import next_event
from decklog.engine.ensuring import Ensuring
from decklog.engine.journal import Journal
from decklog.errors import ApiError, DecklogError
from decklog.models.annotation_access import without_unread_data
from decklog.models.resource import R, Resource, T, from_json, to_data
from decklog.models.secret import SecretValue

Args = TypeVarTuple("Args")
M = TypeVar("M", bound=Metric)
Objects = TypeVar("Objects", bound=Resource | list[Any] | tuple[Resource, ...])

_ENSURES_AT_ONCE = 16  # Each request takes a connection, and every running reconcile may ask for as many.
_UNWATCHED_RECHECK = timedelta(minutes=1)


class Context(Client, Generic[S]):
    """Reads, writes, the clock and the settings of one reconcile. All of it is recorded.

    A reconciler that uses nothing else can be replayed exactly. Where a namespace is left out, it is
    the primary object's.
    """

    def __init__(
        self,
        journal: Journal,
        controller: Declarations,
        settings: S,
        *,
        id: str,
        key: Key,
        triggers: Sequence[Trigger],
        started: float,
    ) -> None:
        super().__init__(journal)
        journal.secret_annotations, journal.settings = controller.secret_annotations, settings
        self.id = id
        """What `decklog show` and `decklog replay` call this reconcile."""
        self.key = key
        """The primary object's namespace and name."""
        self.settings = settings
        """The controller's settings, as read from the environment when the worker started."""
        self.triggers = triggers
        """Why the key was queued, oldest first."""
        self.measurements = Measurements()
        self.requeue_after: float | None = None
        self.quota: QuotaSync | None = None
        self._controller = controller
        self._started = started
        self._primary: Resource | None = None

    @cached_property
    def now(self) -> datetime:
        """When the reconcile started, in UTC. It does not move during the reconcile."""
        return datetime.fromtimestamp(self._started, UTC)

    @cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A standard logger whose lines name the controller, key and reconcile."""
        names = {"controller": self._controller.name, "key": str(self.key), "id": self.id}
        return logging.LoggerAdapter(logging.getLogger(f"decklog.controller.{self._controller.name}"), names)

    def elapsed(self) -> float:
        """Seconds since the reconcile started."""
        return self._journal.elapsed()

    def only(self, *tags: str) -> bool:
        """Whether nothing woke this reconcile but watches with these tags, so that a cheaper one will do."""
        return bool(self.triggers) and all(trigger.tag in tags for trigger in self.triggers)

    def requeue(self, when: timedelta | datetime) -> None:
        """Run this key again after a delay, or at a time. The earliest request wins.

        Each reconcile must ask anew: the next one cancels the timer, unless it is a cheaper one by tag.
        """
        delay = max((when - self.now if isinstance(when, datetime) else when).total_seconds(), 0.0)
        self.requeue_after = delay if self.requeue_after is None else min(delay, self.requeue_after)

    def get(self, model: type[R], name: str, namespace: str = "") -> R | None:
        """An object from the cache, which already shows this key's own writes; None if there is none.

        Raises ApiError for a namespace that is not watched, of which the cache knows nothing, and for an
        object that exists but that a selector, or `owns` alone, keeps out of the cache. Under a selector that
        is found out only before the next write, so the first reconcile to ask ends in a conflict instead.
        """
        kind = self._declared(model)
        key = Key(self._namespace(kind, namespace), name)
        require_in_scope(self._controller, kind, key.namespace, self.key.namespace)
        check_get(self._controller, kind, key)
        item = self._journal.get(kind, key)
        if item is None and name and (feed := self._controller.filters[kind]).can_be_crossed:
            self._absences.assume(kind, key, feed)
        return self._decode(model, item) if item else None

    def list(
        self,
        model: type[R],
        *,
        namespace: str = "",
        labels: Mapping[str, str] | None = None,
        owner: Resource | None = None,
        index: tuple[Index, str] | None = None,
        skip_invalid: bool = False,
    ) -> list[R]:
        """The cached objects that meet every condition, by namespace and name.

        No namespace means all that are watched, and one that is not watched raises ApiError. An object
        that does not fit the model raises InvalidObject, since a list without it could pass for proof
        that it is gone. With `skip_invalid` it is left out.

        Of a kind with a selector it lists those that are selected, and `labels` must meet that selector.

        `owner` matches by kind, name and uid. Without a uid, it also finds a deleted namesake's children.
        """
        kind = self._declared(model)
        check_list(self._controller, kind, namespace, labels, owner)
        selection = select(namespace if kind.namespaced else "", labels, owner, index)
        require_in_scope(self._controller, kind, namespace_of(selection), self.key.namespace)
        objects = read_list(
            self._journal,
            self._versions,
            model,
            selection,
            controller=self._controller.name,
            decode_one=self._decode,
            skip_invalid=skip_invalid,
        )
        return children_of(owner, objects)

    async def refresh(self, model: type[Resource], /, *more: type[Resource]) -> None:
        """Wait until the cache of these kinds is as new as the API server was when this key was last woken.

        One kind's watch can lag behind another's. Call this before a step that is hard to undo and rests
        on something being absent, and then `get` or `list` again. Any trigger counts as a waking: a timer,
        a retry, and one that has arrived during this reconcile.

        The API server is asked what the cache lacks, once for all the reconciles that were woken before. This
        waits until that has arrived, up to the controller's `timeout`.
        """
        await self._journal.refresh({self._declared(each) for each in (model, *more)})

    async def ensure(
        self,
        obj: Objects,
        *,
        owned: bool = True,
        adopt: bool = False,
        exact: Sequence[str] = (),
        keep: Sequence[str] = (),
        initial: Sequence[str] = (),
        verbatim: Sequence[str] = (),
    ) -> Objects:
        """Make the object exist as given, and return it. Nothing is written when it already does.

        Given a list or a tuple of objects, it sends their requests side by side and returns the same shape.
        The options hold for each. One that fails does not stop the others; the first error is then raised.

        Unless `owned` is false, the primary object becomes its controller. An object that exists is changed
        only if this controller made it, it names the primary object as an owner, or `adopt` is true.
        Otherwise it is left alone and NotOwned is raised, as it is when another object controls it.

        Fields that an earlier `ensure` set and this one leaves out are removed, and so is a dict's key
        whose value is None, whoever set it. Other fields that others set stay, except under the paths in
        `exact`; those in `keep` stay even there. The paths in `initial` are set only at creation, and in
        a Secret's data also when their key is missing. Those in `verbatim` hold free-form data, such as Helm
        values: exact, and None in them is JSON's null.

            spec.replicas                               fields, joined by dots
            metadata.annotations[example.com/note]      a key that has dots in it
            metadata.annotations[example.com/used-*]    every key with this prefix
            webhooks[*].clientConfig.caBundle           a field of every entry of a list
            spec.containers[main].env                   a field of the entry with this name
            spec.tolerations[key=gpu], spec.args[0]     the entries with this value; the one at this place

        What the server makes of the object, by its defaults or a webhook, is no difference. A field that an
        edit has put in the place of ours goes, if the server refuses both. Kubernetes replaces an atomic list
        or map whole, so a write keeps only what `keep` names in one. An unknown or immutable field raises
        ApiError.
        """
        paths = {"exact": exact, "keep": keep, "initial": initial, "verbatim": verbatim}
        if not isinstance(obj, list | tuple):
            return self._decode(type(obj), await self._ensuring(obj, owned, adopt, paths).run())
        wanted = [self._ensuring(each, owned, adopt, paths) for each in obj]
        latest = {each.ref: each for each in wanted}
        if twice := next((each.ref for each in wanted if latest[each.ref] is not each), None):
            raise DecklogError(f"ensure was given {twice} twice: make one object of the two")
        items = await results_of([each.run for each in wanted], at_once=_ENSURES_AT_ONCE)
        found = [self._decode(type(each), item) for each, item in zip(obj, items, strict=True)]
        return cast(Objects, tuple(found) if isinstance(obj, tuple) else found)

    async def set_status(
        self, obj: R, /, *conditions: Condition, force: bool = False, **fields: StatusValue
    ) -> R:
        """Set these entries of `status.conditions` and these status fields, unless they already hold.

        A dict or list replaces the field, a model sets the fields that it declares, and None removes the
        field. Everything else in the status stays. `force` is as for `patch`: it suits a status that no
        other controller writes, and that must not be lost when the spec is edited during the reconcile.

        mypy checks the fields against the status model, with `plugins = ["decklog.mypy"]` in its settings.
        """
        item = self._whole(obj, "the status")
        current = status_in(item.body)
        wanted = status_fields(type(obj), fields)
        if conditions:
            wanted["conditions"] = merge_raw_conditions(current.get("conditions") or [], conditions, self.now)
        if not (changes := status_patch(current, wanted)):
            return self._decode(type(obj), item)
        return await self._patch(obj, {"status": changes}, force=force, subresource="status")

    def conditions(self, existing: Iterable[Condition], *new: Condition) -> Sequence[Condition]:
        """Merge conditions that live somewhere other than `status.conditions`, as `set_status` would."""
        return merge_conditions(existing, new, self.now)

    async def emit(self, obj: Resource, reason: str, message: str, *, warning: bool = False) -> None:
        """Create an Event about the object, or count a repeat of the same one. A failure is only recorded.

        The controller needs `controller.allow(Event, "create", "patch")`.
        """
        source = self._controller.name
        target, event = await next_event(self._journal, obj, reason, message, warning, source, self.now)
        with suppress(ApiError):
            await self._send(Verb.APPLY, target, event, None)

    def remote(self, kubeconfig: SecretValue, name: str) -> Client:
        """A client for another cluster, which history calls `name`.

        The kubeconfig must hold its credentials inline; otherwise each call raises UnusableKubeconfig.
        """
        return Client(self._journal, Remote(name, kubeconfig))

    @overload
    async def effect(self, function: Callable[[*Args], Awaitable[T]], /, *args: *Args) -> T: ...
    @overload
    async def effect(self, function: Callable[[*Args], T], /, *args: *Args) -> T: ...
    async def effect(self, function: Callable[[*Args], Any], /, *args: *Args) -> Any:
        """Call a function that changes something outside Kubernetes, at least once.

        Its arguments and result must fit JSON; the result is rebuilt from its return annotation. It is
        recorded like a write, and neither replay nor shadow mode runs it. A plain function runs in a
        thread. Whatever it raises comes back as EffectError.
        """
        return from_json(_result_type(function), await self._journal.effect(_call(function, args)))

    @overload
    async def observe(self, function: Callable[[*Args], Awaitable[T]], /, *args: *Args) -> T: ...
    @overload
    async def observe(self, function: Callable[[*Args], T], /, *args: *Args) -> T: ...
    async def observe(self, function: Callable[[*Args], Any], /, *args: *Args) -> Any:
        """Like `effect`, for a function that only looks. It is recorded as a read; shadow mode runs it."""
        return from_json(_result_type(function), await self._journal.observe(_call(function, args)))

    def measure(self, gauge: Gauge, value: float, /, **labels: str) -> None:
        """Set a series of a gauge. Those that a reconcile sets replace all that its key had in that gauge."""
        self.measurements.gauges.setdefault(self._own(gauge), {})[gauge.label_values(labels)] = float(value)

    def clear(self, *gauges: Gauge) -> None:
        """Remove this key's series from the gauges."""
        self.measurements.gauges.update({self._own(gauge): {} for gauge in gauges})

    def count(self, counter: Counter, amount: float = 1, /, **labels: str) -> None:
        """Add to a series of one of the controller's counters."""
        self.measurements.counts.append((self._own(counter), counter.label_values(labels), float(amount)))

    def report(self, quota: QuotaSync) -> None:
        """Have the recorder keep this state for `decklog quota`. It goes when the primary object does."""
        self.quota = from_json(QuotaSync, msgspec.json.encode(quota))  # As the recorder will check it.

    def _begin(self) -> Resource | None:
        controller = self._controller
        try:
            item = self._journal.get(controller.kind, self.key)
        except ApiError as error:
            if error.reason != STRANGER:
                raise
            return None
        if item is not None and controller.is_primary(item):
            self._primary = self._decode(controller.primary, item)
        return self._primary

    @cached_property
    def _absences(self) -> Absences:
        return Absences(self._journal)

    async def _fetch(self, kind: Kind, namespace: str, name: str) -> Item | None:
        if self._journal.before_change is not None:
            self._absences.withdraw(kind, Key(self._namespace(kind, namespace), name))
        return await super()._fetch(kind, namespace, name)

    @cached_property
    def _as_owner(self) -> dict[str, Any]:
        assert self._primary is not None
        owner: dict[str, Any] = to_data(self._primary.as_owner())
        return owner

    def _namespace(self, kind: Kind, namespace: str) -> str:
        return super()._namespace(kind, namespace or self.key.namespace)

    def _declared(self, model: type[Resource]) -> Kind:
        return cached_kind(self._controller, model)

    def _own(self, metric: M) -> M:
        if metric not in self._controller.metrics:
            raise DecklogError(
                f"metric {metric.name} is not one of controller {self._controller.name}: "
                "declare it with that controller's .gauge or .counter"
            )
        return metric

    def _ensuring(self, obj: Resource, owned: bool, adopt: bool, paths: dict[str, Sequence[str]]) -> Ensuring:
        """Check one object of an `ensure` and turn it into JSON. The result's `run` does the rest."""
        kind = self._declared(type(obj))
        if not obj.metadata.name:
            raise DecklogError(f"ensure needs the {kind.kind}'s name: use ctx.create for generateName")
        target = self._target(kind, obj.metadata.namespace, obj.metadata.name)
        if owned:
            require_ownable(target, self._controller.kind, self.key)
        desired = desired_of(obj, target, paths, owner=self._as_owner if owned else None)
        require_in_scope(self._controller, kind, target.namespace, self.key.namespace)
        look_first = self._controller.filters[kind].has_selector and self._prepare_for_selector(
            target, desired.fields, owned
        )
        return Ensuring(
            self._journal,
            self._send,
            lambda: self.log,
            target,
            desired,
            manager=self._controller.field_manager,
            primary=self._as_owner,
            adopt=adopt,
            look_first=look_first,
        )

    def _prepare_for_selector(self, target: Target, desired: dict[str, Any], owned: bool) -> bool:
        """Returns whether `ensure` should ask the server for an object that the cache lacks.

        A new primary object's children are just created. If one exists after all, the retry will ask.
        """
        self._absences.withdraw(target.kind, target.ref.key)
        selector = self._controller.filters[target.kind]
        if selector.selects(target.kind, msgspec.json.encode(desired)):
            return any(trigger.type is not TriggerType.ADDED for trigger in self.triggers)
        if owned and target.kind in self._controller.owned:
            self.requeue(_UNWATCHED_RECHECK)
            if all(each.type is not TriggerType.TIMER for each in self.triggers):
                message = (
                    "%s may be outside the selector (%s), so it is checked each minute in place of a watch"
                )
                self.log.warning(message, target.ref, selector)
        return True


def _call(function: Callable[..., Any], args: tuple[Any, ...]) -> Call:
    recorded = to_data(without_unread_data(args))
    return Call(function, args, msgspec.json.encode(recorded, order="deterministic"))


def _result_type(function: Callable[..., Any]) -> Any:
    return get_type_hints(function).get("return", Any)
