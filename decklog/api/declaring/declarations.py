"""The part of a controller that a running reconcile needs to know.

`Controller` extends this class. The context and the cache view depend on it and not on `Controller`, which
in turn refers to both of them.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from decklog.api.declaring.filtering import common_filter
from decklog.api.declaring.metrics import Metric
from decklog.apply.ownership import holds_finalizer
from decklog.data.filters import EVERYTHING, Filter
from decklog.data.objects import Item, Key, Kind
from decklog.data.selectors import field_terms, label_terms
from decklog.data.streams.events import Feed, feeds_of
from decklog.engine.secret_fields import SecretFields
from decklog.errors import DecklogError
from decklog.models.annotation_access import AnnotationAccess
from decklog.models.resource import Resource, kind_of


class Declarations:
    """A controller's name, and the kinds and metrics that it has declared."""

    def __init__(self, name: str, primary: type[Resource]) -> None:
        self.name = name
        self.primary = primary
        self.kind = kind_of(primary)
        self.cached: dict[Kind, bool] = {}
        """Each kind that reconciles may read from the cache, and whether its CRD may be missing."""
        self.scoped = False
        """Whether it has `scope="namespace"`."""
        self.asked: dict[Kind, list[Filter]] = {}
        """For each of those, what each of its declarations asks for."""
        self.filters: dict[Kind, Filter] = {}
        """For each of those, the filter of the controller's feed."""
        self.owned: set[Kind] = set()
        self._indexed: set[Kind] = set()
        self.selector = EVERYTHING
        """Which objects of the primary kind are reconciled."""
        self.metrics: list[Metric] = []
        self.secret_annotations = AnnotationAccess()
        self.masking = SecretFields()

    @property
    def field_manager(self) -> str:
        """The name under which the API server credits the controller's writes."""
        return f"decklog-{self.name}"

    def feeds(self, namespaces: Sequence[str]) -> list[Feed]:
        return [feed for kind in self.cached for feed in feeds_of(kind, namespaces, self.filters[kind])]

    def is_primary(self, item: Item) -> bool:
        """Whether a cached object of the primary kind is to be reconciled.

        One that has left the selector still is, while its deletion waits for the controller's finalizer.
        """
        return self.selects(item) or self.awaits_cleanup(item)

    def selects(self, item: Item) -> bool:
        """Whether an object that the primary kind's feed has brought is within `selector`."""
        selector, feed = self.selector, self.filters[self.kind]
        same = (selector.labels, selector.fields) == (feed.labels, feed.fields)
        return same or selector.selects(self.kind, item.body)

    def awaits_cleanup(self, item: Item) -> bool:
        return holds_finalizer(item.body, self.field_manager, terminating=True)

    def _ask_for(self, kind: Kind, asked: Filter) -> None:
        self.asked.setdefault(kind, []).append(asked)
        self._update_filter(kind)
        self._refuse_cached_secret_fields()

    def _refuse_cached_secret_fields(self) -> None:
        for kind in filter(self.masking.cover, self.asked):
            raise DecklogError(
                f"controller {self.name} cannot cache {kind}, since history would have their secret fields "
                "from the events: use `ctx.fetch` or `ctx.fetch_all`"
            )

    def _note_index(self, kind: Kind) -> None:
        """An index is of no use unless the kind can be listed by it, so the cache keeps strangers too."""
        self._indexed.add(kind)
        if kind in self.asked:
            self._update_filter(kind)

    def _update_filter(self, kind: Kind) -> None:
        common = common_filter(self.asked[kind])
        self.filters[kind] = replace(common, owner="", manager="") if kind in self._indexed else common


def cached_kind(declared: Declarations, model: type[Resource]) -> Kind:
    """The model's kind, which must be among those that the controller caches."""
    if (kind := kind_of(model)) not in declared.cached:
        name = model.__name__
        raise DecklogError(
            f"controller {declared.name} has no cache of {kind}: declare it with "
            f".owns({name}), .watches({name}, ...) or .reads({name}), or use `await ctx.fetch(...)`"
        )
    return kind


def check_get(declared: Declarations, kind: Kind, key: Key) -> None:
    """Raises if the controller's field selector rules that name or namespace out."""
    if fields := declared.filters[kind].fields:
        known = {"metadata.namespace": key.namespace, "metadata.name": key.name}
        if not all(term.accepts(known[term.key]) for term in field_terms(fields) if known.get(term.key)):
            raise _outside(declared, kind, f"fields={fields!r}", f"{kind.ref(*key)} cannot be among them")


def check_list(
    declared: Declarations,
    kind: Kind,
    namespace: str,
    labels: Mapping[str, str] | None,
    owner: Resource | None,
) -> None:
    """Raises if a list asks for objects that the controller's feed leaves out."""
    if not (feed := declared.filters[kind]).is_partial:
        return
    check_get(declared, kind, Key(namespace if kind.namespaced else "", ""))
    if feed.owner and not (owner is not None and kind_of(type(owner)).ref() == declared.kind.ref()):
        raise DecklogError(
            f"controller {declared.name} caches only the {kind} that are its own, so this list could lack "
            f"some: give a {declared.kind.kind} as `owner=`, or declare .reads({kind.kind})"
        )
    if labels and not all(term.accepts(labels.get(term.key)) for term in label_terms(feed.labels)):
        why = f"a list by {dict(labels)} could lack some unless it names such labels too"
        raise _outside(declared, kind, f"labels={feed.labels!r}", why)


def _outside(declared: Declarations, kind: Kind, selector: str, why: str) -> DecklogError:
    return DecklogError(
        f"controller {declared.name} caches only the {kind} with {selector}, and {why}: declare "
        f".reads({kind.kind}) with a wider selector or none, or use `ctx.fetch` or `ctx.fetch_all`"
    )
