"""Most of a start-up is imports, so no process loads a large library that it does not use."""

import re
from collections import Counter

from decklog.store.db.database import Database
from tests.processes import Installation

LARGE = {
    *("aiohttp.client", "alembic", "cryptography", "jinja2"),
    *("kubernetes", "nats.aio", "pycurl", "sqlalchemy"),
}
LISTING_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
CONTROLLER = """
from decklog import Controller
from decklog.kinds import ConfigMap

idle = Controller("idle", ConfigMap)

@idle.reconciler
async def reconcile(config_map, ctx): ...
"""


def loaded(log):
    """How many processes have loaded each of the large libraries."""
    return Counter(name for name in re.findall(r"^import time:.*\| +(\S+)$", log, re.M) if name in LARGE)


def test_each_process_loads_only_the_libraries_that_it_uses(tmp_path, control_plane, cluster):
    Database.open(url := f"sqlite:///{tmp_path}/history.db").close()
    (controller := tmp_path / "idle.py").write_text(CONTROLLER)
    env = LISTING_IMPORTS | {"DECKLOG_WATCH_NAMESPACE": cluster.namespace("imports")}
    with Installation(tmp_path, control_plane.kubeconfig, database_url=url, env=env) as installation:
        run, log = installation.start("run", "-c", str(controller)).wait_ready(), tmp_path / "0-run.log"
        cluster.wait(lambda: "history is kept" in log.read_text())
        assert run.metric("decklog_partitions") == 240
        # One process has the watcher and the worker, and the recorder's is a fork of it.
        assert loaded(log.read_text()) == {"nats.aio": 1, "pycurl": 1, "sqlalchemy": 1}
        assert loaded(installation.run("history").stderr) == {"sqlalchemy": 1}
        assert loaded(installation.run("--help").stderr) == {}
