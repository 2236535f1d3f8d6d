"""A read or a write that cannot be honoured is an error, and never passes for an absent object."""

import asyncio
import itertools
import json
from datetime import UTC, datetime

import pytest

from decklog import (
    ApiError,
    Conflict,
    Controller,
    DecklogError,
    InvalidObject,
    Metadata,
    NotFound,
    Object,
    Resource,
    to_data,
)
from decklog.kinds import ConfigMap, Secret, Service, ServiceAccount
from decklog.manifests import crd
from tests.runtime.errands import (
    API,
    HOLD,
    NS,
    NUMBERS,
    RESULTS,
    WORK,
    AnySecret,
    Endpoints,
    Errand,
    Lease,
    Mode,
    Octopus,
    Switch,
    definition,
    errands,
    reconcile,
)
from tests.secrets.kubeconfigs import kubeconfig


@pytest.fixture(scope="module")
def rig(open_rig):
    crds = [definition("Octopus", plural="octopi"), definition("Plain", status=False), crd(Switch)]
    crds.append(definition("Cactus", plural="cacti", api="other.decklog.test/v1"))
    with open_rig(errands, crds=crds, namespaces=[NS]) as rig:
        rig.apply(Endpoints(metadata=meta("web"), subsets=[{"addresses": [{"ip": "192.0.2.1"}]}]))
        rig.apply(Secret(metadata=meta("access"), string_data={"config": kubeconfig(rig.plane)}))
        yield rig


@pytest.fixture
def run(rig):
    """Runs a coroutine function of the context as one reconcile, and returns or raises as it does."""

    def run(work):
        WORK[name := f"errand-{next(NUMBERS)}"] = work
        rig.settle()
        rig.apply(Errand(metadata=meta(name)))
        rig.wait(lambda: rig.records(name))
        if isinstance(RESULTS[name], Exception):
            raise RESULTS[name]
        return RESULTS[name]

    return run


def meta(name, **fields):
    return Metadata(namespace=NS, name=name, **fields)


async def listed(client, model, **options):
    return [obj.metadata.name async for obj in client.fetch_all(model, **options)]


async def client_of(ctx, where):
    if where == "here":
        return ctx
    return ctx.remote((await ctx.fetch(Secret, "access")).data["config"], "far")


@pytest.mark.parametrize("where", ["here", "remote"])
def test_an_irregular_plural_is_found_for_every_call(rig, run, where):
    async def work(ctx):
        client = await client_of(ctx, where)
        made = await client.create(Octopus(metadata=meta(where), arms=8))
        await client.patch(made, {"arms": 7})
        seen = (await client.fetch(Octopus, where, NS)).arms, await listed(client, Octopus, name=where)
        await client.delete(made)
        subsets = (await client.fetch(Endpoints, "web", NS)).subsets
        return *seen, await client.fetch(Octopus, where, NS), subsets

    assert run(work) == (7, [where], None, [{"addresses": [{"ip": "192.0.2.1"}]}])


def test_a_cached_kind_with_an_irregular_plural_is_watched(rig, run):
    rig.apply(Octopus(metadata=meta("cached"), arms=8))

    async def work(ctx):
        return ctx.get(Octopus, "cached").arms

    assert run(work) == rig.get(Octopus, "cached", NS)["arms"] == 8


def test_rbac_from_a_wrong_guess_is_named_as_the_cause(run):
    async def work(ctx):
        await ctx.fetch(Object.of("other.decklog.test/v1", "Cactus"), "a")

    with pytest.raises(ApiError, match='give the model plural="cacti"'):
        run(work)


