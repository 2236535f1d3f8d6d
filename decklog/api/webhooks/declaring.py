"""How a controller declares its admission webhooks, and the versions of its CRDs."""

import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

from decklog.api.declaring.declarations import Declarations
from decklog.api.declaring.settings import S
from decklog.api.webhooks.context import AdmissionContext, AnyResource
from decklog.api.webhooks.versions import Conversion, Version, Versions
from decklog.apply.options import as_tuple
from decklog.data.objects import Kind
from decklog.data.streams.admissions import Role
from decklog.errors import DecklogError
from decklog.models.resource import R, Resource, kind_of
from decklog.models.selectors import LabelSelector

Converted = TypeVar("Converted", bound=Resource)
Selector = LabelSelector | Mapping[str, str] | None
Validator = Callable[[R, AdmissionContext[S]], Awaitable[None]]
Mutator = Callable[[R, AdmissionContext[S]], Awaitable[R]]

CONFINED_BY = "decklog/confined-by"
"""The label of a ClusterRoleBinding that is only safe while the webhooks of this controller are in force."""

_OPERATIONS = ("CREATE", "UPDATE", "DELETE")
_TIMEOUT = timedelta(seconds=10)  # The API server's own default.
_LONGEST_SECONDS = 30
# The body of any other subresource, such as `scale` or `exec`, is not of the model's kind.
_SUBRESOURCES = ("status", "ephemeralcontainers", "resize", "approval", "finalize")


@dataclass(frozen=True, kw_only=True)
class Webhook:
    """One handler, and the requests that it is for."""

    name: str
    role: Role
    model: type[Resource]
    function: Callable[[Any, AdmissionContext[Any]], Coroutine[Any, Any, Any]]
    operations: tuple[str, ...]
    subresources: tuple[str, ...]
    objects: LabelSelector
    namespaces: LabelSelector
    system_namespaces: bool
    fails_open: bool
    timeout_seconds: int
    match_conditions: tuple[str, ...] = ()
    spare: str = ""
    reserves: bool = False

    @cached_property
    def is_for_every_kind(self) -> bool:
        return issubclass(self.model, AnyResource)

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.model)

    def is_for(self, operation: str, subresource: str) -> bool:
        return operation in self.operations and (not subresource or subresource in self.subresources)


