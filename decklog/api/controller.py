"""What a controller declares: its kinds, triggers, permissions, metrics and reconciler."""

import functools
import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Generic, overload

from typing_extensions import TypeVar

from decklog.api.context import Context
from decklog.api.declaring.code_version import code_version, declaring_namespace
from decklog.api.declaring.filtering import Selector, check_metadata_paths, declared_filter
from decklog.api.declaring.metrics import Counter, Gauge
from decklog.api.declaring.scope import Scope, confined, is_scoped
from decklog.api.declaring.settings import NoSettings, S, load_settings
from decklog.api.declaring.sources import Source
from decklog.api.declaring.watches import EVERY, Every, Keys, View, Watch
from decklog.api.sync import SyncContext
from decklog.api.webhooks.declaring import WebhookDeclarations
from decklog.apply.options import as_tuple
from decklog.data.filters import Filter
from decklog.data.objects import Item, Key, Kind
from decklog.data.secret_annotations import checked
from decklog.data.table import Index, Refusal, owner_names
from decklog.errors import DecklogError
from decklog.models.annotation_access import AnnotationAccess, NeverShown
from decklog.models.path_checks import check_watched_path
from decklog.models.resource import R, Resource, kind_of

P = TypeVar("P", bound=Resource)
F = TypeVar("F", bound=Callable[..., Any])
G = TypeVar("G", bound=Callable[[Any], AsyncIterator[Key | Every]])

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,53}[a-z0-9])?")
_VERSION_CHARACTERS = 100
READ_VERBS = ("get", "list", "watch")


@dataclass(frozen=True)
class Permission:
    """An RBAC rule. `namespace` takes the settings, and confines the rule to the namespace it returns."""

    group: str
    resource: str
    verbs: tuple[str, ...]
    names: tuple[str, ...] = ()
    namespace: Callable[[Any], str] | None = None
    namespaced: bool = False
    """Whether the resource is known to live in namespaces."""