@pytest.mark.parametrize(
    ("model", "error", "advice"),
    [
        (Object.of(API, "Octopus", plural="octopodes"), ApiError, 'plural="octopi"'),
        (Object.of("v1", "ConfigMap", namespaced=False), ApiError, "namespaced=True"),
        (Object.of("v1", "Node"), ApiError, "namespaced=False"),
        (Object.of("v1", "Configmap"), ApiError, 'kind="ConfigMap"'),
        (Object.of("v1", "Secret", plural="hidden"), ApiError, 'plural="secrets"'),
        (Object.of("answers.decklog.test/v2", "Plain"), NotFound, "at v1, not at v2"),
        (Object.of(API, "Unknown"), NotFound, "does not serve"),
    ],
)
@pytest.mark.parametrize("where", ["here", "remote"])
def test_a_wrong_model_is_an_error_that_says_what_to_correct(rig, run, model, error, advice, where):
    async def work(ctx):
        client = await client_of(ctx, where)
        calls = client.fetch(model, "a", NS), listed(client, model, namespace=NS)
        made = client.create(model(metadata=meta("a")))
        return await asyncio.gather(*calls, made, return_exceptions=True)

    assert [(type(found), advice in str(found)) for found in run(work)] == [(error, True)] * 3
    with pytest.raises(error, match=advice):
        rig.get(model, "a", NS)


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (Object.of(API, "Octopus", plural="octopodes"), 'plural="octopi"'),
        (Object.of("answers.decklog.test/v2", "Plain"), "at v1, not at v2"),
        (Object.of("apps/v1beta1", "Deployment"), "at v1, not at v1beta1"),
    ],
)
def test_an_optional_kind_with_a_wrong_model_stops_its_controller_and_says_why(rig, open_rig, model, advice):
    misled = Controller("misled", Errand)
    misled.reads(model, optional=True)
    misled.reconciler(reconcile)
    with open_rig(misled, namespaces=[NS], start=False) as other:
        other.start(wait_ready=False)
        other.wait(lambda: advice in other.health.problems["controller misled"], timeout_seconds=20)
        assert other.records() == []


def test_a_missing_status_subresource_is_told_from_a_missing_object(rig, run):
    async def work(ctx, kind):
        made = await ctx.create(Object.of(API, kind)(metadata=meta("status")))
        if kind == "Octopus":
            await ctx.delete(made)
        await ctx.set_status(made, phase="Done")

    with pytest.raises(ApiError, match="has no status subresource") as refusal:
        run(lambda ctx: work(ctx, "Plain"))
    assert not isinstance(refusal.value, NotFound)
    with pytest.raises(NotFound, match='"status" not found'):
        run(lambda ctx: work(ctx, "Octopus"))


def test_an_object_is_not_taken_for_gone_when_only_its_version_is(rig, run):
    model = Object.of("gone.decklog.test/v1", "Relic")
    rig.install(relics := crd(model, strict=False))
    rig.apply(model(metadata=meta("a", finalizers=[HOLD])))

    def withdraw() -> None:
        versions = [relics["spec"]["versions"][0] | {"served": False}]
        rig.patch("crd", "relics.gone.decklog.test", {"spec": {"versions": versions}})
        rig.wait(lambda: "Relic" not in [found.kind.kind for found in rig._discover()])

    async def work(ctx):
        relic = await ctx.fetch(model, "a")
        await ctx.effect(withdraw)
        calls = ctx.delete(relic), ctx.remove_finalizer(relic, HOLD), ctx.fetch(model, "a")
        return await asyncio.gather(*calls, return_exceptions=True)

    assert ["does not serve" in str(found) for found in run(work)] == [True] * 3


@pytest.mark.parametrize("call", ["get", "list", "ensure"])
def test_the_cache_does_not_answer_for_a_namespace_that_is_not_watched(rig, run, call):
    async def work(ctx):
        if call == "ensure":
            return await ctx.ensure(ConfigMap(metadata=Metadata(namespace="default", name="a")), owned=False)
        return (
            ctx.get(ConfigMap, "a", "default") if call == "get" else ctx.list(ConfigMap, namespace="default")
        )

    mark = rig.mark()
    with pytest.raises(ApiError, match="add --watch-namespace default"):
        run(work)
    assert rig.writes(since=mark) == []


