"""Deletes members and follows them until they are gone (Capsule's namespaces.go)."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from decklog import ApiError, Condition, DecklogError, NotFound, Object
from decklog.kinds import Namespace, Pod

from .members import Member
from .models import tenants_of
from .steps import Ctx, Problems, for_each

_RECHECK = timedelta(seconds=2)
_METHOD_NOT_ALLOWED = 405


def _terminating(reason: str, message: str) -> Condition:
    # Capsule's webhooks expect False here, however far termination has come.
    return Condition.of("Terminating", False, reason, message)


_FINALIZING = _terminating("Terminating", "waiting for namespace finalization")


async def delete_members(ctx: Ctx, members: Sequence[Member]) -> None:
    """Delete each member that the API server, and not only the cache, says is still the Tenant's."""

    async def delete(member: Member) -> None:
        with member.problems.step():
            live = await ctx.fetch(Namespace, member.name)
            if live is None or ctx.key.name not in tenants_of(live):
                raise NotFound(f"namespace {member.name} is no longer a member")
            if (first := tenants_of(live)[0]) != ctx.key.name:
                raise DecklogError(f"it also belongs to Tenant {first}: remove one of its owner references")
            if not live.terminating:
                await ctx.delete(live)
            member.termination = _FINALIZING

    await for_each(ctx, [member for member in members if not member.namespace.terminating], delete)


async def follow_termination(ctx: Ctx, members: Sequence[Member]) -> None:
    """Say what each terminating member waits for. A failure here shows only in that member's condition."""
    overdue = []

    async def look(member: Member) -> None:
        member.termination = _FINALIZING
        try:
            if await _has_pods(ctx, member):
                member.termination = _terminating("PendingUnmanagedContent", "waiting for pods to finalize")
            elif _is_overdue(ctx, member.namespace):
                overdue.append(member)
        except ApiError as error:
            member.termination = _terminating("Failed", str(error))

    leaving = [member for member in members if member.termination or member.namespace.terminating]
    if leaving:
        ctx.requeue(_RECHECK)
    await for_each(ctx, leaving, look)
    for member in sorted(overdue, key=lambda member: member.name):
        problems = Problems()
        with problems.step():
            await _clean_up(ctx, member, problems)
        if problems.failures:
            member.termination = _terminating("Failed", problems.message(500))


async def _has_pods(ctx: Ctx, member: Member) -> bool:
    pods = ctx.fetch_all(Pod, namespace=member.name, metadata_only=True, page_size=1)
    return await anext(pods, None) is not None


def _is_overdue(ctx: Ctx, namespace: Namespace) -> bool:
    grace, since = ctx.settings.cleanup_grace_seconds, namespace.metadata.deletion_timestamp
    return grace is not None and since is not None and (ctx.now - since).total_seconds() >= grace


async def _clean_up(ctx: Ctx, member: Member, problems: Problems) -> None:
    """Delete all but Pods in a terminating namespace, and clear their finalizers."""
    models = [
        Object.of_kind(resource.kind)
        for resource in await ctx.discover()
        if resource.preferred and resource.kind.namespaced and {"list", "patch"} <= set(resource.verbs)
        if (resource.kind.group, resource.kind.plural) != ("", "pods")
    ]
    remaining: list[Object] = []

    async def find(model: type[Object]) -> None:
        with problems.step(model.__name__):
            try:
                remaining.extend(
                    [o async for o in ctx.fetch_all(model, namespace=member.name, metadata_only=True)]
                )
            except ApiError as error:
                if error.code != _METHOD_NOT_ALLOWED:
                    raise

    async def remove(obj: Object) -> None:
        with problems.step(f"{type(obj).__name__} {obj.metadata.name}"), suppress(NotFound):
            if not obj.terminating:
                await ctx.delete(obj, force=True)
            if obj.metadata.finalizers:
                await ctx.patch(obj, {"metadata": {"finalizers": None}}, force=True)

    await for_each(ctx, models, find)
    # Checked after listing: the name may since have gone to a new namespace, whose objects these would be.
    live = await ctx.fetch(Namespace, member.name)
    if live is not None and live.metadata.uid == member.namespace.metadata.uid:
        await for_each(ctx, sorted(remaining, key=lambda obj: obj.metadata.uid), remove)
