"""Credits a controller with the finalizers that its mutations add.

The API server credits nobody with what a webhook adds. But once an object has left a controller's selector,
only managedFields tell whose finalizer its deletion waits for. So the patch also adds an entry there.
"""

from typing import Any

import msgspec

from decklog.admission.reviewing import ReviewRun
from decklog.api.controller import Controller
from decklog.data.managed_fields import entries_of, fields_of, mutating_manager


def crediting_finalizers(patch: bytes, controller: Controller[Any, Any], run: ReviewRun) -> bytes:
    """The patch that is sent. Only a selected primary object gets the entry: others may be for a sibling."""
    if run.change is None or run.changed is None or run.webhook.kind.ref() != controller.kind.ref():
        return patch
    given, returned = (each.metadata.finalizers or () for each in run.change)
    added = {f'v:"{name}"': dict[str, Any]() for name in returned if name not in given}
    if not (added and controller.selector.selects(controller.kind, msgspec.json.encode(run.changed))):
        return patch
    manager, others = mutating_manager(controller.field_manager), []
    for entry in entries_of(run.changed):
        if entry.get("manager") == manager:
            added |= fields_of(entry).get("f:metadata", {}).get("f:finalizers", {})
        else:
            others.append(entry)
    ours = {
        "manager": manager,
        "operation": "Apply",  # The server merges the oldest entries of updates once there are ten.
        "apiVersion": run.webhook.kind.api_version,
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:metadata": {"f:finalizers": added}},
    }
    credit = {"op": "add", "path": "/metadata/managedFields", "value": [*others, ours]}
    return msgspec.json.encode([*msgspec.json.decode(patch), credit])
