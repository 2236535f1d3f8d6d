"""What the commands and views say, against what really happened on an API server."""

import time
from datetime import UTC, datetime

import pytest

from decklog.errors import DecklogError
from decklog.kinds import ConfigMap, Job, Secret, ServiceAccount
from decklog.store.db import contents, packs, schema
from decklog.testing import wait
from tests.truth.safes import HOLD, Safe, gate, safes


def now():
    time.sleep(0.005)  # A time on the command line includes the rest of its millisecond.
    moment = datetime.now(UTC).isoformat()
    time.sleep(0.005)
    return moment


def labelled(**labels):
    return {"labels": labels}


def test_secret_is_put_down_to_its_reconcile_and_an_edit_of_it_to_its_manager(scene):
    scene.make("vault", value="MARKER-one", does=["secret"])
    made = ("asked", "vault", scene.sender("create", "secrets", "vault"))
    assert scene.why("secret/vault") == [made, ("triggered", "vault", ["dana"]), "outside"]

    scene.edit(Secret, "vault", "frank", metadata=labelled(team="oil"))
    scene.settle()
    assert scene.why("secret/vault") == [("asked", "vault", ["frank"]), "outside"]
    assert scene.why("secret/vault", "data.token")[0] == made

    scene.edit(Secret, "vault", "erin", stringData={"token": "MARKER-erin"})
    scene.settle()
    repaired = ("asked", "vault", repair := scene.sender("patch", "secrets", "vault"))
    assert scene.why("secret/vault", "data.token") == [repaired, ("undone", "vault", ["erin"]), "outside"]
    assert scene.why("secret/vault", "data.user")[0] == made
    (write,) = scene.json("show", repair)["writes"]
    assert [change["path"] for change in write["changes"]] == ["data.token"]


@pytest.fixture
def all_secrets(scene):
    with scene.keeping_all(Secret):
        yield


def test_rotated_secret_is_said_to_have_changed_and_by_whom(scene, all_secrets):
    scene.create("Secret", "loose", "dana", stringData={"token": "MARKER-1", "user": "MARKER-user"})
    scene.settle()
    time.sleep(1)  # managedFields counts whole seconds, and must show that erin wrote after dana.
    for value in ("MARKER-2", "MARKER-3"):  # The second time, the key does not pass to another manager.
        before = now()
        scene.edit(Secret, "loose", "erin", stringData={"token": value})
        scene.settle()
        said = "~ data.token: changed; values are not recorded (field manager erin)\n"
        assert scene.text("diff", "secret/loose", "--from", before) == said
        assert said in scene.text("why", "secret/loose", "data.token")
    assert scene.why("secret/loose", "data.token") == [("asked", "loose", ["erin"]), "outside"]
    assert scene.why("secret/loose", "data.user") == [("asked", "loose", ["dana"]), "outside"]
    assert "is the same" in scene.text("diff", "secret/loose", "--from", before, "--field", "data.user")
    assert "Neither version" in scene.text("diff", "secret/loose", "--from", before, "--field", "data.none")


def test_keys_applied_as_string_data_get_no_false_removal_or_author(scene, all_secrets):
    """The API server keeps the value of one that is left out, and the manager of one that is removed."""

    def apply(**values):
        metadata = {"namespace": scene.namespace, "name": "applied"}
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}
        scene.rig.apply(body, manager="dana")
        scene.settle()

    apply(token="MARKER-1", user="MARKER-user")
    before = now()
    apply(token="MARKER-1")
    assert "user" in scene.rig.get(Secret, "applied", scene.namespace)["data"]
    said = scene.text("diff", "secret/applied", "--from", before)
    assert "data.user: may have changed" in said and "removed" not in said
    scene.edit(Secret, "applied", "erin", data={"token": None})
    scene.settle()
    assert scene.why("secret/applied", "data.token") == [("asked", "applied", []), "outside"]


