"""Reconciles a Tenant (Capsule's manager.go).

A full reconcile runs every step. A short one is enough when only quota usage or classes have changed, and
runs only the steps for those.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from decklog import Condition, Conflict

from . import declaration
from .access import find_owners, find_promotions, plan_bindings
from .children import ensure_child, plan_policies, prune
from .classes import find_classes
from .declaration import CLASS, LEDGER, MEMBER, QUOTA
from .limits import quotas
from .limits.counts import limited_resources, sync_counts
from .members import READY, RECONCILING, Member, cordoned, find_members
from .metadata import common_metadata, sync_metadata
from .models import (
    ENFORCED,
    NAME_LABEL,
    Child,
    LimitRange,
    NetworkPolicy,
    ResourceQuota,
    RoleBinding,
    RuleStatus,
    Space,
    Tenant,
    TenantWithStatus,
)
from .rules import Rules, is_templated, sync_rule_quotas
from .steps import Ctx, Problems, for_each
from .termination import delete_members, follow_termination

FINALIZER = "controller.projectcapsule.dev/finalize"

# A full reconcile reads every member and rewrites a status that lists them all. Were there one for each
# namespace that arrives, the cost would grow with the square of their number. So a large Tenant
# gathers such changes for a time that grows as the reconcile does.
_LARGE = 32
_GATHER_PER_MEMBER = timedelta(milliseconds=5)


async def reconcile(tenant: Tenant, ctx: Ctx) -> None:
    problems = Problems()
    if ctx.only(*_short_tags(tenant)):
        await _reconcile_briefly(ctx, tenant, problems)
    else:
        await _reconcile_fully(ctx, tenant, problems)
    problems.raise_any()


def _short_tags(tenant: Tenant) -> list[str]:
    if tenant.status.observed_generation != tenant.metadata.generation:
        return []
    tags = [QUOTA, LEDGER] if is_templated(tenant) else [QUOTA, LEDGER, CLASS]
    return [*tags, MEMBER] if tenant.status.size > _LARGE else tags


async def _reconcile_briefly(ctx: Ctx, tenant: Tenant, problems: Problems) -> None:
    """If this fails, the retry is a full reconcile, which also reports the failure in the status."""
    tags = {trigger.tag for trigger in ctx.triggers}
    if MEMBER in tags:
        ctx.requeue(tenant.status.size * _GATHER_PER_MEMBER)
    if tenant.terminating:
        return
    if tags & {QUOTA, LEDGER}:
        await quotas.sync_usage(ctx, tenant, problems, has_ledger=LEDGER in tags)
        if limited_resources(tenant):
            spaces = _stored(ctx).status.spaces
            ready = {space.name for space in spaces if Condition.holds(space.conditions, "Ready")}
            await sync_counts(ctx, tenant, ready, problems)
    if CLASS in tags:
        await ctx.set_status(tenant, classes=find_classes(ctx, tenant, problems))


def _stored(ctx: Ctx) -> TenantWithStatus:
    if (stored := ctx.get(TenantWithStatus, ctx.key.name)) is None:
        raise Conflict(f"Tenant {ctx.key} was deleted during the reconcile", 409)
    return stored


async def _reconcile_fully(ctx: Ctx, tenant: Tenant, problems: Problems) -> None:
    stored = _stored(ctx)
    members = find_members(ctx, tenant, stored.status.spaces)
    status: dict[str, Any] = {
        "state": "Terminating" if tenant.terminating else "Cordoned" if tenant.spec.cordoned else "Active",
        "size": len(members),
        "namespaces": sorted(member.name for member in members),
    }
    if tenant.terminating:
        await _dismantle(ctx, tenant, members, problems)
        if not members and not (problems.failures or problems.race):
            await ctx.remove_finalizer(tenant, FINALIZER)
            if set(tenant.metadata.finalizers) <= {FINALIZER}:
                return  # It is gone.
    else:
        with problems.step("the Tenant's label and finalizer"):
            await _mark(ctx, tenant, bool(members))
        if problems.race:
            return  # The spec in hand is out of date.
        await _build(ctx, tenant, members, status, problems)
    for member in members:
        problems.include(member.problems, member.subject)

    spaces = [member.status(ctx) for member in members]
    conditions = [cordoned(tenant.spec.cordoned, "Tenant")]
    # No retry can mend these, so they are not among the problems.
    unenforced = [each.message for each in stored.status.conditions if each.type == ENFORCED]
    if problems.failures or unenforced:
        message = "; ".join(filter(None, (*unenforced, problems.message())))
        conditions.insert(0, Condition.of("Ready", False, "Failed", message))
    elif not problems.race:
        conditions.insert(0, READY)
    elif (stored.status.observed_generation, stored.status.spaces) != (tenant.metadata.generation, spaces):
        conditions.insert(0, RECONCILING)
    status |= {"spaces": spaces, "observed_generation": tenant.metadata.generation}
    fields: dict[str, Any] = {name: None if value == [] else value for name, value in status.items()}
    # Forced, because `spaces` is the only record of the keys just applied, and a conflict would lose it.
    saved = await ctx.set_status(stored, *conditions, force=True, **fields)
    if saved.status != stored.status and is_templated(tenant):
        ctx.requeue(timedelta(seconds=1))  # Templates may read the conditions and spaces just written.
    _measure(ctx, saved.status.conditions, spaces)


async def _mark(ctx: Ctx, tenant: Tenant, has_members: bool) -> None:
    meta, changes = tenant.metadata, dict[str, Any]()
    if meta.labels.get(NAME_LABEL) != meta.name:
        changes["labels"] = {NAME_LABEL: meta.name}
    hold = has_members or any(rule.quota for rule in tenant.spec.rules)
    if hold != (FINALIZER in meta.finalizers):
        others = [name for name in meta.finalizers if name != FINALIZER]
        changes["finalizers"] = [*others, FINALIZER] if hold else others
    if changes:
        await ctx.patch(tenant, {"metadata": changes})


async def _dismantle(ctx: Ctx, tenant: Tenant, members: Sequence[Member], problems: Problems) -> None:
    # With --cascade=orphan, the garbage collector is about to release the members.
    if "orphan" not in tenant.metadata.finalizers:
        await delete_members(ctx, members)
    await follow_termination(ctx, members)
    await sync_rule_quotas(ctx, tenant, problems)
    ctx.clear(declaration.USAGE, declaration.LIMIT)


async def _build(
    ctx: Ctx, tenant: Tenant, members: Sequence[Member], status: dict[str, Any], problems: Problems
) -> None:
    """Write all that a live Tenant asks for, and add what follows from it to `status`."""
    live = [member for member in members if not member.namespace.terminating]
    common = common_metadata(tenant)

    async def label(member: Member) -> None:
        with member.problems.step():
            await sync_metadata(ctx, tenant, common, member)

    # Labels come first, because every rule selects by them.
    await for_each(ctx, live, label)
    status["owners"] = find_owners(ctx, tenant, members, problems)
    status["promotions"] = find_promotions(ctx, tenant, members, problems)
    status["classes"] = find_classes(ctx, tenant, problems)
    rules = Rules(ctx, tenant, status)
    pools = quotas.find_pools(ctx, tenant, status["namespaces"], problems)
    policies = plan_policies(tenant)
    bindings = plan_bindings(tenant, members, status["owners"], status["promotions"], problems)

    async def write_rules(member: Member) -> None:
        with member.problems.step():
            await ensure_child(ctx, rules.status_of(member), member.name)

    async def write(task: tuple[Member, quotas.Pool | Child]) -> None:
        member, wanted = task
        with problems.step(member.subject):
            if isinstance(wanted, quotas.Pool):
                # A failed member still draws on the shared quota, so its allowance must keep up.
                await (wanted.ensure if member.ready else wanted.adjust)(ctx, member.name)
            elif member.ready:
                await ensure_child(ctx, wanted, member.name)

    await sync_rule_quotas(ctx, tenant, problems)
    # The writes of a stage go side by side, also those of one member. Its rules decide whether it is ready,
    # and access is granted last, once the limits are in place.
    await for_each(ctx, [member for member in live if member.ready], write_rules)
    limits: list[quotas.Pool | Child] = [*pools, *policies]
    await for_each(ctx, [(member, limit) for member in live for limit in limits], write)
    await for_each(ctx, [(member, binding) for member in live for binding in bindings[member.name]], write)
    await _prune(ctx, tenant, bindings, problems)
    await follow_termination(ctx, members)
    await sync_counts(ctx, tenant, {member.name for member in members if member.ready}, problems)
    quotas.report(ctx, tenant, pools, len(members))


async def _prune(
    ctx: Ctx, tenant: Tenant, bindings: dict[str, list[RoleBinding]], problems: Problems
) -> None:
    hashes = {
        name: {each.metadata.labels[each.marker] for each in wanted} for name, wanted in bindings.items()
    }
    await prune(ctx, RoleBinding, hashes, problems)
    for model, count in (
        (LimitRange, len(tenant.spec.limit_ranges.items)),
        (NetworkPolicy, len(tenant.spec.network_policies.items)),
        (ResourceQuota, len(tenant.spec.resource_quotas.items)),
        (RuleStatus, 0),
    ):
        await prune(ctx, model, dict.fromkeys(bindings, frozenset(map(str, range(count)))), problems)


def _measure(ctx: Ctx, conditions: Sequence[Condition], spaces: Sequence[Space]) -> None:
    tenant, reported = ctx.key.name, ("Ready", "Cordoned")
    ctx.clear(declaration.RELATIONSHIP, declaration.NAMESPACE_CONDITION)
    ctx.measure(declaration.NAMESPACE_COUNT, len(spaces), tenant=tenant)
    for condition in conditions:
        if condition.type in reported:
            ctx.measure(
                declaration.CONDITION, condition.status == "True", tenant=tenant, condition=condition.type
            )
    for space in spaces:
        labels = {"tenant": tenant, "target_namespace": space.name}
        ctx.measure(declaration.RELATIONSHIP, 1, **labels)
        for name in reported:
            holds = Condition.holds(space.conditions, name)
            ctx.measure(declaration.NAMESPACE_CONDITION, holds, condition=name, **labels)