class WebhookDeclarations(Declarations, Generic[S]):
    """The part of `Controller` that answers the API server."""

    def __init__(self, name: str, primary: type[Resource]) -> None:
        super().__init__(name, primary)
        self.webhooks: dict[str, Webhook] = {}
        self.webhooks_required = False
        self.crds: dict[str, Versions] = {}
        """By name, the CRDs whose versions were declared."""

    def validates(
        self,
        model: type[R],
        *,
        operations: Sequence[str] = ("CREATE", "UPDATE"),
        subresources: Sequence[str] = (),
        labels: Selector = None,
        namespace_labels: Selector = None,
        system_namespaces: bool = False,
        failure_policy: Literal["Fail", "Ignore"] = "Fail",
        timeout: timedelta = _TIMEOUT,
        match_conditions: Sequence[str] = (),
        spare: str = "",
        reserves: bool = False,
    ) -> Callable[[Validator[R, S]], Validator[R, S]]:
        """Decorates a coroutine function that is called before an object of any kind is stored.

        It refuses the request by raising Denied. For DELETE it is given the object that would go.

        `subresources`, such as `status`, are reviewed besides the object. `labels` selects objects, by their
        old or new labels, and `namespace_labels` selects namespaces. kube-system and decklog's own namespace
        are left out unless `system_namespaces` is true. The API server sends only the requests that meet all
        `match_conditions`, which are CEL expressions.

        If it raises anything else, takes longer than `timeout` or cannot be reached, the request is refused
        under the `failure_policy` Fail, and goes on under Ignore. While no worker answers, those requests
        for which the CEL expression `spare` holds go on even under Fail.

        With `reserves`, it may call `ctx.reserve`, and `decklog manifests` grants what that needs.
        """
        options = operations, subresources, labels, namespace_labels, system_namespaces
        return self._adding(
            Role.VALIDATE, model, *options, failure_policy, timeout, match_conditions, spare, reserves
        )

    def mutates(
        self,
        model: type[R],
        *,
        operations: Sequence[str] = ("CREATE", "UPDATE"),
        subresources: Sequence[str] = (),
        labels: Selector = None,
        namespace_labels: Selector = None,
        system_namespaces: bool = False,
        failure_policy: Literal["Fail", "Ignore"] = "Fail",
        timeout: timedelta = _TIMEOUT,
        match_conditions: Sequence[str] = (),
        spare: str = "",
    ) -> Callable[[Mutator[R, S]], Mutator[R, S]]:
        """Like `validates`, for a function that returns the object, or a changed copy of it.

        Only what it changed is patched, so fields that the model does not know survive. Mutations run before
        validations, in the order in which they are declared.
        """
        options = operations, subresources, labels, namespace_labels, system_namespaces
        return self._adding(Role.MUTATE, model, *options, failure_policy, timeout, match_conditions, spare)

    def require_webhooks(self) -> dict[str, str]:
        """Refuse to run unless the webhooks are served, and for all namespaces.

        Call it if the reconciler grants rights that only the webhooks keep within bounds. It returns
        the labels for the ClusterRoleBindings that do so: a local run deletes those before its webhooks.
        """
        self.webhooks_required = True
        return {CONFINED_BY: self.name}

    def crd_version(
        self,
        model: type[Resource],
        *,
        storage: bool = False,
        served: bool = True,
        deprecated: bool | str = False,
    ) -> None:
        """Describe one version of a CRD that has several. Exactly one is the `storage` version.

        The text of `deprecated` is the warning that its users get.
        """
        versions = self._versions_of(model)
        versions.by_name[versions.add(model)] = Version(model, storage, served, deprecated)

    def converts(
        self, source: type[R], target: type[Converted]
    ) -> Callable[[Callable[[R], Converted]], Callable[[R], Converted]]:
        """Decorates a plain function that gives an object in another version of its CRD.

        Conversions are chained, so each version needs only a way to and from one other. Of the metadata, it
        may change labels and annotations. It has no context, since filling the cache may need it.
        """

        def add(function: Callable[[R], Converted]) -> Callable[[R], Converted]:
            if inspect.iscoroutinefunction(function):
                raise DecklogError(f"the conversion {function.__name__} must be a plain `def`")
            self._versions_of(source).add_conversion(Conversion(source, target, function))
            return function

        return add

    @property
    def converted(self) -> list[Versions]:
        """The CRDs that have several versions."""
        return [versions for versions in self.crds.values() if len(versions.by_name) > 1]

    @property
    def has_webhooks(self) -> bool:
        return bool(self.webhooks or self.converted)

    @property
    def reserving(self) -> list[Webhook]:
        return [webhook for webhook in self.webhooks.values() if webhook.reserves]

    @property
    def webhook_functions(self) -> list[Callable[..., Any]]:
        conversions = [each.function for versions in self.converted for each in versions.conversions.values()]
        return [*(webhook.function for webhook in self.webhooks.values()), *conversions]

    def validators(self, kind: Kind, operation: str, subresource: str) -> list[Webhook]:
        """The validating webhooks for such a request, at any version of the kind."""
        return [
            webhook
            for webhook in self.webhooks.values()
            if webhook.role is Role.VALIDATE
            and webhook.kind.ref() == kind.ref()
            and webhook.is_for(operation, subresource)
        ]

    def _versions_of(self, model: type[Resource]) -> Versions:
        return self.crds.setdefault(str(kind_of(model)), Versions(kind_of(model)))

    def _adding(
        self,
        role: Role,
        model: type[Resource],
        operations: Sequence[str],
        subresources: Sequence[str],
        labels: Selector,
        namespace_labels: Selector,
        system_namespaces: bool,
        failure_policy: str,
        timeout: timedelta,
        match_conditions: Sequence[str],
        spare: str,
        reserves: bool = False,
    ) -> Callable[[Any], Any]:
        if not (isinstance(model, type) and issubclass(model, Resource)):
            raise DecklogError(f"name the model, as in @controller.{role}s(Widget)")
        if kind_of(model).group == "admissionregistration.k8s.io":
            raise DecklogError(f"the API server calls no webhook for a {kind_of(model).kind}")
        possible = _OPERATIONS if role is Role.VALIDATE else _OPERATIONS[:2]
        chosen = _among(possible, [name.upper() for name in as_tuple(operations)] or [""], "an operation")
        parts = _among(_SUBRESOURCES, as_tuple(subresources), "a subresource")
        (policy,) = _among(("Fail", "Ignore"), [str(failure_policy).capitalize()], "a failure policy")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else 0
        if not (1 <= seconds <= _LONGEST_SECONDS and seconds == int(seconds)):
            raise DecklogError(f"a webhook's timeout is a timedelta of 1 to {_LONGEST_SECONDS} whole seconds")

        def add(function: Any) -> Any:
            name = re.sub(r"[^a-z0-9]+", "-", function.__name__.lower())[:63].strip("-") or str(role)
            if not inspect.iscoroutinefunction(function):
                raise DecklogError(f"the webhook {function.__name__} must be declared with `async def`")
            if (known := self.webhooks.get(name)) is not None and known.function is function:
                name = f"{name}.{kind_of(model).kind.lower()}"  # One function for several kinds.
            if name in self.webhooks:
                raise DecklogError(f"controller {self.name} has two webhooks called {name}: rename one")
            self.webhooks[name] = Webhook(
                name=name,
                role=role,
                model=model,
                function=function,
                operations=chosen,
                subresources=parts,
                objects=_selector(labels),
                namespaces=_selector(namespace_labels),
                system_namespaces=system_namespaces,
                fails_open=policy == "Ignore",
                timeout_seconds=int(seconds),
                match_conditions=as_tuple(match_conditions),
                spare=spare,
                reserves=reserves,
            )
            return function

        return add


def _among(possible: Sequence[str], given: Sequence[str], what: str) -> tuple[str, ...]:
    for name in given:
        if name not in possible:
            raise DecklogError(f"{name!r} is not {what} of this webhook: use {', '.join(possible)}")
    return tuple(dict.fromkeys(given))


def _selector(given: Selector) -> LabelSelector:
    if isinstance(given, str):
        raise DecklogError(f"give the selector {given!r} as a dict of labels, or as a LabelSelector")
    selector = given if isinstance(given, LabelSelector) else LabelSelector(match_labels=dict(given or {}))
    selector.validate()
    return selector
