"""What can be told about a difference without asking the server.

`converging` uses these to choose which dry runs are worth making, to read their answers, and to make do
where none can be made.
"""

import re
from contextlib import suppress
from typing import Any

from decklog.apply.differences import ABSENT, Difference, Entry, Leftover, Path, Values
from decklog.apply.patches import identical
from decklog.apply.plan import FREE_FORM_MAPS, Plan, PlanInput
from decklog.data.managed_fields import Owners
from decklog.models.quantity import Quantity

_FIELD_NAME = re.compile(r"[a-z][a-zA-Z0-9]*")
_ALLOCATED = re.compile(r"[0-9a-f]*[0-9.:][-0-9a-f.:]*")  # A port, an address or a uid.


def is_private(plan: Plan, difference: Difference) -> bool:
    """Whether it holds a Secret's value, which could be guessed from the difference's name."""
    live, path = plan.given.live, difference.path
    is_secret = live["kind"] == "Secret" and live["apiVersion"] == "v1"
    return is_secret and (path[0] == "data" or path[:2] == ("metadata", "annotations"))


def aliases_of(plan: Plan, difference: Difference) -> list[Leftover]:
    """The fields beside a removed one that hold the same text."""
    if not (difference.removes and difference.live and isinstance(difference.live, str)):
        return []
    return [leftover for leftover in plan.beside(difference) if leftover.value == difference.live]


def defaulted_labels(plan: Plan, accepted: frozenset[str]) -> list[Difference]:
    """The server copies a Job's labels from its template only into an empty map, so these must stay."""
    labels = ("metadata", "labels")
    if not any(leftover.path[:2] == labels for leftover in plan.leftovers):
        return []
    return [d for d in plan.differences if d.path[:2] == labels and d.removes and d.name in accepted]


def differ_only_in_style(differences: list[Difference], given: PlanInput) -> bool:
    """The server stores a custom resource's empty maps and lists. When another program wrote the object,
    they only show which language it is in: Go writes its empty structs, and leaves out its empty lists."""
    live, manager = given.live, given.manager
    group = live["apiVersion"].rpartition("/")[0]
    if "." not in group or group.endswith(".k8s.io") or Owners.of(live, manager).ours:
        return False
    desired = Values(given.desired)
    return all(
        isinstance(each.path[-1], str)
        and not any(str(step).endswith(("selector", "Selector")) for step in each.path)  # Empty selects all.
        and (
            each.live in ({}, []) and desired[each.path] is ABSENT
            if each.removes
            else (each.live, each.wanted) == (ABSENT, [])
        )
        for each in differences
    )


def would_be_created(difference: Difference, created: Any) -> bool:
    """Whether a creation gives the live value too, or another of the sort that the server hands out."""
    if identical(created, difference.live):
        return True
    return difference.removes and all(_is_allocated(value) for value in (created, difference.live))


def _is_allocated(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_allocated, value))
    return value is not ABSENT and _ALLOCATED.fullmatch(str(value)) is not None


def is_plainly_real(difference: Difference) -> bool:
    """Whether no default and no respelling could explain it. A webhook still could."""
    live, wanted, path = difference.live, difference.wanted, difference.path
    if live is ABSENT:
        return has_content(wanted)
    if not difference.removes:
        with suppress(ValueError):
            return Quantity.parse(str(wanted)) != Quantity.parse(str(live))
        return True
    in_atomic_list = any(isinstance(step, Entry) and not step.keys for step in path)
    # Kubernetes gives some kinds labels by default.
    return (difference.owners.applied and not in_atomic_list) or (
        is_free_form(path) and path[:2] != ("metadata", "labels")
    )


def is_free_form(path: Path) -> bool:
    """Whether it leads to a list's entry or a map's key, as opposed to a field that may have a default."""
    if isinstance(step := path[-1], Entry) or not _FIELD_NAME.fullmatch(step):
        return True
    return len(path) > 1 and path[-2] in FREE_FORM_MAPS


def has_content(value: Any) -> bool:
    """Whether it holds more than the empty, zero and false values that the server may leave out."""
    return any(map(has_content, value.values())) if isinstance(value, dict) else bool(value)
