"""Which kinds a Garden wants of an extension, and the condition that says what is required."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

from decklog import to_data

from .models import Extension, Garden

CONDITION = "RequiredRuntime"


def wanted_kinds(
    extension: Extension, gardens: Sequence[Garden], extensions: Sequence[Extension]
) -> set[str]:
    """The kinds of the extension's offers that the Garden, or anyone's `autoEnable`, asks for."""
    garden = min(gardens, key=lambda garden: garden.metadata.name, default=None)
    if garden is not None and garden.terminating:
        return set()
    wanted = {(kind, name.lower()) for kind, name in _wanted(garden, extensions)}
    return {offer.kind for offer in extension.spec.resources if (offer.kind, offer.type.lower()) in wanted}


def auto_enabled(extension: Extension) -> list[str]:
    """The types that it enables for the garden, in lower case."""
    offers = extension.spec.resources
    return [each.type.lower() for each in offers if each.kind == "Extension" and "garden" in each.auto_enable]


def _wanted(garden: Garden | None, extensions: Sequence[Extension]) -> Iterator[tuple[str, str]]:
    for extension in extensions:
        yield from (("Extension", name) for name in auto_enabled(extension))
    if garden is None:
        return
    if (backup := garden.spec.virtual_cluster.etcd.main.backup) is not None:
        yield "BackupBucket", backup.provider
        yield "BackupEntry", backup.provider
    yield from (("DNSRecord", provider.type) for provider in garden.spec.dns.providers)
    yield from (("Extension", enabled.type) for enabled in garden.spec.extensions)


def condition_of(extension: Extension) -> dict[str, Any]:
    """Its RequiredRuntime condition; empty if it has none."""
    return next((entry for entry in extension.status.conditions if entry.get("type") == CONDITION), {})


def conditions_for(extension: Extension, kinds: Collection[str], now: datetime) -> list[dict[str, Any]]:
    """The extension's conditions, with ours saying that these kinds are required."""
    if kinds:
        status, reason = "True", "ExtensionRequired"
        message = f"Extension required for kinds [{' '.join(sorted(kinds))}]"
    else:
        status, reason, message = "False", "ExtensionNotRequired", "Extension not required for any kind"
    old = condition_of(extension)
    # As in Gardener's condition_builder.go, each of the two times follows its own fields.
    same_status = old.get("status") == status
    same_text = (old.get("reason"), old.get("message")) == (reason, message) and not old.get("codes")
    ours = {
        "type": CONDITION,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": (same_status and old.get("lastTransitionTime")) or to_data(now),
        "lastUpdateTime": (same_text and old.get("lastUpdateTime")) or to_data(now),
    }
    existing = extension.status.conditions
    return [ours if entry.get("type") == CONDITION else entry for entry in existing] + ([] if old else [ours])