def test_a_mapping_that_reads_outside_the_watched_namespaces_is_reported(rig, caplog):
    rig.apply(ServiceAccount(metadata=meta("curious", labels={"in": "default"})))
    rig.settle()
    assert "add --watch-namespace default" in caplog.text


def test_a_list_names_an_object_that_does_not_fit_unless_told_to_skip_it(rig, run):
    class Armed(Resource, api=API, kind="Octopus"):
        arms: int

    for name, arms in (("fits", 8), ("misfit", "many")):
        rig.apply(Octopus(metadata=meta(name, labels={"mixed": "yes"}), arms=arms))

    async def work(ctx, **options):
        return [found.metadata.name for found in ctx.list(Armed, labels={"mixed": "yes"}, **options)]

    with pytest.raises(InvalidObject, match="misfit does not fit.*skip_invalid"):
        run(work)
    assert run(lambda ctx: work(ctx, skip_invalid=True)) == ["fits"]


def test_a_lease_takes_a_datetime_and_is_then_left_alone(rig, run):
    noon = datetime(2030, 1, 2, 12, tzinfo=UTC)

    async def work(ctx):
        for _ in range(2):
            lease = await ctx.ensure(Lease(metadata=meta("timed"), spec={"acquireTime": noon}))
        return (await ctx.patch(lease, {"spec": {"renewTime": noon.replace(microsecond=5)}})).spec

    mark = rig.mark()
    assert run(work) == {
        "acquireTime": "2030-01-02T12:00:00.000000Z",
        "renewTime": "2030-01-02T12:00:00.000005Z",
    }
    assert len(rig.writes(since=mark)) == 2


def test_ensure_reaches_a_none_whose_field_has_another_default(rig, run):
    async def work(ctx):
        wanted = (Switch(metadata=meta("a"), spec=Mode(mode=mode)) for mode in (None, "b", None, None))
        return [(await ctx.ensure(switch)).spec.mode for switch in wanted]

    mark = rig.mark()
    assert (run(work), len(rig.writes(since=mark))) == ([None, "b", None, None], 3)


def test_set_status_refuses_a_none_that_would_come_back_as_the_default(run):
    async def work(ctx):
        await ctx.set_status(await ctx.create(Switch(metadata=meta("status"), spec=Mode())), mode=None)

    with pytest.raises(DecklogError, match="status.mode cannot be set to None"):
        run(work)


def test_ensure_refuses_a_path_that_can_never_match(run):
    with pytest.raises(DecklogError, match="write binaryData"):
        run(lambda ctx: ctx.ensure(ConfigMap(metadata=meta("paths")), exact=["binary_data"]))


def test_an_untyped_secret_is_copied_by_its_handles_and_shows_no_value(rig, run):
    noted = meta("source", annotations={"note": "hush-note"})
    source = rig.apply(Secret(metadata=noted, string_data={"password": "hush-value"}))

    async def work(ctx):
        read = await ctx.fetch(AnySecret, "source")
        await ctx.ensure(AnySecret(metadata=meta("copy"), data=read.data))
        return to_data(read)

    shown = run(work)
    assert shown.keys() == {"metadata", "type", "data"}
    assert rig.get(Secret, "copy", NS)["data"] == source["data"]
    everything = json.dumps(shown) + repr(rig.records())
    assert [text for text in ("hush", source["data"]["password"]) if text in everything] == []