def test_secrets_that_differ_only_in_value_are_stored_alike(scene, all_secrets):
    """So nothing that is stored of a Secret depends on a value, not even on its length."""
    for name, value in (("twin-a", "MARKER"), ("twin-b", "MARKER-of-another-length")):
        metadata = {"annotations": {"note": value}}
        scene.create("Secret", name, "dana", metadata=metadata, stringData={"token": value})
    scene.settle()

    def stored(name):
        secret = scene.json("get", f"secret/{name}", "--show-managed-fields")
        for varying in ("name", "uid", "resourceVersion", "creationTimestamp"):
            del secret["metadata"][varying]
        del secret["metadata"]["managedFields"][0]["time"]
        return secret

    assert stored("twin-a") == stored("twin-b")
    with scene.databases[0].read() as tx:
        digests = [row.digest.hex() for row in tx.rows(schema.contents.select())]
        digests += [name.hex() for row in tx.rows(schema.packs.select()) for name in packs.members(row.body)]
        secrets = [body for body in contents.load(tx, digests).values() if b'"kind":"Secret"' in body]
    assert secrets
    assert not [body for body in secrets if b"MARKER" in body or b"TUFSS0VS" in body]


def test_generated_name_is_the_one_that_the_server_gave(scene):
    scene.make("nightly", does=["job"])
    (job,) = (each["metadata"]["name"] for each in scene.rig.list(Job, scene.namespace))
    maker = scene.sender("create", "jobs")
    assert scene.why(f"job/{job}")[0] == ("asked", job, maker)
    assert [line["id"] for line in scene.json("history", "--wrote", f"job/{job}")] == [maker]
    assert f"create Job {scene.namespace}/{job} " in scene.text("show", maker)
    joined = """
        SELECT w.name, w.reconcile FROM decklog_writes w JOIN decklog_events e
        USING (cluster, api_group, kind, namespace, name, resource_version) WHERE w.kind = 'Job'
    """
    assert scene.rows(joined) == [(job, maker)]


def test_each_repair_is_put_down_to_the_edit_that_it_undid(scene):
    scene.make("shelf", children=4)
    with gate:
        scene.edit(Safe, "shelf", "gina", metadata=labelled(poke="1"))
        assert gate.reached.wait(60)
        scene.edit(ConfigMap, "shelf-0", "erin", data={"value": "spoilt"})
        scene.delete(ConfigMap, "shelf-1")
        scene.edit(ConfigMap, "shelf-2", "hal", data=None)
        for name in ("shelf-0", "shelf-3"):
            scene.edit(ConfigMap, name, "frank", metadata=labelled(team="oil"))
    scene.settle()
    repair = scene.sender("patch", "configmaps", "shelf-0")
    assert scene.why("cm/shelf-0") == [
        ("asked", "shelf-0", repair),
        ("undone", "shelf-0", ["erin"]),
        "outside",
    ]
    assert scene.why("cm/shelf-1")[1:] == [("undone", "shelf-1", []), "outside"]
    assert scene.why("cm/shelf-2")[1:] == [("undone", "shelf-2", []), "outside"]
    assert "frank" not in scene.text("why", "cm/shelf-0")


def test_of_merged_triggers_the_one_that_explains_the_write_is_followed_as_the_likeliest(scene):
    scene.make("merge", children=1)
    with gate:
        scene.edit(Safe, "merge", "gina", metadata=labelled(poke="1"))
        assert gate.reached.wait(60)
        scene.edit(Safe, "merge", "erin", spec={"value": "two"})
        scene.edit(Safe, "merge", "frank", metadata=labelled(team="oil"))
        wait(lambda: len(scene.json("events", "safe/merge")) == 4)
        wait(
            lambda: (
                b"oil" in scene.rig.worker.cache.get(scene.rig.kind(Safe), (scene.namespace, "merge")).body
            )
        )
    scene.settle()
    assert scene.why("cm/merge-0")[1:] == [("merged", "merge", ["erin"]), "outside"]
    assert "Which one led to this is not known" in scene.text("why", "cm/merge-0")


