"""Takeover times and shares, read from the API server's audit log. All settings are the defaults."""

import os
import random
import signal
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack

from decklog.sandbox import Process
from decklog.testing import wait
from tests.chaos.edits import Editor
from tests.chaos.oracle import Oracle
from tests.chaos.parcels import Parcel
from tests.chaos.site import CONTROLLERS

SHARED_KEYS = 1000
_PROBED_KEYS = 24


class _Probe:
    def __init__(self, site, namespace, keys):
        self._site = site
        self.editor = Editor(site.cluster, namespace)
        self._names = [self.editor.create() for _ in range(keys)]
        self._wait_delivered()

    def edit(self, names=None, after=lambda: None):
        """Change the keys. Returns each one's status write."""
        oracle = Oracle(self._site, self.editor)
        after()
        for name in (names := names or self._names):
            self.editor.change(name)
        self._wait_delivered()

        def written():
            found = {w.name: w for w in oracle.writes() if w.subresource == "status" and w.code == 200}
            return found.keys() >= set(names) and found

        return wait(written)

    def owners(self):
        return {name: write.client for name, write in self.edit().items()}

    def _wait_delivered(self):
        def delivered():
            time.sleep(0.3)  # The audit log has the times, so this need not compete for the CPU.
            listed = self._site.cluster.list(Parcel, self.editor.namespace)
            return all(parcel["status"]["value"] == parcel["spec"]["value"] for parcel in listed)

        wait(delivered, timeout_seconds=300)


def _takeover_seconds(site, probe, role, how):
    """From the signal until the last affected key, edited just after it, has its new status."""
    owners = probe.owners()
    victim = site.active_watcher() if role == "watcher" else random.choice(site.all(role))
    names = [name for name, owner in owners.items() if role == "watcher" or owner == victim.label]
    time.sleep(random.random())  # Anywhere between two beats.
    began = time.time()
    writes = probe.edit(names, after=lambda: os.kill(victim.pid, how))
    victim.wait_exited(timeout_seconds=30)
    site.replace(victim)
    site.heal()
    return max(write.done for write in writes.values()) - began


def _takeovers(site, repeats):
    probe = _Probe(site, "takeovers", _PROBED_KEYS)
    for role in ("worker", "watcher"):
        for how in (signal.SIGKILL, signal.SIGTERM):
            seconds = [_takeover_seconds(site, probe, role, how) for _ in range(repeats)]
            median = statistics.median(seconds)
            yield f"{how.name} to a {role}: median {median:.2f} s, longest {max(seconds):.2f} s"
    probe.editor.clear()


def _false_takeovers(site, seconds):
    def takeovers():
        logs = [member.log.read_text() for member in site.members]
        return sum(log.count(sign) for log in logs for sign in ("it ran out", '"holds ', "is watching"))

    before, spinners = takeovers(), 4 * os.cpu_count()
    with ExitStack() as stack:
        editor = stack.enter_context(Editor(site.cluster, "busy"))
        for _ in range(spinners):
            stack.enter_context(Process([sys.executable, "-c", "while True: pass"], None))
        time.sleep(seconds)
    yield f"beside {spinners} busy loops for {seconds} s: {takeovers() - before} lost leases or takeovers"
    editor.clear()


def _shares(site):
    probe, before = _Probe(site, "shares", SHARED_KEYS), None
    while True:
        owners = probe.owners()
        shares = ", ".join(
            f"{count / SHARED_KEYS:.1%}" for count in sorted(Counter(owners.values()).values())
        )
        yield f"{len(site.all('worker'))} workers reconciled {shares} of {SHARED_KEYS} keys"
        if before is not None:
            moved = sum(owner != before[name] for name, owner in owners.items())
            yield f"  adding the last one moved {moved / SHARED_KEYS:.1%}"
        if len(site.all("worker")) == 5:
            return
        before = owners
        site.add("worker", CONTROLLERS[:1])
        site.heal()


def measure(site, repeats, busy_seconds):
    yield from _takeovers(site, repeats)
    yield from _false_takeovers(site, busy_seconds)
    yield from _shares(site)
