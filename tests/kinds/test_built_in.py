"""The models of built-in kinds, against the API server that they are generated from."""

import json
import random
import subprocess
import sys

import pytest

from decklog import ApiError, Metadata, Model, Object, OpenResource, Resource, kinds, to_data
from decklog.data.builtin import METADATA_FIELDS, MICRO_TIMES, TOP_LEVEL_FIELDS, usual_plural
from decklog.kinds.events.v1 import Event
from decklog.manifests import crd, is_custom
from decklog.models.resource import camel_case, from_json, kind_of, manifest
from tests.apply.manifests import MAKERS
from tests.kinds.generate import PACKAGE, ROOT, write
from tests.kinds.objects import dry_run, random_manifest

HAND_WRITTEN = {"__init__.py", "meta.py"}
MODELS = [getattr(kinds, name) for name in kinds.__all__]
KINDS = {kind_of(model).kind: model for model in MODELS if issubclass(model, OpenResource)}


def files(folder):
    found = {str(path.relative_to(folder)): path for path in (*folder.rglob("*.py"), *folder.rglob("*.pyi"))}
    return {name: path.read_text() for name, path in found.items() if name not in HAND_WRITTEN}


def without_nulls(data):
    if isinstance(data, dict):
        return {key: without_nulls(value) for key, value in data.items() if value is not None}
    return [without_nulls(entry) for entry in data] if isinstance(data, list) else data


def assert_written_as_read(model, data):
    written = manifest(from_json(model, json.dumps(data).encode()))
    for whole in (written, expected := without_nulls(data)):
        for name in ("metadata", "apiVersion", "kind"):  # The entries of a list lack the last two.
            whole.pop(name, None)
    assert without_nulls(written) == expected


async def test_the_generated_modules_are_current(control_plane, tmp_path):
    await write(control_plane, tmp_path)
    assert files(tmp_path) == files(PACKAGE), "decklog/kinds is stale: run `make kinds`, and commit it"


def test_every_served_kind_has_a_model_with_its_plural_and_scope(control_plane):
    rows = [row.split() for row in control_plane.kubectl("api-resources", "--no-headers").splitlines()]
    served = {(api, kind, plural, scope == "true") for plural, *_, api, scope, kind in rows}
    known = {kind_of(model) for model in (*KINDS.values(), Event)}
    built_in = {row for row in served if not is_custom(kind_of(Object.of(*row[:2])))}
    assert {(kind.api_version, kind.kind, kind.plural, kind.namespaced) for kind in known} == built_in


@pytest.mark.parametrize(
    "name",
    ["APIService", "ClusterRole", "ClusterRoleBinding", "FlowSchema", "Lease", "Namespace", "PriorityClass"],
)
def test_what_the_server_starts_with_is_written_as_it_was_read(cluster, name):
    for obj in cluster.wait(lambda: cluster.list(KINDS[name])):
        assert_written_as_read(KINDS[name], obj)


@pytest.mark.parametrize("name", sorted(MAKERS.keys() & KINDS.keys()))
def test_a_manifest_and_the_servers_answer_are_written_as_they_were_read(cluster, name):
    for seed in range(3):
        given = random_manifest(name, random.Random(seed))
        assert_written_as_read(KINDS[name], given)
        assert_written_as_read(KINDS[name], dry_run(cluster, given))


def test_a_name_loads_only_the_modules_that_it_needs():
    code = "import sys; from decklog.kinds import ConfigMap; print(*sorted(sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert [name.removeprefix("decklog.kinds.") for name in loaded if name.startswith("decklog.kinds.")] == [
        "_names",
        "core",
        "core.basics",
        "meta",
    ]
    with pytest.raises(ImportError):
        from decklog.kinds import Deploymnet  # noqa: F401


class TaskSpec(Model):
    job: kinds.JobSpec
    claims: list[kinds.PersistentVolumeClaim] = []
    service: kinds.ServiceSpec | None = None


class TaskStatus(Model):
    service: kinds.ServiceStatus | None = None