class Controller(WebhookDeclarations[S], Generic[P, S]):
    """A reconciler for one primary kind, and everything that should make it run.

    Any change to a primary object runs it, unless `on` or `when` narrow that as for `watches`.
    A change that a reconcile makes itself does not run the same key again.

    `labels`, `fields` and `metadata_only` are as for `reads`, and only the objects that they select are
    reconciled. One that leaves the selector keeps its children and the controller's finalizer. If it is
    deleted with that finalizer on it, it is reconciled until the finalizer is gone.

    With `scope="namespace"`, workers share out the namespaces and each caches only its share. A reconcile
    then reads from the cache only its own namespace and cluster-scoped kinds, a change wakes only keys in
    the changed object's namespace, and anything else raises DecklogError.

    `verbs` are the controller's rights on the primary kind, beyond reading it and patching its status.
    Each worker runs up to `concurrency` reconciles at a time, each for at most `timeout`. A failed key is
    retried after a delay that doubles up to `max_backoff`.

    Of a Secret's annotations it can use only `secret_annotations`: names, or prefixes such as
    `example.com/*`. History has their values. Asking for any other raises DecklogError.

    Each record names the `version` that ran. By default that is a hash of your source files that the
    controller imports. Give one, such as a release number, if it also depends on libraries or data files.
    """

    primary: type[P]

    def __init__(
        self,
        name: str,
        primary: type[P],
        *,
        owns: Sequence[type[Resource]] = (),
        scope: Scope = "cluster",
        settings: type[S] = NoSettings,  # type: ignore[assignment]
        on: Sequence[str] = (),
        when: Callable[[P, P], bool] | None = None,
        labels: Selector = "",
        fields: Selector = "",
        metadata_only: bool = False,
        verbs: Sequence[str] = ("patch",),
        secret_annotations: Sequence[str] = (),
        concurrency: int | Callable[[S], int] = 64,
        timeout: timedelta = timedelta(minutes=2),
        max_backoff: timedelta = timedelta(minutes=5),
        version: str = "",
    ) -> None:
        if not _NAME.fullmatch(name):
            raise DecklogError(
                f"{name!r} cannot name a controller: use up to 55 of a-z, 0-9 and inner dashes"
            )
        if not (isinstance(version, str) and version.isprintable() and len(version) <= _VERSION_CHARACTERS):
            raise DecklogError(
                f"the version of {name} must be one line of text, of up to {_VERSION_CHARACTERS} characters"
            )
        super().__init__(name, primary)
        self.scoped = is_scoped(name, self.kind, scope)
        self._given_version = version
        self._declared_in = declaring_namespace()
        patterns = checked(as_tuple(secret_annotations))
        self.secret_annotations = AnnotationAccess(patterns, patterns)
        self.settings = settings
        self.timeout = timeout
        self.max_backoff = max_backoff
        self.loaded_as = ""
        """How `--controller` named it."""
        self.models: dict[Kind, type[Resource]] = {}
        self.rules: dict[Kind, list[Watch]] = {}
        self.permissions: list[Permission] = []
        self.sources: list[Source] = []
        self.starters: list[Callable[[S], None]] = []
        self._concurrency = concurrency
        self._reconcile: Callable[[P, Any], Any] | None = None
        self.selector = declared_filter(self.kind, labels, fields, metadata_only)
        self._watch(Watch(primary, lambda item, _: (item.key,), as_tuple(on), when), self.selector, False)
        self.allow(primary, *as_tuple(verbs))
        if "status" in primary.__struct_fields__:
            self.allow(primary, "patch", subresource="status")
        for model in owns:
            self.owns(model)

    @overload
    def reconciler(
        self, function: Callable[[P, Context[S]], Awaitable[None]]
    ) -> Callable[[P, Context[S]], Awaitable[None]]: ...
    @overload
    def reconciler(
        self, function: Callable[[P, SyncContext[S]], None]
    ) -> Callable[[P, SyncContext[S]], None]: ...
    def reconciler(self, function: Callable[[P, Any], Any]) -> Callable[[P, Any], Any]:
        """Decorates the function that is called with a primary object and a context.

        An `async def` gets a `Context`. A plain `def` runs in a thread, where it may block, and gets a
        `SyncContext`.

        It is not called for an object that is gone: hold a finalizer to clean up. If it returns, the key
        rests until its next trigger or `ctx.requeue`. If it raises, the key is retried with backoff.
        """
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise DecklogError(f"the reconciler of {self.name} must not yield: nothing would run it")
        self._reconcile = function
        return function

    def source(self, function: G) -> G:
        """Decorates an async generator that takes the settings, and yields keys to wake, or `EVERY`.

        It runs in one of the workers, but not in shadow mode, and is started again with backoff when it
        raises or ends. It goes on after a `yield` once that key is sure to be reconciled. It may reveal
        secret settings. Its triggers are tagged with its name.
        """
        source = Source.of(function)
        if any(other.name == source.name for other in self.sources):
            raise DecklogError(f"controller {self.name} has two sources called {source.name}: rename one")
        self.sources.append(source)
        return function

    def on_start(self, function: Callable[[S], None]) -> Callable[[S], None]:
        """Decorates a function that a worker calls once with the settings. DecklogError stops the worker."""
        self.starters.append(function)
        return function

    def reads(
        self,
        model: type[Resource],
        *,
        labels: Selector = "",
        fields: Selector = "",
        metadata_only: bool = False,
        optional: bool = False,
    ) -> None:
        """Cache a kind for `ctx.get` and `ctx.list`. An `optional` kind is empty until its CRD exists.

        The API server sends only what `labels` and `fields` select, spelled as for kubectl:
        `"app=shop,tier in (web,db)"`, `"status.phase=Running"`. With `metadata_only` it sends no other
        field, and using one raises DecklogError. Where declarations of one kind differ, the cache is
        filtered by the requirements that all of them have.
        """
        self._cache(model, declared_filter(kind_of(model), labels, fields, metadata_only), optional)

    def owns(
        self,
        model: type[Resource],
        *,
        labels: Selector = "",
        fields: Selector = "",
        metadata_only: bool = False,
        on: Sequence[str] = (),
        tag: str = "",
        optional: bool = False,
        verbs: Sequence[str] = ("create", "patch", "delete"),
        namespace: Callable[[S], str] | None = None,
    ) -> None:
        """Cache a kind, wake the primary objects that own a changed one, and ask for `verbs` on it.

        `labels`, `fields` and `metadata_only` are as for `reads`. With no selector, and no other declaration
        or index of the kind, the cache has only the objects that a primary object owns or the controller
        has written. Getting another then raises, and so does a list without `owner=`.
        """
        group, kind, namespaced = self.kind.group, self.kind.kind, self.kind.namespaced

        def owners(item: Item, _: View) -> Keys:
            return [
                Key(item.namespace if namespaced else "", name) for name in owner_names(item, group, kind)
            ]

        asked = declared_filter(kind_of(model), labels, fields, metadata_only)
        if not asked.has_selector:
            asked = Filter(
                metadata_only=asked.metadata_only, owner=f"{group}/{kind}", manager=self.field_manager
            )
        self.owned.add(kind_of(model))
        self._watch(Watch(model, owners, as_tuple(on), None, tag, wakes="its owners"), asked, optional)
        self.allow(model, *as_tuple(verbs), namespace=namespace)
        # Admission asks for this before it lets an owner reference block the owner's deletion.
        self.allow(self.primary, "update", subresource="finalizers")

    def watches(
        self,
        model: type[R],
        keys: Callable[[R, View], Keys] | Every,
        *,
        labels: Selector = "",
        fields: Selector = "",
        metadata_only: bool = False,
        on: Sequence[str] = (),
        when: Callable[[R, R], bool] | None = None,
        tag: str = "",
        debounce: timedelta = timedelta(0),
        optional: bool = False,
    ) -> None:
        """Cache a kind, and wake `keys(obj, view)` for both the old and the new version of a changed one.

        An update counts only if something differs under one of the paths in `on`, and `when(old, new)`
        holds. Creations and deletions always count. The paths are written as for `Context.ensure`, and one
        that the model shows can never match is refused. `ctx.only(tag)` tells a reconcile that nothing else
        woke it. If `keys` or `when` raises, every key wakes.

        `labels`, `fields` and `metadata_only` are as for `reads`. Entering or leaving a selector counts.

        With `debounce`, a key waits until such changes pause for that long, so that one reconcile answers a
        burst. It waits at most 20 times as long in all, and not at all once something else wakes it.
        """

        def mapped(item: Item, view: View) -> Keys:
            return EVERY if keys is EVERY else keys(self.secret_annotations.decode(model, item), view)

        wakes, mapping = ("every key", None) if keys is EVERY else ("mapped keys", keys)
        found = confined(self, mapped) if self.scoped else mapped
        watch = Watch(model, found, as_tuple(on), when, tag, debounce.total_seconds(), wakes, mapping)
        self._watch(watch, declared_filter(kind_of(model), labels, fields, metadata_only), optional)

    def index(self, model: type[R], name: str, values: Callable[[R], Iterable[str]]) -> Index:
        """Declare an index for `ctx.list(model, index=(the_index, value))`.

        An object for which `values` raises, or that does not fit the model, is under no value. If it asks
        for a Secret's data or an undeclared annotation, each list by this index raises ApiError.
        """

        def indexed(item: Item) -> list[str]:
            try:
                found = values(self.secret_annotations.decode(model, item))
                return [found] if isinstance(found, str) else list(set(found))
            except NeverShown as error:
                return [Refusal(error)]
            except Exception:
                return []

        self._note_index(kind_of(model))
        return Index(name, indexed)

    def secret_fields(self, model: type[Resource], *paths: str) -> None:
        """Keep these fields of a kind, such as `spec.tls.key`, out of this controller's records.

        Its webhooks, its live reads and the answers to its writes have `[secret]` for each string there, and
        for kubectl's last-applied copy. It can neither cache the kind nor write to those fields.
        """
        if kind_of(model).is_secret or not paths:
            raise DecklogError("give secret_fields another kind than Secret, and the paths of its fields")
        self.masking.add(kind_of(model), paths)
        self._refuse_cached_secret_fields()

    def allow(
        self,
        resource: type[Resource] | str,
        *verbs: str,
        subresource: str = "",
        names: Sequence[str] = (),
        namespace: Callable[[S], str] | None = None,
    ) -> None:
        """Add a rule to what `decklog manifests` prints. `resource` is a model, `plural.group` or `*.*`."""
        plural, _, group = (resource if isinstance(resource, str) else str(kind_of(resource))).partition(".")
        path = f"{plural}/{subresource}" if subresource else plural
        namespaced = not isinstance(resource, str) and kind_of(resource).namespaced
        # A subresource is created under its object's name, and `*` still grants its other verbs.
        if names and "create" in verbs and "/" not in path:
            raise DecklogError(
                f"RBAC cannot limit the creation of {plural} to some names, since it sees none in that "
                'request: allow "create" without `names`, and keep them on the other verbs'
            )
        if verbs:
            self.permissions.append(Permission(group, path, verbs, as_tuple(names), namespace, namespaced))

    def gauge(self, name: str, help: str, labels: Sequence[str] = (), *, shared: bool = False) -> Gauge:
        """Declare a Prometheus gauge for `ctx.measure`."""
        self.metrics.append(gauge := Gauge(name, help, as_tuple(labels), shared))
        return gauge

    def counter(self, name: str, help: str, labels: Sequence[str] = (), *, per_key: bool = False) -> Counter:
        """Declare a Prometheus counter for `ctx.count`."""
        self.metrics.append(counter := Counter(name, help, as_tuple(labels), per_key))
        return counter

    @functools.cached_property
    def version(self) -> str:
        """The version that was given, or else that of the code as it is when this is first asked for."""
        return self._given_version or code_version(self.main_function, self._declared_in)

    @property
    def has_only_webhooks(self) -> bool:
        return self._reconcile is None and self.has_webhooks

    @property
    def main_function(self) -> Callable[..., Any]:
        """The reconciler, or else the first webhook. Raises if there is neither."""
        return self.webhook_functions[0] if self.has_only_webhooks else self.reconcile

    @property
    def reconcile(self) -> Callable[[P, Any], Any]:
        if self._reconcile is None:
            raise DecklogError(f"controller {self.name} has no reconciler: decorate one with `.reconciler`")
        return self._reconcile

    def load_settings(self, environment: Mapping[str, str]) -> S:
        """Read the settings from these DECKLOG_<CONTROLLER>_<SETTING> variables."""
        return load_settings(self.name, self.settings, environment)

    def concurrency(self, settings: S) -> int:
        return self._concurrency if isinstance(self._concurrency, int) else self._concurrency(settings)

    def _watch(self, watch: Watch, asked: Filter, optional: bool) -> None:
        kind = kind_of(watch.model)
        for path in watch.on:
            check_watched_path(watch.model, path, self.secret_annotations.declared)
        check_metadata_paths(kind, watch.on if asked.metadata_only else ())
        self._cache(watch.model, asked, optional)
        watch = replace(watch, access=self.secret_annotations, selector=Filter(asked.labels, asked.fields))
        self.rules.setdefault(kind, []).append(watch)

    def _cache(self, model: type[Resource], asked: Filter, optional: bool) -> None:
        kind = kind_of(model)
        self.cached[kind] = optional and self.cached.get(kind, True)
        self._ask_for(kind, asked)
        self.models.setdefault(kind, model)
        self.allow(model, *READ_VERBS)
