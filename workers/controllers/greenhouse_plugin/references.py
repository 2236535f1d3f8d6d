"""Option values read from other Plugins and PluginPresets, and the marks left on those targets.

Upstream: plugin_values_resolver.go. It wakes dependents by annotating them; here a watch does.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from decklog import ApiError, Conflict, DecklogError, NotFound, Resource

from .declaration import TRACKING_ID, by_tracker, trackers
from .expressions import evaluate
from .report import Failure, Report
from .resources import TARGETS, OptionValue, Reference

INTEGRATION = "greenhouse.sap/integration"


async def resolve_references(report: Report, options: Iterable[OptionValue]) -> dict[str, Any]:
    """The value of each reference that has one, by option name."""
    found = [(option.name, ref, _targets(report, ref)) for option in options if (ref := option.ref)]
    targets = {_id(target): target for _, _, matches in found for target in matches}
    report.fields["tracked_objects"] = list(targets) or None
    try:
        # First, so that an expression already sees the marks, as it will on the next pass.
        await track(report, targets.values())
    except Conflict:
        raise
    except ApiError as error:
        report.failures.append(Failure("", f"failed to mark a referenced object: {error}", "tracking_failed"))

    values = {}
    for name, ref, matches in found:
        results = []
        for target in matches:
            data = report.ctx.raw(target)
            data["metadata"].pop("managedFields", None)  # Half the object, and history keeps the argument.
            results += await evaluate(
                report.ctx, f"{name} on {_id(target)}", [ref.expression], {"object": data}
            )
        if results := [result for result in results if result is not None]:
            values[name] = _flattened(results) if ref.selector else results[0]
    return values


def _flattened(results: list[Any]) -> list[Any]:
    return [entry for result in results for entry in (result if isinstance(result, list) else [result])]


def _id(target: Resource) -> str:
    return f"{type(target).__name__}/{target.metadata.name}"


def _targets(report: Report, ref: Reference) -> list[Resource]:
    ctx, plugin = report.ctx, report.plugin
    if (model := TARGETS.get(ref.target_kind)) is None:
        raise DecklogError(f"valueFrom.ref cannot read a {ref.kind}: use {' or '.join(TARGETS)}")
    if ref.selector is None:
        return [target] if (target := ctx.get(model, ref.name)) else []
    ref.selector.validate()
    labelled = ctx.list(model, namespace=plugin.metadata.namespace, labels=ref.selector.match_labels)
    return [
        target
        for target in labelled
        if ref.selector.matches(target.metadata.labels) and target.metadata.uid != plugin.metadata.uid
    ]


async def track(report: Report, targets: Iterable[Resource]) -> None:
    """Leave the Plugin's id on these objects and on no other.

    Former targets are found by the id itself, so a crash before the status is saved leaves none behind.
    """
    ctx, tracker = report.ctx, _id(report.plugin)
    wanted = {_id(target): target for target in targets}
    for model in TARGETS.values():
        for former in ctx.list(model, namespace=ctx.key.namespace, index=(by_tracker, tracker)):
            if _id(former) not in wanted:
                others = ";".join(other for other in trackers(former) if other != tracker)
                with suppress(NotFound):
                    await ctx.set_annotations(former, {TRACKING_ID: others or None})
    for target in wanted.values():
        marks: dict[str, Any] = {}
        if INTEGRATION not in target.metadata.labels:
            marks["labels"] = {INTEGRATION: "true"}
        if tracker not in trackers(target):
            marks["annotations"] = {TRACKING_ID: ";".join([*trackers(target), tracker])}
        if marks:
            with suppress(NotFound):
                await ctx.patch(target, {"metadata": marks})
