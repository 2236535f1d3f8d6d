"""Fields of other kinds than Secret, which a controller keeps out of its records."""

import msgspec
import pytest

from decklog import (
    AdmissionContext,
    ApiError,
    Context,
    Controller,
    DecklogError,
    Denied,
    Model,
    Resource,
    replace,
)
from decklog.kinds import ConfigMap, Namespace, Secret

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class Login(Model):
    name: str
    password: str = ""


class Logins(Model):
    logins: list[Login]


class Locker(Resource, api="secret-fields.decklog.dev/v1", crd=True):
    spec: Logins


lockers = Controller("lockers", ConfigMap)
lockers.secret_fields(Locker, "spec.logins[*].password")
lockers.allow(Locker, "get", "list", "patch")


@lockers.mutates(Locker)
async def order(locker: Locker, ctx: AdmissionContext) -> Locker:
    logins = sorted(locker.spec.logins, key=lambda login: login.name)
    if "copy" in locker.metadata.labels:
        logins.append(Login(name="z", password=logins[0].password))
    return replace(locker, spec=Logins(logins=logins))


@lockers.validates(Locker)
async def keep(locker: Locker, ctx: AdmissionContext) -> None:
    if ctx.old and ctx.old.spec != locker.spec:
        raise Denied("the logins cannot change")


@lockers.reconciler
async def label(config: ConfigMap, ctx: Context) -> None:
    async for locker in ctx.fetch_all(Locker, namespace=config.metadata.namespace):
        await ctx.fetch(Locker, locker.metadata.name)
        labelled = await ctx.set_labels(locker, {"seen": "yes"})
        for changes, why in (
            ({"spec": labelled.spec}, "the mask"),
            ({"spec": {"logins": [{"name": "a", "password": "hush-3"}]}}, "sets a secret field"),
        ):
            with pytest.raises(DecklogError, match=why):
                await ctx.patch(labelled, changes)


def test_values_reach_no_record_and_stay_in_the_object(open_rig, here):
    first, second = {"name": "a", "password": "hush-1"}, {"name": "b", "password": "hush-2"}
    metadata = {"name": "a", "namespace": here, "annotations": {LAST_APPLIED: "hush-1"}}
    with open_rig(lockers, namespaces=[here]) as rig:
        kind = {"apiVersion": Locker.__kind__.api_version, "kind": "Locker"}
        rig.create(kind | {"metadata": metadata, "spec": {"logins": [second, first]}})
        with pytest.raises(ApiError, match="the logins cannot change"):
            rig.patch("lockers", "a", {"spec": {"logins": [first | {"password": "hush-4"}, second]}}, here)
        with pytest.raises(ApiError, match="failed with DecklogError"):
            rig.patch("lockers", "a", {"metadata": {"labels": {"copy": "yes"}}}, here)
        rig.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": here}})
        rig.settle()

        stored = rig.get("lockers", "a", here)
        assert stored["spec"]["logins"] == [first, second]
        assert stored["metadata"].items() >= (metadata | {"labels": {"seen": "yes"}}).items()
        assert {record.outcome for record in rig.records()} == {"ok"}
        recorded = msgspec.msgpack.encode([*rig.records(), *rig.reviews()])
        assert b'"password":"[secret] 2"' in recorded and b"hush" not in recorded


def test_path_that_lacks_its_brackets_still_masks():
    (controller := Controller("a", Namespace)).secret_fields(Locker, "spec.logins.password")
    (body,) = controller.masking.masked(Locker.__kind__, b'{"spec":{"logins":[{"password":"hush"}]}}')
    assert body == b'{"spec":{"logins":[{"password":"[secret]"}]}}'


def test_kind_cannot_be_cached_too():
    with pytest.raises(DecklogError, match="cannot cache lockers"):
        Controller("a", Locker).secret_fields(Locker, "spec")
    (controller := Controller("a", Namespace)).secret_fields(Locker, "spec")
    with pytest.raises(DecklogError, match="cannot cache lockers"):
        controller.reads(Locker, metadata_only=True)
    with pytest.raises(DecklogError, match="another kind than Secret"):
        controller.secret_fields(Secret, "data")
