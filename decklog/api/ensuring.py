"""Decides what `ensure` has to send."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    """What to send, in this order, each on top of the last one's version. Neither: the object is right."""

    patch: dict[str, Any] | None = None
    """A JSON merge patch, for what server-side apply cannot remove."""
    apply: dict[str, Any] | None = None
    """A forced server-side apply."""


def _contains(live: Any, desired: Any) -> bool:
    if isinstance(desired, dict) and isinstance(live, dict):
        return all(_contains(live.get(key), value) for key, value in desired.items())
    return bool(live == desired)


def plan(
    desired: dict[str, Any],
    live: dict[str, Any],
    manager: str,
    *,
    exact: Sequence[str] = (),
    keep: Sequence[str] = (),
    initial: Sequence[str] = (),
) -> Plan:
    """The writes that bring `live` to `desired`. See `Context.ensure` for the options."""
    return Plan() if _contains(live, desired) else Plan(apply=desired)
