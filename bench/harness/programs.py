"""Runs a contender and measures it, counting every process that it starts. Linux only."""

import asyncio
import contextlib
import os
import re
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.harness.cluster import Cluster
from decklog.sandbox import Process, free_port

BENCH = Path(__file__).parents[1]
OUT = BENCH / "out"
DECKLOG = Path(sys.executable).with_name("decklog")

# An idle API server takes about 5% of a core.
_QUIET_CORES = 0.2
_QUIET_SECONDS = 2.0
_SAMPLE_SECONDS = 0.5


class Command(NamedTuple):
    """How to start a contender. One with `has_readyz` is given a `--port`."""

    arguments: Sequence[str | Path]
    env: Mapping[str, str] = {}
    has_readyz: bool = False


def decklog(*arguments: str | Path, **env: str) -> Command:
    return Command([DECKLOG, *arguments], env, has_readyz=True)


class Program:
    """A running command. If it exits before the `with` block does, the run fails."""

    def __init__(self, cluster: Cluster, command: Command, *, name: str = "contender") -> None:
        self._cluster = cluster
        self._port = free_port() if command.has_readyz else None
        # A URL left in the shell must not send a benchmark to someone's real broker or database.
        inherited = {
            key: value for key, value in os.environ.items() if not re.fullmatch("DECKLOG_.*_URL", key)
        }
        own = {"KUBECONFIG": str(cluster.kubeconfig), "DECKLOG_HOME": str(cluster.home)}
        self._process = Process(
            [*command.arguments, *([f"--port={self._port}"] if self._port else [])],
            cluster.directory / f"{name}.log",
            env={**inherited, **own, **command.env},
        )

    def __enter__(self) -> Self:
        self._servers_before = self._servers_cpu_seconds()
        self.started = time.perf_counter()
        self._process.start()
        self._watchdog = self._cluster.supervise(self._wait_exited())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._watchdog.cancel()
        self._process.stop(grace_seconds=30)

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        """End it with no warning. The run goes on."""
        self._watchdog.cancel()
        self._process.kill()

    async def metric(self, name: str) -> float:
        """The sum of a metric's series."""
        text = await asyncio.to_thread(self._get, "/metrics")
        families = text_string_to_metric_families(text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._process.pid)

    def children_cpu_seconds(self) -> float:
        """Of the processes that it has started. Those of `decklog run` are the recorder and nats-server."""
        return sum(cpu_seconds(child.pid) for child in psutil.Process(self.pid).children())

    def exact_cpu_seconds(self) -> float:
        """Of its first process's main thread only, but not rounded to the kernel's ticks."""
        return int(Path(f"/proc/{self._process.pid}/schedstat").read_text().split()[0]) / 1e9

    def control_plane_cpu_seconds(self) -> float:
        """What the API server and etcd have used since it started."""
        return self._servers_cpu_seconds() - self._servers_before

    def peak_memory_mb(self) -> float:
        return peak_memory_mb(self._process.pid)

    def first_process_memory_mb(self) -> float:
        """The peak without the processes that it has started."""
        return _kib(Path(f"/proc/{self.pid}/status").read_text())["VmHWM"] * 1024 / 1e6

    async def wait_ready(self) -> None:
        while self._port and not await asyncio.to_thread(self._is_ready):
            await asyncio.sleep(0.1)

    async def wait_quiet(self) -> float:
        """Wait until both it and the API server are idle, and return when they became so.

        Work left over after the last visible write, such as recording history, is counted this way.
        """
        await self.wait_ready()
        pids = (self._process.pid, self._cluster.plane.apiserver.pid)
        busy_until = time.perf_counter()
        while time.perf_counter() - busy_until < _QUIET_SECONDS:
            before = sum(map(cpu_seconds, pids))
            await asyncio.sleep(_SAMPLE_SECONDS)
            if sum(map(cpu_seconds, pids)) - before > _QUIET_CORES * _SAMPLE_SECONDS:
                busy_until = time.perf_counter()
        return busy_until

    def _servers_cpu_seconds(self) -> float:
        return sum(
            cpu_seconds(server.pid) for server in (self._cluster.plane.apiserver, self._cluster.plane.etcd)
        )

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            self._get("/readyz")
            return True
        return False

    def _get(self, path: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self._port}{path}", timeout=5) as answer:
            return str(answer.read().decode())

    async def _wait_exited(self) -> None:
        while not self._process.wait_exited(timeout_seconds=0):
            await asyncio.sleep(0.2)
        raise self._process.failure(f"exited with status {self._process.returncode}")


def _tree(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def cpu_seconds(pid: int) -> float:
    total = 0.0
    for process in _tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def peak_memory_mb(pid: int) -> float:
    """Add up the most that this process and each of its descendants has had resident, less what they share.

    A page that several of them share now counts once. One that is shared with any other process counts in
    full, so a single process has exactly the kernel's figure for its peak.
    """
    total = 0
    of_files: dict[tuple[str, ...], list[int]] = {}
    for process in _tree(pid):
        folder = Path(f"/proc/{process.pid}")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            rollup, peak = _kib((folder / "smaps_rollup").read_text()), _kib((folder / "status").read_text())
            if "VmHWM" not in peak:
                continue
            # Only a fork shares anonymous pages, and Pss divides each among those that have it.
            total += peak["VmHWM"] - (rollup["Anonymous"] - rollup["Pss_Anon"])
            for mapping in re.split(r"^(?=[0-9a-f]+-)", (folder / "smaps").read_text(), flags=re.M)[1:]:
                (offset, device, inode), sizes = mapping.split(maxsplit=5)[2:5], _kib(mapping)
                if inode != "0":
                    of_files.setdefault((device, inode, offset), []).append(sizes["Rss"] - sizes["Anonymous"])
    return (total - sum(sum(sizes) - max(sizes) for sizes in of_files.values())) * 1024 / 1e6


def _kib(text: str) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r"^(\w+):\s*(\d+) kB", text, re.M)}


def disk_mb(directory: Path) -> float:
    files = (path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files) / 1e6
