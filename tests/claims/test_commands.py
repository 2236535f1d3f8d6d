"""Claims and cluster identity as `decklog run` meets them, with only the rights that each user has."""

import pytest
import yaml
from click.testing import CliRunner

from decklog.cli.dev.manifests import manifests
from decklog.manifests import rbac
from decklog.testing import wait
from tests.claims.sites import copy_store
from tests.claims.tickets import authors, stub, tickets
from tests.processes import Installation

TICKETS = ("--controller", "tests.claims.tickets:controller")


@pytest.fixture
def site(tmp_path, control_plane, name, shop):
    env = {"TICKETS_NAME": name, "TICKETS_AUTHOR": "first", "DECKLOG_WATCH_NAMESPACE": shop}
    with Installation(tmp_path, control_plane.kubeconfig, env=env) as opened:
        yield opened


@pytest.fixture
def login(tmp_path, control_plane, cluster, shop):
    """Applies RBAC for the account `user` in the shop, and returns the variable that logs in as it."""

    def log_in(documents):
        cluster.apply(*documents)
        token = cluster.token("user", shop)
        return {"KUBECONFIG": str(control_plane.write_kubeconfig(tmp_path / "user", token=token))}

    return log_in


def test_copied_home_is_refused_and_the_crashed_original_restarts_at_once(
    site, cluster, tmp_path, name, shop
):
    for _ in range(5):
        cluster.create(stub(name, shop))
    first = site.start("run", *TICKETS).wait_ready()
    wait(lambda: len(authors(cluster, shop)) == 5)
    copy_store(tmp_path / "home" / "nats", tmp_path / "copy" / "nats")
    second = site.start(
        "run", *TICKETS, env={"DECKLOG_HOME": str(tmp_path / "copy"), "TICKETS_AUTHOR": "copy"}
    )
    second.wait_until(lambda: "held by another installation" in second.log.read_text())
    cluster.create(stub(name, shop))
    wait(lambda: len(authors(cluster, shop)) == 6)

    first.kill()
    again = site.start("run", *TICKETS).wait_ready()
    assert "another installation" not in again.log.read_text()
    assert second.wait_exited(timeout_seconds=60)
    assert second.returncode == 2
    assert "--shadow" in second.log.read_text().splitlines()[-1]
    assert authors(cluster, shop) == ["first"] * 6


def test_printed_rights_for_one_namespace_are_enough_and_keep_the_home(site, login, cluster, name, shop):
    flags = [*TICKETS, "--rbac", "--name=user", f"--namespace={shop}", f"--watch-namespace={shop}"]
    printed = list(yaml.safe_load_all(CliRunner().invoke(manifests, flags).stdout))
    assert [document["kind"] for document in printed] == ["ServiceAccount", "Role", "RoleBinding"]
    site.env["TICKETS_NAME"] = name = "tickets"  # The name under which this process loaded it.
    user = login(printed)
    for count, env in enumerate([{}, user], start=1):
        cluster.create(stub(name, shop))
        run = site.start("run", *TICKETS, env=env).wait_ready()
        wait(lambda count=count: len(authors(cluster, shop)) == count)
        wait(lambda count=count: len(site.json("history", "--with-writes")) == count)
        run.stop(grace_seconds=60)
        assert run.returncode == 0


@pytest.mark.parametrize("verb", ["create", "watch"])
def test_missing_right_on_the_lease_stops_the_start(site, login, nats_server, name, shop, verb):
    documents = rbac([(tickets(name, ""), None)], name="user", namespace=shop, watch_namespaces=[shop])
    (rule,) = [rule for rule in documents[1]["rules"] if rule["resources"] == ["leases"]]
    rule["verbs"].remove(verb)
    result = site.run("worker", *TICKETS, env=login(documents) | {"DECKLOG_NATS_URL": nats_server.url})
    assert result.returncode == 2
    last = result.stderr.splitlines()[-1]
    assert f"cannot use the Lease decklog-{name}" in last
    assert "decklog manifests" in last