@pytest.mark.parametrize("data", [{"size": "2"}, {"size": None}], ids=["changed", "removed"])
def test_forced_patch_shows_only_its_own_change(scene, data):
    name = f"force-{data['size']}".lower()
    scene.create("ConfigMap", f"{name}-other", "dana", data={"size": "1", "kept": "1"})
    scene.make(name)
    with gate:
        scene.edit(Safe, name, "dana", spec={"does": ["label"]})
        assert gate.reached.wait(60)
        scene.edit(ConfigMap, f"{name}-other", "erin", data=data)
    scene.settle()
    patcher = scene.sender("patch", "configmaps", f"{name}-other")
    (write,) = scene.json("show", patcher)["writes"]
    assert write["changes"] == [{"path": "metadata.labels.safe", "after": "one"}]
    assert scene.why(f"cm/{name}-other")[0] == ("asked", f"{name}-other", patcher)
    erin = ["erin"] if data["size"] else []  # Kubernetes keeps no trace of who removed a field.
    assert scene.why(f"cm/{name}-other", "data.size") == [("asked", f"{name}-other", erin), "outside"]


def test_forced_patch_that_found_its_change_made_gets_no_credit(scene):
    scene.create("ConfigMap", "late-other", "dana", data={"size": "1"})
    scene.make("late")
    with gate:
        scene.edit(Safe, "late", "dana", spec={"does": ["label"]})
        assert gate.reached.wait(60)
        scene.edit(ConfigMap, "late-other", "erin", metadata=labelled(safe="one"))
    scene.settle()
    assert scene.why("cm/late-other") == [("asked", "late-other", ["erin"]), "outside"]
    (write,) = scene.json("show", scene.sender("patch", "configmaps", "late-other"))["writes"]
    assert write["changes"] == []

    scene.edit(Safe, "late", "dana", spec={"does": ["unlabel"]})
    scene.settle()
    assert scene.why("cm/late-other")[0][2] == scene.sender("patch", "configmaps", "late-other")
    assert "probably: its write named no version" in scene.text("why", "cm/late-other")


@pytest.mark.parametrize("verb", ["delete", "force-delete"])
def test_deletion_is_put_down_to_the_request_that_removed_the_object(scene, verb):
    scene.create("ConfigMap", f"{verb}-other", "dana")
    scene.make(verb, does=[verb])
    assert scene.why(f"cm/{verb}-other")[0][2] == scene.sender("delete", "configmaps", f"{verb}-other")

    held = f"held-{verb}-other"
    scene.create("ConfigMap", held, "dana", metadata={"finalizers": [HOLD]})
    scene.make(f"held-{verb}", does=[verb])
    scene.edit(ConfigMap, held, "erin", metadata={"finalizers": None})
    scene.settle()
    requested = ("deletion-requested", held, scene.sender("delete", "configmaps", held))
    assert scene.why(f"cm/{held}")[:2] == [("asked", held, []), requested]


def test_last_finalizer_and_garbage_collection_lead_back_to_the_request(scene):
    scene.make("doomed", children=1, does=["hold"])
    scene.delete(Safe, "doomed")
    wait(lambda: scene.rig.get(Safe, "doomed", scene.namespace) is None)
    scene.delete(ConfigMap, "doomed-0")  # As the garbage collector will, once it has discovered the new kind.
    scene.settle()
    released = ("owner-deleted", "doomed", scene.sender("patch", "safes", "doomed"))
    assert scene.why("cm/doomed-0") == [
        ("asked", "doomed-0", []),
        released,
        ("triggered", "doomed", []),
        "outside",
    ]

    scene.make("doomed", children=1)  # Its child is made for the new Safe, and is no repair.
    assert scene.why("cm/doomed-0")[1:] == [("triggered", "doomed", ["dana"]), "outside"]


def test_kind_that_is_not_watched_is_told_from_reads_and_writes(scene):
    scene.make("teller", does=["account"])
    scene.edit(ServiceAccount, "teller", "erin", metadata=labelled(safe="spoilt", team="oil"))
    scene.edit(Safe, "teller", "frank", metadata=labelled(poke="1"))
    scene.settle()
    repair = ("asked", "teller", scene.sender("patch", "serviceaccounts", "teller"))
    assert scene.why("serviceaccount/teller") == [repair, ("undone", "teller", ["erin"]), "outside"]
    assert scene.why("serviceaccount/teller", "metadata.labels.team") == [
        ("asked", "teller", ["erin"]),
        "outside",
    ]
    assert "a later change by someone else may be missing" in scene.text("why", "serviceaccount/teller")


