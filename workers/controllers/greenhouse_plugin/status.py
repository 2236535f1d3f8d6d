"""What a Plugin's status says about its cluster, definition, release and owner.

Upstream: plugin_controller_flux.go, util.go and internal/util/conditions.go.
"""

import hashlib
from datetime import timedelta
from typing import Any

from decklog import ApiError, Condition, Conflict, DecklogError, to_data

from .clusters import connect
from .documents import go_json
from .exposure import has_proxy, read_exposed
from .helm_release import definition_of
from .report import (
    CLUSTER_ACCESS_FAILED,
    CREATED,
    DEPLOYED,
    NO_DEFINITION,
    OWNER_LABEL_SET,
    READY,
    SYNCED,
    Failure,
    Report,
)
from .resources import OWNED_BY, DefinitionSpec, HelmRelease, Snapshot, Team

_NOT_READY = {
    CLUSTER_ACCESS_FAILED: "cluster access not ready",
    NO_DEFINITION: "PluginDefinition not available",
}
_PENDING = {"install": "pending-install", "upgrade": "pending-upgrade"}
_FIRST_LOOK, _LAST_LOOK = timedelta(seconds=5), timedelta(minutes=5)


async def report_status(report: Report) -> None:
    plugin, ctx, fields = report.plugin, report.ctx, report.fields
    try:
        await connect(report)
        definition = definition_of(report).spec
    except Failure as failure:
        report.fail(CREATED, failure)
        report.set(READY, False, failure.reason, _NOT_READY[failure.reason])
        return

    release = ctx.get(HelmRelease, plugin.metadata.name)
    if report.conditions[CREATED].reason == CLUSTER_ACCESS_FAILED:  # No write was tried since it failed.
        report.set(CREATED, True if release else None)
    fields.update(
        ui_application=definition.ui_application or None,
        weight=definition.weight,
        description=definition.description or None,
        helm_chart=to_data(definition.helm_chart),
        helm_release_status={"status": "unknown"},
        exposed_services=None,
        version=None,
    )
    if definition.helm_chart is None:
        fields["version"] = definition.version or None
    elif release is None:
        for name in (DEPLOYED, SYNCED):
            report.set(name, False, "", f"failed to load Flux HelmRelease: {plugin.metadata.name} not found")
    else:
        await _report_release(report, definition, release)
        await _report_exposed(report, release)
    _report_ready(report, definition)
    labels = {"ui-plugin": fields["ui_application"], "plugin-exposed-services": fields["exposed_services"]}
    try:
        await ctx.set_labels(
            plugin, {f"greenhouse.sap/{name}": "true" if held else None for name, held in labels.items()}
        )
    except Conflict:
        raise
    except ApiError as error:
        report.failures.append(Failure("", f"failed to label the Plugin: {error}", "labelling_failed"))


def summarize(release: HelmRelease) -> tuple[Condition, dict[str, Any], bool]:
    """The Deployed condition, `helmReleaseStatus`, and whether the current spec is installed."""
    latest = max(release.status.history, key=lambda snapshot: snapshot.version, default=Snapshot())
    ready = Condition.find(release.status.conditions, "Ready")
    deployed = Condition(type=DEPLOYED)
    if ready:
        deployed = Condition(
            type=DEPLOYED, status=ready.status, reason=ready.reason or None, message=ready.message or None
        )
    installed = False
    if release.suspended:
        state = "suspended"
    elif ready is None or ready.observed_generation != release.metadata.generation:
        state = "progressing"
    elif ready.status == "True":
        state, installed = latest.status or "deployed", True
    elif ready.status == "Unknown":
        state = _PENDING.get(release.status.last_attempted_release_action, "progressing")
    else:
        state = "failed"
        if (stalled := Condition.find(release.status.conditions, "Stalled")) and stalled.status == "True":
            reason, message = "FluxHelmReleaseStalled", stalled.message or None
            deployed = Condition(type=DEPLOYED, status="False", reason=reason, message=message)
    summary = {"status": state, "firstDeployed": latest.first_deployed, "lastDeployed": latest.last_deployed}
    return deployed, {name: value for name, value in summary.items() if value}, installed


async def _report_release(report: Report, definition: DefinitionSpec, release: HelmRelease) -> None:
    report.conditions[DEPLOYED], summary, installed = summarize(release)
    try:
        if checksum := await _checksum(report):
            summary["pluginOptionChecksum"] = checksum
    except ApiError as error:
        report.failures.append(Failure("", f"failed to read an option's Secret: {error}", "checksum_failed"))
    report.fields.update(helm_release_status=summary, version=(installed and definition.version) or None)


async def _checksum(report: Report) -> str | None:
    """Upstream hashes a Secret's data, which lets anyone who can read the Plugin test guesses at it."""
    parts: list[str] = []
    for option in sorted(report.plugin.spec.option_values, key=lambda option: option.name):
        parts.append(option.name)
        if source := option.secret:
            secret = await report.secret(source.name)
            if secret is None or source.key not in secret.data:
                return None
            parts += source.name, source.key, secret.metadata.resource_version
        elif option.value is not None:
            parts.append(go_json(option.value))
        elif option.expression is not None:
            parts.append(option.expression)
        elif ref := option.ref:
            parts += ref.name, ref.kind, ref.expression
    return hashlib.sha256("".join(parts).encode()).hexdigest() if parts else None


async def _report_exposed(report: Report, release: HelmRelease) -> None:
    plugin, ctx = report.plugin, report.ctx
    if isinstance(exposed := await read_exposed(report), DecklogError):
        message = f"failed to get exposed services: {exposed}"
        report.fail(SYNCED, Failure("", message, "exposed_services_failed"))
        return
    report.fields["exposed_services"] = exposed or None
    if exposed is None:
        name = f"{plugin.release_namespace}/{plugin.release_name}"
        report.set(SYNCED, False, "", f"failed to fetch Helm release {name}: not found")
        # Every new Plugin waits here for Flux, so this backs off without counting as an error.
        age = ctx.now - (release.metadata.creation_timestamp or ctx.now)
        ctx.requeue(min(max(age, _FIRST_LOOK), _LAST_LOOK))
    elif exposed or has_proxy(report):
        report.set(SYNCED, True, "", "Fetched exposed services successfully")
    else:
        report.set(SYNCED, True, "ExposedServicesDisabled", "exposed services are disabled for this cluster")


def _report_ready(report: Report, definition: DefinitionSpec) -> None:
    created, deployed = report.conditions[CREATED], report.conditions[DEPLOYED]
    if definition.helm_chart is None or created.status == deployed.status == "True":
        report.set(READY, True, "", "ready")
    elif created.status != "True":
        report.set(READY, False, created.reason, created.message)
    else:
        report.set(READY, False, deployed.reason if deployed.status == "False" else "", deployed.message)


def report_owner(report: Report) -> None:
    if not (owner := report.plugin.metadata.labels.get(OWNED_BY)):
        problem = "OwnerLabelMissing", f"Label {OWNED_BY} is missing"
    elif (team := report.ctx.get(Team, owner)) is None:
        problem = "OwnerLabelNotExistingTeam", f"team {owner} does not exist in resource namespace"
    elif team.metadata.labels.get("greenhouse.sap/support-group") != "true":
        problem = "OwnerLabelSetToNonSupportGroupTeam", f"owner team {owner} should be a support group"
    else:
        problem = "", ""
    report.set(OWNER_LABEL_SET, not problem[0], *problem)
