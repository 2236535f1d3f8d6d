"""Which tests are quick, and how the tests are shared out among parallel processes.

Each pytest-xdist process starts its own servers, on first use. The tests of a folder mostly need the same
servers and CRDs, so a folder goes to one process as a whole, and runs there in its usual order.
"""

import os
from functools import cache
from pathlib import Path

_TESTS = Path(__file__).parent

# These start first, in this order, so that none of them is left running alone at the end.
# The paths of one entry go to one process. A file that is named here is parted from its folder.
_LONGEST_FIRST = [
    ["faults/test_deployment.py"],
    ["authoring/test_check.py"],
    ["authoring/test_tutorial.py"],
    ["store"],
    ["console", "replay", "truth", "filters", "audit_log", "traces"],
    [  # Those that need the cluster without a controller manager.
        "controllers/gardener_required_runtime",
        "controllers/overcommit_class",
        "controllers/test_together.py",
    ],
    ["faults"],
    ["controllers/greenhouse_plugin"],
    ["controllers/capsule_tenant"],
    ["controllers/capsule_admission"],
    ["runtime"],
    ["deploy"],
    ["claims"],
    ["commands"],
    ["webhooks"],
    ["apply"],
    ["shards"],
    ["controllers/kyma_purge"],
    ["mattered"],
    ["secrets"],
    ["docs"],
    ["kube"],
    ["sandbox"],
    ["manifests"],
]
_SLOW_FIXTURE_ENDINGS = ("plane", "postgres", "browser")


def process_count(config):
    """More than there are cores, since tests often wait. None but this one for a file or for `-k`."""
    places = {argument.partition("::")[0] for argument in config.args}
    if config.option.keyword or (len(places) == 1 and places.pop().endswith(".py")):
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Each process takes seconds to collect the tests, which counts in a quick run.
    return min(cores + 1 if config.option.markexpr == "quick" else 2 * cores + 1, 8)


def is_quick(item):
    """Whether a test does without a control plane, PostgreSQL, a browser and a longer time limit."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return not (
        any(name.endswith(_SLOW_FIXTURE_ENDINGS) for name in item.fixturenames)
        or parameters.get("database_url") == "postgresql"
        or item.get_closest_marker("timeout")
        or item.get_closest_marker("long")
    )


def batch_of(item):
    """The rank and the name of the batch that a test is in. One process runs the whole of a batch."""
    return _batch_of_file(item.path)


@cache
def _batch_of_file(file):
    for rank, paths in enumerate(_LONGEST_FIRST):
        if any(file.is_relative_to(_TESTS / path) for path in paths):
            return rank, Path(paths[0]).stem
    return len(_LONGEST_FIRST), file.parent.name