def test_write_to_a_remote_cluster_is_named_also_where_that_cluster_is_watched(scene):
    scene.create("Secret", "access", "dana", stringData={"kubeconfig": scene.rig.kubeconfig.read_text()})
    scene.make("far", does=["remote"])
    made = ("asked", "far", scene.sender("create", "configmaps", "far"))
    assert scene.why("cm/far")[0] == scene.why("cm/far", "--remote", "edge")[0] == made
    scene.edit(ConfigMap, "far", "erin", data={"size": "1"})
    scene.settle()
    assert scene.why("cm/far") == [("asked", "far", ["erin"]), "outside"]
    with pytest.raises(DecklogError, match="remote cluster called 'other'"):
        scene.text("why", "cm/far", "--remote", "other")


def test_edits_made_while_nothing_ran_are_the_causes_of_what_followed(scene):
    for name in ("idle", "grown"):
        scene.make(name, children=2)
    scene.rig.stop()
    scene.edit(ConfigMap, "idle-0", "erin", data={"value": "spoilt"})
    scene.delete(ConfigMap, "idle-1")
    scene.edit(Safe, "idle", "frank", metadata=labelled(team="oil"))
    scene.edit(Safe, "grown", "gina", spec={"value": "two"})
    scene.edit(ConfigMap, "grown-1", "frank", metadata=labelled(team="oil"))
    scene.rig.start()
    scene.settle()
    assert scene.why("cm/idle-0")[1:] == [("undone", "idle-0", ["erin"]), "outside"]
    assert scene.why("cm/idle-1")[1:] == [("undone", "idle-1", []), "outside"]
    assert [step[1:] for step in scene.why("cm/grown-0")[1:-1]] == [("grown", ["gina"])]


def test_write_after_a_change_of_code_is_put_down_to_that(scene):
    scene.make("coded", children=1)
    scene.edit(Safe, "coded", "frank", metadata=labelled(team="oil"))
    scene.settle()
    scene.run_code(safes(version="2", suffix="!"))
    scene.settle()
    writer = scene.sender("patch", "configmaps", "coded-0")
    assert scene.why("cm/coded-0") == [("asked", "coded-0", writer), "code"]
    assert "came from a change of code, from version 1 to 2." in scene.text("why", "cm/coded-0")
    versions = "SELECT controller_version FROM decklog_writes WHERE name = 'coded-0' ORDER BY written_at"
    assert scene.rows(versions) == [("1",), ("2",)]
    assert "Version:    2\n" in scene.text("show", writer)

    scene.edit(Safe, "coded", "gina", spec={"value": "two"})
    scene.settle()
    assert scene.why("cm/coded-0")[1:] == [("triggered", "coded", ["gina"]), "outside"]


def test_kind_that_is_no_longer_watched_has_a_gap(scene):
    with scene.keeping_all(ConfigMap):
        scene.create("ConfigMap", "dropped", "dana")
        scene.settle()
    before = now()
    scene.run_code(safes(version="3", kinds=()))
    scene.delete(ConfigMap, "dropped")
    after = now()
    open_gaps = "SELECT kind FROM decklog_gaps WHERE ended_at IS NULL ORDER BY kind"
    wait(lambda: scene.rows(open_gaps) == [("ConfigMap",), ("Job",), ("Secret",)])
    for question in (["get", "--at", after], ["get"], ["why"], ["diff", "--from", before]):
        assert "the kind was no longer being watched" in scene.text(*question, "cm/dropped")
    assert "Gap" not in scene.text("get", "safe/coded")

    scene.run_code(safes(version="2", suffix="!"))
    scene.settle()
    wait(lambda: scene.rows(open_gaps) == [])
    assert "no longer being watched" in scene.text("get", "cm/dropped", "--at", after)
    with scene.keeping_all(ConfigMap), pytest.raises(DecklogError, match="no longer exists"):
        scene.text("get", "cm/dropped")
