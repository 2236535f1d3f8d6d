"""The finalizer, and all that keeps a purge from starting."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from decklog.data.objects import Key
from decklog.data.partitions import PARTITIONS, assign
from decklog.data.streams.records import Op, Outcome
from decklog.workers.controllers.kyma_purge import controller
from decklog.workers.controllers.kyma_purge.models import FINALIZER, SKIP_LABEL, Kyma
from decklog.workers.scheduling.holdings import Holdings
from tests.controllers.kyma_purge.runtimes import GUARDS, NAMESPACE, OTHER
from tests.processes import ROOT
from tests.upstream import samples

HOUR = timedelta(hours=1)


@pytest.fixture(scope="module")
def running(open_rig, control_plane, crds_once):
    crds, env = crds_once(control_plane, "kyma", Kyma), {"DECKLOG_KYMA_PURGE_TIMEOUT": "1h30m"}
    with open_rig(controller, crds=crds, namespaces=[NAMESPACE], env=env) as rig:
        yield rig


@pytest.fixture
def rig(running, monkeypatch):
    """Deletion timestamps come from the API server, so each test starts with the rig's clock set back."""
    moves, advance = [], running.advance
    monkeypatch.setattr(running, "advance", lambda delta: (moves.append(delta), advance(delta)))
    running.requests.clear()
    yield running
    advance(-sum(moves, timedelta()))


def test_the_controller_says_at_start_what_it_will_do(rig, caplog):
    rig.restart()
    assert any("1h30m" in line and "cannot be undone" in line for line in caplog.messages)


def test_the_kymas_of_one_namespace_are_shared_out_among_workers():
    pool = Holdings(controller, [], SimpleNamespace(shadow=False), None, opened=None, closed=None).pool
    shares = assign(controller.name, PARTITIONS, ["a", "b", "c"]).values()
    keys = [Key(NAMESPACE, f"runtime-{number}") for number in range(60)]
    assert all(sum(bool(pool.bit(key) & share) for key in keys) >= 10 for share in shares)


def test_only_generation_labels_and_finalizers_trigger(rig, case):
    def reconciles(change, **options):
        rig.settle()
        mark = rig.mark()
        rig.patch(Kyma, case.name, change, NAMESPACE, **options)
        rig.settle()
        return len(rig.records(case.name, since=mark))

    case.create()
    assert reconciles({"status": {"state": "Ready"}}, subresource="status") == 0
    assert reconciles({"metadata": {"annotations": {"a": "b"}}}) == 0
    assert reconciles({"spec": {"channel": "fast"}}) == 1
    assert reconciles({"metadata": {"labels": {"a": "b"}}}) == 1
    assert reconciles({"metadata": {"finalizers": [FINALIZER, OTHER]}}) == 1
    assert [kind.kind for kind in controller.cached] == ["Kyma"]


def test_a_skipped_kyma_is_left_alone_until_the_label_goes(rig, case):
    guards = case.plant()
    case.give_access()
    case.create(labels={SKIP_LABEL: "True"})
    rig.settle()
    assert case.finalizers == []
    case.edit(finalizers=[FINALIZER])
    case.delete()
    rig.advance(2 * HOUR)
    rig.settle()
    assert (rig.writes(case.name), guards()) == ([], GUARDS)
    case.edit(labels={SKIP_LABEL: None})
    case.wait_released()
    assert guards() == []


def test_the_finalizer_is_added_again_and_nothing_else_changes(rig, case):
    spec = case.create(finalizers=[OTHER])["spec"]
    rig.settle()
    assert case.finalizers == [OTHER, FINALIZER]
    case.edit(finalizers=[OTHER])
    rig.settle()
    assert (case.finalizers, case.kyma["spec"]) == ([OTHER, FINALIZER], spec)


def test_a_terminating_kyma_without_the_finalizer_is_ignored(rig, case):
    guards = case.plant()
    case.give_access()
    rig.stop()
    case.terminate(finalizers=[OTHER])
    rig.advance(2 * HOUR)
    rig.start()
    rig.settle()
    assert rig.records(case.name)
    assert (rig.writes(case.name), guards()) == ([], GUARDS)


def test_nothing_happens_before_it_is_due_and_the_wait_survives_a_restart(rig, case):
    case.terminate()  # No Secret, and no other finalizer.
    rig.settle()
    rig.advance(HOUR)
    rig.restart()
    rig.settle()
    assert (case.finalizers, rig.requests) == ([FINALIZER], [])
    assert rig.records(case.name)[-1].requeue_after == pytest.approx(1800, abs=120)
    rig.advance(HOUR / 2)
    case.wait_released()
    assert case.kyma is None


@pytest.mark.parametrize("since", ["skipped", "released", "replaced", "gone"])
def test_a_stale_event_never_purges(rig, case, monkeypatch, since):
    guards = case.plant()
    case.give_access()
    case.terminate(finalizers=[FINALIZER, OTHER])
    rig.settle()
    cache = rig.worker.cache
    stale = cache.get(controller.kind, Key(NAMESPACE, case.name))
    monkeypatch.setattr(cache, "get", lambda kind, key: stale)
    if since == "skipped":
        case.edit(labels={SKIP_LABEL: "true"})
    else:
        case.edit(finalizers=[OTHER] if since == "released" else None)
    if since == "replaced":
        case.terminate()
    rig.settle()
    rig.advance(2 * HOUR)
    record = rig.wait(lambda: next((r for r in rig.records(case.name) if r.reads[-1].op is Op.FETCH), None))
    assert (record.outcome, record.writes, guards()) == (Outcome.OK, [], GUARDS)
    monkeypatch.undo()


def test_the_example_and_upstreams_sample_converge(rig):
    for path in [
        ROOT / "examples/kyma-purge.yaml",
        *(one for one in samples("kyma") if "secret" not in one.name),
    ]:
        applied = rig.apply(path.read_text().replace("namespace: default", f"namespace: {NAMESPACE}"))
        rig.settle()
        name = applied["metadata"]["name"]
        assert rig.get(Kyma, name, NAMESPACE)["metadata"]["finalizers"] == [FINALIZER]
        rig.delete(Kyma, name, NAMESPACE)
        rig.advance(2 * HOUR)
        rig.wait(lambda name=name: rig.get(Kyma, name, NAMESPACE) is None)
