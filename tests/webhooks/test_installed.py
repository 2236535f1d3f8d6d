"""Several workers behind one address: certificates, tokens, restarts, and strangers."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from ipaddress import ip_network

import pytest
import trustme

from decklog import ApiError, Controller, DecklogError, Metadata
from decklog.admission.configurations import CONFIGURATIONS
from decklog.bus import Bus, NatsOptions
from decklog.data.streams.admissions import Role
from decklog.kinds import ConfigMap, Namespace, Secret
from decklog.manifests import crd
from decklog.models.resource import manifest
from decklog.presenting.reviews import review_facts
from decklog.replay import replay
from decklog.sandbox import free_port
from decklog.service.hosts import plain_address
from decklog.workers.webhooks.certificates import LIFETIME, Certificate
from decklog.workers.webhooks.installed import TOKEN_SECONDS
from decklog.workers.webhooks.tokens import GRACE_SECONDS, Tokens
from tests.processes import Installation
from tests.webhooks.deployment import Deployment
from tests.webhooks.policy import Rule, RuleSpec, config, policy
from tests.webhooks.test_declaring import controller_of_boxes, handler


@pytest.fixture
def deployment(cluster, control_plane, tmp_path, here):
    cluster.install(crd(Rule))
    home = cluster.namespace(f"{here}-system")
    with closing(Deployment(cluster, control_plane, tmp_path, policy, home=home, watched=here)) as made:
        yield made


def is_reviewed(cluster, here):
    try:
        return request(cluster, here).get("data") == {"colour": "grey"}
    except ApiError:
        return False


def request(cluster, here, **data):
    path = f"/api/v1/namespaces/{here}/configmaps"
    return cluster._request(
        "POST", path, {"dryRun": "All"}, manifest(config("a", here, **data)), "application/json"
    )


@contextmanager
def never_refused(cluster, here):
    """Requests are sent throughout the block, and each must be reviewed and allowed."""
    cluster.wait(lambda: is_reviewed(cluster, here))
    done = threading.Event()

    def send():
        while True:
            last = done.wait(0.02)
            assert request(cluster, here)["data"] == {"colour": "grey"}
            if last:
                return

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send)
        try:
            yield
        finally:
            done.set()
    sending.result()


def review(here, **changes):
    asked = {
        "uid": "1",
        "kind": {"group": "", "version": "v1", "kind": "ConfigMap"},
        "operation": "CREATE",
        "namespace": here,
        "userInfo": {"username": "someone"},
        "object": manifest(config("a", here, colour="green")),
    }
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": asked | changes}


async def test_worker_without_nats_reads_the_api_server_and_its_records_replay(deployment, cluster, here):
    worker = deployment.start()
    cluster.apply(Rule(metadata=Metadata(name="taste", namespace=here), spec=RuleSpec(banned="green")))
    cluster.wait(lambda: is_reviewed(cluster, here))

    def is_denied():
        try:
            request(cluster, here, colour="green")
        except ApiError as error:
            return "taste bans green" in str(error)

    cluster.wait(is_denied)
    cluster.call(worker.flush())
    assert {(await replay(policy, record)).same for record in deployment.records} == {True}


def test_worker_that_starts_while_nats_is_away_answers_and_records_later(
    deployment, cluster, here, nats_server, tmp_path
):
    async def recorded():
        async with Bus.open(NatsOptions(nats_server.url), "default") as bus:
            return await bus.history.last("entries")

    nats_server.stop()
    deployment.endpoints.append(port := free_port())
    options = f"--webhooks={deployment.address}", f"--webhook-port={port}", f"--watch-namespace={here}"
    with Installation(tmp_path, deployment.kubeconfig, nats_url=nats_server.url) as installation:
        worker = installation.start("worker", "-c", "tests.webhooks.policy:policy", *options)
        cluster.wait(lambda: "caBundle" in deployment.client() and is_reviewed(cluster, here))
        cluster.wait(lambda: "only webhooks are served" in worker.get("/readyz")[1])
        nats_server.start()
        _, entries = cluster.wait(lambda: cluster.call(recorded()))
        assert entries[0].admission.user.name == "admin" and entries[0].worker


def test_renewal_and_rolling_restart_refuse_no_request(deployment, cluster, here):
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: deployment.start(drain_seconds=1.5, settle_seconds=1), range(2))
    with never_refused(cluster, here):
        old, path = deployment.served(first), deployment.path()
        assert deployment.served(second) == old == deployment.bundle()
        deployment.seconds_ahead = TOKEN_SECONDS + 1
        deployment.wake()
        cluster.wait(lambda: deployment.path() != path)

        # What looks to the workers like the certificate's old age.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "decklog.workers.webhooks.certificates.Certificate.is_due",
                lambda c, _: c.chain.decode() == old,
            )
            deployment.wake()
            cluster.wait(lambda: old != deployment.served(first) == deployment.served(second))
        assert deployment.bundle() == deployment.served(first) + old

        deployment.start()
        deployment.stop(first)
        deployment.stop(second)
    assert not deployment.health.problems


def test_certificate_is_renewed_before_it_expires_and_an_emptied_secret_is_filled_again(deployment, cluster):
    deployment.start()
    name, home = deployment.address.name, deployment.home
    data = cluster.get("secret", name, home)["data"]
    cluster.patch("secret", name, {"data": None}, home)
    cluster.wait(lambda: cluster.get("secret", name, home)["data"] == data)
    deployment.seconds_ahead = LIFETIME.total_seconds() * 0.7
    deployment.wake()
    cluster.wait(lambda: cluster.get("secret", name, home)["data"]["previous.crt"] == data["tls.crt"])


def test_service_gets_a_path_and_a_bundle_that_applying_again_leaves(cluster, control_plane, tmp_path, here):
    def clients():
        definition = cluster.get("crd", made.manifests[-1]["metadata"]["name"])
        return [made.client(), definition["spec"]["conversion"]["webhook"]["clientConfig"]]

    home, controllers = cluster.namespace(f"{here}-system"), (policy, controller_of_boxes())
    made = Deployment(cluster, control_plane, tmp_path, *controllers, home=home, watched=here, by_url=False)
    with closing(made):
        cluster.call(made.start().close())
        filled = clients()
        assert [each["service"]["path"].split("/")[1] for each in filled] == ["validate", "convert"]
        assert filled[0]["caBundle"] == filled[1]["caBundle"]
        assert Certificate(made.bundle().encode(), b"", b"").names([f"decklog-webhooks.{home}.svc"])
        cluster.apply(*made.manifests)
        assert clients() == filled and cluster.get("secret", made.address.name, home)["data"]


def test_webhook_for_the_secrets_of_its_own_namespace_can_start(cluster, control_plane, tmp_path, here):
    def is_refused(name):
        try:
            cluster.apply(
                {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": here}}
            )
        except ApiError as error:
            return "failed calling webhook" in str(error)

    (guard := Controller("guard", Secret)).validates(Secret, system_namespaces=True)(handler)
    with closing(Deployment(cluster, control_plane, tmp_path, guard, home=here, watched=here)) as made:
        made.endpoints.append(free_port())
        names = map("early-{}".format, itertools.count())
        cluster.wait(lambda: is_refused(next(names)))
        made.endpoints.clear()
        made.start()
        cluster.wait(lambda: not is_refused("late"))


def test_webhook_that_the_configuration_lacks_is_reported(deployment, cluster):
    deployment.start()
    kind, name = "ValidatingWebhookConfiguration", deployment.address.configuration
    first, *others = cluster.get(kind, name)["webhooks"]
    cluster.patch(kind, name, {"webhooks": [first | {"name": "former.policy.decklog"}, *others]})
    cluster.wait(lambda: "lacks check.policy.decklog" in deployment.health.problems.get("webhooks", ""))


def test_own_certificate_is_served_injected_and_reloaded(deployment, cluster, here, tmp_path):
    def supply():
        issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
        files = {
            "tls.crt": issued.cert_chain_pems[0],
            "tls.key": issued.private_key_pem,
            "ca.crt": authority.cert_pem,
        }
        for name, pem in files.items():
            (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + pem.bytes().replace(b"\n", b"\r\n"))
        return issued.cert_chain_pems[0].bytes().decode()

    with pytest.raises(DecklogError, match="cannot read .*tls.crt"):
        deployment.start(certificates=tmp_path)
    first, worker = supply(), deployment.start(certificates=tmp_path, settle_seconds=1)
    with never_refused(cluster, here):
        assert deployment.served(worker) == first
        second = supply()
        deployment.wake()
        cluster.wait(lambda: deployment.served(worker) == second)
        (tmp_path / "tls.key").write_text("half written")
        deployment.wake()
        cluster.wait(lambda: "no usable certificate" in deployment.health.problems["webhooks"])


def test_strangers_and_bad_input_reach_no_handler(deployment, cluster, here):
    worker, path = deployment.start(), deployment.path()

    def status(body, path=path, **headers):
        return deployment.send(worker, "POST", path, body, headers)[0]

    token = path.rpartition("/")[2]
    forged = [path[:-1] + "x", path.replace("/validate/", "/mutate/"), path.replace(token, f"f{token}")]
    assert {status(review(here), each) for each in ("/", path.removesuffix(token), *forged)} == {403}
    malformed = [
        b"",
        b"\xff{",
        b"[" * 100_000,
        {"apiVersion": "admission.k8s.io/v1"},
        review(here) | {"apiVersion": "admission.k8s.io/v1beta1"},
        review(here, object=None),
        review(here, object={"metadata": 1}),
        review(here, operation="UPDATE"),
        review(here, kind={"group": "", "version": "v1", "kind": "Secret"}),
    ]
    assert [status(body) for body in malformed] == [400] * len(malformed)
    too_large = deployment.send(worker, "POST", path, b"", {"Content-Length": str(2**30)})
    assert too_large == (413, "the body is larger than 16 MiB, which is the limit\n")
    assert status(b"0\r\n\r\n", **{"Transfer-Encoding": "chunked"}) == 411
    assert status(b"", Padding="x" * 2**17) == 431
    cluster.call(worker.flush())
    assert not deployment.records

    large = manifest(config("a", here, colour="x" * 2**20))
    assert status(review(here, object=large)) == status(review(here)) == 200
    deployment.seconds_ahead = TOKEN_SECONDS + 1
    deployment.wake()
    cluster.wait(lambda: deployment.path() != path)
    assert status(review(here)) == 200
    deployment.seconds_ahead += GRACE_SECONDS + 1
    cluster.wait(lambda: status(review(here)) == 403)
    assert status(review(here), deployment.path()) == 200


def test_role_of_kubernetes_that_can_read_the_token_can_read_every_secret_anyway(cluster):
    def readers(group, *resources):
        return {
            role["metadata"]["name"]
            for role in cluster.list("ClusterRole", labels="kubernetes.io/bootstrapping=rbac-defaults")
            for rule in role.get("rules") or ()
            if {group, "*"} & {*rule.get("apiGroups", ())}
            and {*resources, "*"} & {*rule.get("resources", ())}
            and {"get", "list", "watch", "*"} & {*rule["verbs"]}
        }

    seeing = readers("admissionregistration.k8s.io", *(kind.plural for kind in CONFIGURATIONS.values()))
    assert "cluster-admin" in seeing and seeing <= readers("", "secrets") - {"admin", "edit", "view"}


def test_client_certificate_is_required_once_its_authority_is_named(deployment, here, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "clients.crt")
    worker, asked = deployment.start(client_ca=tmp_path / "clients.crt"), review(here)
    assert deployment.send(worker, "GET", "/readyz")[0] == 200
    assert deployment.send(worker, "POST", deployment.path(), asked)[0] == 403
    identity = authority.issue_cert("api-server")
    assert deployment.send(worker, "POST", deployment.path(), asked, identity=identity)[0] == 200


def test_token_is_of_no_use_outside_the_named_networks(deployment, cluster, here, caplog):
    near, far = (deployment.start(callers=(ip_network(each),)) for each in ("127.0.0.0/8", "192.0.2.0/24"))
    assert deployment.send(far, "GET", "/readyz")[0] == 200
    for worker, status in ((far, 403), (far, 403), (near, 200)):
        assert deployment.send(worker, "POST", deployment.path(), review(here))[0] == status
        cluster.call(worker.flush())
    assert [review_facts(record)["Caller"] for record in deployment.records] == ["127.0.0.1"]
    assert caplog.text.count("127.0.0.1 has the token, and is refused") == 1
    assert plain_address("::ffff:192.0.2.1") == "192.0.2.1"


def test_token_that_a_late_answer_has_shown_is_replaced_early(cluster, control_plane, tmp_path, here):
    released = threading.Event()

    def error():
        try:
            request(cluster, here)
        except ApiError as refusal:
            return str(refusal)

    @(slow := Controller("slow", Namespace)).validates(ConfigMap, timeout=timedelta(seconds=1))
    async def check(*_):
        released.wait(30)

    home = cluster.namespace(f"{here}-system")
    with closing(Deployment(cluster, control_plane, tmp_path, slow, home=home, watched=here)) as made:
        made.start(check_seconds=0.1)
        path = made.path()
        cluster.wait(lambda: path in (error() or ""))
        released.set()
        made.seconds_ahead = GRACE_SECONDS + 1
        cluster.wait(lambda: made.path() != path)


def test_token_lasts_until_the_configuration_has_a_newer_one():
    now = 1000
    ours, theirs = Tokens(lambda: now), Tokens(lambda: now)
    for tokens in (ours, theirs):
        tokens.use_key(b"key")
    ours.observe(Role.VALIDATE, first := ours.successor(None))
    now += 10**7
    for issue in (first, theirs.successor(first)):
        assert ours.admits(Role.VALIDATE, theirs.path(Role.VALIDATE, "a", issue).rpartition("/")[2])