EDITS = {
    "nobody": None,
    "change": {"data": {"theirs": "2"}},
    "removal": {"data": {"theirs": None}},
    "finalizer": {"metadata": {"finalizers": [HOLD]}},
}
FORCED = {
    "patch": lambda ctx, obj: ctx.patch(obj, {"data": {"forced": "1"}}, force=True),
    "no change": lambda ctx, obj: ctx.patch(obj, {"data": {"ours": "1"}}, force=True),
    "delete": lambda ctx, obj: ctx.delete(obj, force=True),
}
PLAIN = {
    "patch": lambda ctx, obj: ctx.patch(obj, {"data": {"theirs": "lost"}}),
    "labels": lambda ctx, obj: ctx.set_labels(obj, {"a": "b"}),
    "finalizer": lambda ctx, obj: ctx.remove_finalizer(obj, HOLD),
    "delete": lambda ctx, obj: ctx.delete(obj),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_plain_write_after_a_forced_one_conflicts_only_if_someone_else_wrote(rig, run, edit):
    orders = {f"{edit}-{n}": order for n, order in enumerate(itertools.product(FORCED, PLAIN))}
    for name in orders:
        held = meta(name, finalizers=[HOLD, "decklog.test/other"])
        rig.create(ConfigMap(metadata=held, data={"ours": "1", "theirs": "1"}))

    def interfere(name: str) -> None:
        if EDITS[edit]:
            rig.patch(ConfigMap, name, EDITS[edit], NS)

    async def work(ctx):
        conflicts = []
        for name, (forced, plain) in orders.items():
            read = ctx.get(ConfigMap, name)
            await ctx.effect(interfere, name)
            await FORCED[forced](ctx, read)
            try:
                await PLAIN[plain](ctx, read)
            except Conflict:
                conflicts.append(name)
        return conflicts

    assert run(work) == (list(orders) if EDITS[edit] else [])


@pytest.mark.parametrize("editor", ["another key", "an apply that drops a field", "a Secret's value"])
def test_an_edit_that_names_no_new_manager_is_not_overwritten_after_a_forced_write(rig, run, editor):
    name = f"unnamed-{len(editor)}"
    model, first, edit = {
        "another key": (ConfigMap, {"data": {"a": "1"}}, {"data": {"b": "theirs"}}),
        "an apply that drops a field": (Service, {"spec": {"ports": [{"port": 80, "targetPort": 1}]}}, None),
        "a Secret's value": (Secret, {"string_data": {"a": "1"}}, {"stringData": {"a": "theirs"}}),
    }[editor]
    manager = rig.controllers[0].field_manager
    rig.apply(model(metadata=meta(name), **first))

    def interfere() -> None:
        if edit:
            rig.patch(model, name, edit, NS, manager=manager)
        else:
            rig.apply(Service(metadata=meta(name), spec={"ports": [{"port": 80}]}))

    async def work(ctx):
        read = await ctx.fetch(model, name)
        await ctx.effect(interfere)
        await ctx.patch(read, {"metadata": {"labels": {"forced": "1"}}}, force=True)
        await ctx.set_labels(read, {"plain": "1"})

    with pytest.raises(Conflict):
        run(work)


def test_a_forced_status_does_not_let_a_plain_patch_overwrite_an_edit(rig, run):
    def interfere() -> None:
        rig.patch(Octopus, "edited", {"spec": {"size": "theirs"}}, NS)

    async def work(ctx):
        read = await ctx.create(Octopus(metadata=meta("edited"), spec={"size": "first"}))
        await ctx.effect(interfere)
        answer = await ctx.set_status(read, force=True, phase="Seen")
        await ctx.set_labels(answer, {"seen": answer.spec["size"]})
        await ctx.patch(read, {"spec": {"size": "ours"}})

    with pytest.raises(Conflict):
        run(work)
    stored = rig.get(Octopus, "edited", NS)
    assert (stored["spec"], stored["metadata"]["labels"]) == ({"size": "theirs"}, {"seen": "theirs"})


def test_a_reconcile_does_not_conflict_with_its_own_deletion_or_with_what_the_server_added(rig, run):
    async def work(ctx):
        service = await ctx.create(Service(metadata=meta("own"), spec={"ports": [{"port": 80}]}))
        spec = {"type": "NodePort", "externalTrafficPolicy": "Local"}
        assert (await ctx.patch(service, {"spec": spec}, force=True)).spec.ports[0].node_port
        await ctx.set_labels(service, {"a": "b"})
        held = await ctx.create(ConfigMap(metadata=meta("own", finalizers=[HOLD])))
        await ctx.delete(held)
        await ctx.remove_finalizer(held, HOLD)
        return await ctx.fetch(ConfigMap, "own")

    assert run(work) is None
