"""When to purge, through which Secret, and what to tell the operator."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

import durationpy

from decklog import ApiError, Conflict, Context, Controller, DecklogError, NotFound, SecretValue
from decklog.kinds import Event, Namespace, Secret

from .models import ACCESS_LABEL, FINALIZER, Kyma, Settings
from .purge import PATIENCE, Purge, cluster_id

_LABEL_LIMIT = 63
_FAILURES_SHOWN = 5

# A control plane keeps all its Kymas in one namespace, so scope="namespace" would give them to one worker.
controller = Controller(
    "kyma-purge",
    Kyma,
    settings=Settings,
    on=["metadata.generation", "metadata.labels", "metadata.finalizers"],
    timeout=3 * PATIENCE,
    max_backoff=timedelta(seconds=30),
)
controller.allow(Secret, "list")
controller.allow(Namespace, "get", names=["kube-system"])
controller.allow(Event, "create", "patch")

purges = controller.counter("lifecycle_mgr_purgectrl_requests_total", "Purges of a remote cluster begun.")
duration = controller.gauge(
    "lifecycle_mgr_purgectrl_time", "Seconds that the last successful purge took.", shared=True
)
errors = controller.gauge(
    "lifecycle_mgr_purgectrl_error",
    "1 for each Kyma whose purge is failing.",
    ["kyma_name", "shoot", "instance_id", "err_reason"],
)


class PurgeFailed(DecklogError):
    """The remote cluster may still hold finalizers."""


@controller.on_start
def announce(settings: Settings) -> None:
    logging.getLogger("decklog.controller.kyma-purge").warning(
        "Once a Kyma has been terminating for %s, kyma-purge removes every finalizer from the custom "
        "resources in its cluster. This cannot be undone. Skipped: %s",
        durationpy.to_str(settings.timeout),
        ", ".join(["Kyma", *settings.skip_crds]),
    )


@controller.reconciler
async def reconcile(kyma: Kyma, ctx: Context[Settings]) -> None:
    ctx.clear(errors)
    if not kyma.terminating and not kyma.skipped:
        async with _reporting(kyma, ctx, "SettingPurgeFinalizerFailed"):
            await ctx.add_finalizer(kyma, FINALIZER)
    if not _due(kyma, ctx):
        return
    async with _reporting(kyma, ctx, "PurgeFailed", "CleanupError"):
        if (current := await _confirmed(kyma, ctx)) is None:
            return
        if (kubeconfig := await _access(kyma, ctx)) is not None:
            await _purge(kyma, kubeconfig, ctx)
    async with _reporting(kyma, ctx, "RemovingPurgeFinalizerFailed", "PurgeFinalizerRemovalError"):
        # Others write to a Kyma while it is purged, and a conflict here would repeat the whole purge.
        if kubeconfig is not None and (current := await _confirmed(kyma, ctx)) is None:
            return
        await ctx.remove_finalizer(current, FINALIZER)


def _due(kyma: Kyma, ctx: Context[Settings]) -> bool:
    """Whether to purge now. If it is only too early, this sets the timer."""
    deleted = kyma.metadata.deletion_timestamp
    if deleted is None or kyma.skipped or FINALIZER not in kyma.metadata.finalizers:
        return False
    if (left := ctx.settings.timeout - (ctx.now - deleted)) > timedelta(0):
        ctx.requeue(left)
        return False
    return True


async def _confirmed(kyma: Kyma, ctx: Context[Settings]) -> Kyma | None:
    """The Kyma as the API server has it now, if it is still the same one and still due."""
    live = await ctx.fetch(Kyma, kyma.metadata.name)
    return live if live and live.metadata.uid == kyma.metadata.uid and _due(live, ctx) else None


async def _access(kyma: Kyma, ctx: Context[Settings]) -> SecretValue | None:
    """The remote cluster's kubeconfig, or None if the cluster is gone."""
    namespace, name = kyma.key
    if len(name) > _LABEL_LIMIT:
        return None  # No Secret can carry the label, and the server would refuse the selector.
    secrets = [one async for one in ctx.fetch_all(Secret, namespace=namespace, labels={ACCESS_LABEL: name})]
    if not secrets:
        ctx.log.info("No Secret is labelled %s=%s, so the cluster is gone", ACCESS_LABEL, name)
        return None
    names = ", ".join(secret.metadata.name for secret in secrets)
    if len(secrets) > 1:
        raise PurgeFailed(f"several Secrets are labelled {ACCESS_LABEL}={name}; keep one of {names}")
    if "config" not in secrets[0].data:
        raise PurgeFailed(f"Secret {names} has no key config: put the cluster's kubeconfig there")
    return secrets[0].data["config"]


async def _purge(kyma: Kyma, kubeconfig: SecretValue, ctx: Context[Settings]) -> None:
    ctx.count(purges)
    remote = ctx.remote(kubeconfig, str(kyma.key))
    theirs, ours = await cluster_id(remote), await cluster_id(ctx)
    if theirs == ours or not (theirs and ours):
        raise PurgeFailed("the kubeconfig does not lead to another cluster than this one: correct its Secret")
    purge = Purge(ctx, remote)
    await purge.run()
    if purge.failures:
        shown = "; ".join(purge.failures[:_FAILURES_SHOWN])
        raise PurgeFailed(f"{len(purge.failures)} of the cluster's objects or kinds failed: {shown}")
    ctx.measure(duration, ctx.elapsed())
    objects = f"{purge.stripped} object{'' if purge.stripped == 1 else 's'}"
    await ctx.emit(kyma, "Purged", f"Removed the finalizers of {objects} in the remote cluster")


@asynccontextmanager
async def _reporting(kyma: Kyma, ctx: Context[Settings], event: str, metric: str = "") -> AsyncIterator[None]:
    """Reports a failure with a Warning and in the error gauge, and lets it through to be retried."""
    try:
        yield
    except (ApiError, PurgeFailed) as error:
        if isinstance(error, Conflict) or (isinstance(error, NotFound) and not metric):
            raise  # The Kyma changed or went meanwhile.
        if metric:
            ctx.measure(
                errors,
                1,
                kyma_name=kyma.metadata.name,
                shoot=kyma.metadata.annotations.get("skr-domain", "").partition(".")[0],
                instance_id=kyma.metadata.labels.get("kyma-project.io/instance-id", ""),
                err_reason=metric,
            )
        await ctx.emit(kyma, event, str(error), warning=True)
        raise
