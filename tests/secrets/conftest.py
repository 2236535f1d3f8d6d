import pytest

from tests.secrets.keepers import controller


@pytest.fixture(scope="module")
def namespace(request):
    return request.module.__name__.rpartition(".")[2].replace("test_", "secrets-").replace("_", "-")


@pytest.fixture(scope="module")
def rig(open_rig, namespace):
    with open_rig(controller, namespaces=[namespace], env={"DECKLOG_KEEPERS_TOKEN": "MARKER-setting"}) as rig:
        yield rig


@pytest.fixture
def source(rig, namespace):
    """`source(name, text)` gives the Keeper of that name a Secret to read."""

    def source(name, text):
        metadata = {"name": f"{name}-source", "namespace": namespace}
        rig.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"password": text}}
        )

    return source