class Task(Resource, api="typed.example.com/v1", crd=True):
    spec: TaskSpec
    status: TaskStatus = TaskStatus()


def task(**container):
    pod = {"restartPolicy": "Never", "containers": [container]}
    job = {"backoffLimit": 0, "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod}}
    return {
        "apiVersion": "typed.example.com/v1",
        "kind": "Task",
        "metadata": {"name": "a"},
        "spec": {"job": job},
    }


@pytest.fixture(scope="module")
def try_task(cluster, control_plane):
    # Unlike `create`, this must also fit the CRD into an annotation.
    control_plane.kubectl("apply", "-f-", stdin=json.dumps(crd(Task)))
    cluster.install(crd(Task))
    yield lambda obj: dry_run(cluster, obj)
    cluster.delete(kinds.CustomResourceDefinition, "tasks.typed.example.com")


def test_an_embedded_spec_passes_through_a_crd_into_a_job(try_task, cluster):
    given = task(
        name="main",
        image="busybox",
        resources={"limits": {"cpu": 1, "memory": "1.5Gi"}},
        livenessProbe={"httpGet": {"port": "web"}},
        readinessProbe={"tcpSocket": {"port": 80}},
    )
    stored = try_task(given)
    assert stored["spec"] == given["spec"]
    job = kinds.Job(
        metadata=Metadata(name="typed"), spec=from_json(Task, json.dumps(stored).encode()).spec.job
    )
    assert to_data(job.spec) == given["spec"]["job"]
    assert dry_run(cluster, manifest(job))["spec"]["backoffLimit"] == 0


@pytest.mark.parametrize(
    ("container", "problem"),
    [
        ({"image": "a"}, r"containers\[0\].name: Required"),
        ({"name": "a", "imgae": "a"}, "unknown field"),
        ({"name": "a", "tty": "yes"}, "must be of type boolean"),
        ({"name": "a", "resources": {"limits": {"cpu": "a lot"}}}, "limits.cpu in body should match"),
    ],
)
def test_the_server_checks_an_embedded_spec(try_task, container, problem):
    with pytest.raises(ApiError, match=problem):
        try_task(task(**container))


def test_the_server_takes_the_schema_of_every_kind_that_a_crd_can_hold(cluster):
    fields = {
        name.lower(): model | None
        for name, model in KINDS.items()
        if name not in ("CustomResourceDefinition", "Secret")
    }
    # One kind stands for all that have a Pod's template, which is most of the work.
    for name in (
        "cronjob",
        "daemonset",
        "deployment",
        "job",
        "podtemplate",
        "replicaset",
        "replicationcontroller",
    ):
        del fields[name]
    body = {"__annotations__": fields} | dict.fromkeys(fields)
    definition = crd(type(Resource)("Everything", (Resource,), body, api="typed.example.com/v1", crd=True))
    answer = dry_run(cluster, definition)
    assert answer["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"].keys() >= fields.keys()


def test_the_tables_of_built_in_kinds_agree_with_the_server(cluster, control_plane):
    served = [found.kind for found in cluster._discover()]
    built_in = [kind for kind in served if not is_custom(kind)]
    assert [kind for kind in built_in if usual_plural(kind.group, kind.kind) != kind.plural] == []
    schemas = json.loads(control_plane.kubectl("get", "--raw", "/openapi/v2"))["definitions"]
    own = {name: schema for name, schema in schemas.items() if name.startswith("io.k8s.api")}
    assert set(own["io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"]["properties"]) == set(METADATA_FIELDS)
    top_level, micro_times = set(), set()
    for schema in own.values():
        fields = schema.get("properties", {})
        micro_times |= {name for name in fields if fields[name].get("$ref", "").endswith(".MicroTime")}
        if "x-kubernetes-group-version-kind" in schema and "ObjectMeta" in str(fields.get("metadata")):
            top_level |= fields.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}
    assert top_level == set(map(camel_case, TOP_LEVEL_FIELDS))
    assert "renewTime" in micro_times <= {path[-1] for paths in MICRO_TIMES.values() for path in paths}
