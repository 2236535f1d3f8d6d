"""Generated RBAC, as a real API server enforces it."""

import json

import pytest

from decklog import Controller, DecklogError, Model
from decklog.kinds import ConfigMap, Deployment, Event, Namespace, Secret
from decklog.manifests import rbac


class Settings(Model):
    home: str = "kube-public"


def declared():
    controller = Controller("roles", Deployment, owns=[ConfigMap], settings=Settings)
    controller.reads(Namespace)
    controller.allow(Secret, "get", names=["token"], namespace=lambda settings: settings.home)
    controller.allow(Event, "create")
    return [(controller, Settings())]


@pytest.fixture
def granted(control_plane):
    """Applies the manifests, and returns a function that asks the server about a request."""

    def granted(name, **options):
        items = rbac(declared(), name=name, namespace="default", **options)
        control_plane.kubectl(
            "apply", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )

        def may(request):
            try:
                control_plane.kubectl(
                    "auth", "can-i", *request.split(), f"--as=system:serviceaccount:default:{name}"
                )
            except DecklogError as error:
                assert str(error).endswith("no")
                return False
            return True

        return may

    return granted


def test_the_account_gets_what_was_declared_and_no_more(granted):
    may = granted("roles-all")
    assert may("watch deployments -A")
    assert may("patch deployments --subresource=status -A")
    assert may("delete configmaps -A")
    assert may("get secrets/token -n kube-public")
    assert not may("delete deployments")
    assert not may("get secrets/other -n kube-public")
    assert not may("get secrets/token -n default")


def test_the_watcher_can_only_read(granted):
    may = granted("roles-watcher", watcher_only=True)
    assert may("watch configmaps -A")
    assert may("get namespaces/kube-system")
    assert not may("patch deployments")
    assert not may("get secrets/token -n kube-public")


def test_watched_namespaces_confine_namespaced_kinds(granted):
    may = granted("roles-confined", watch_namespaces=["default"])
    assert may("create configmaps -n default")
    assert may("list namespaces")
    assert may("get secrets/token -n kube-public")
    assert not may("list configmaps -n kube-public")
    assert not may("create events -n kube-public")


def test_rules_merge_and_covered_ones_go():
    first, second = Controller("a", ConfigMap, verbs=()), Controller("b", ConfigMap, verbs=["delete"])
    first.allow(ConfigMap, "get", names=["one"], namespace=lambda _: "elsewhere")
    second.allow("*.*", "list")
    _, role, _ = rbac([(first, None), (second, None)], name="admin", namespace="ops")
    assert role["metadata"] == {"name": "decklog:ops:admin"}
    assert role["rules"] == [
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["delete", "get", "watch"]},
        {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"], "resourceNames": ["kube-system"]},
        {"apiGroups": ["*"], "resources": ["*"], "verbs": ["list"]},
    ]
