"""Measures the watcher alone, fed faster than an API server can.

    python -m bench.watcher [EVENTS]

A loopback server in this process answers the first watch with ready-made events, one HTTP chunk each.
`decklog watcher` publishes them to a real NATS; both processes' CPU is counted.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

import psutil
from aiohttp import web

from bench.harness.programs import DECKLOG
from bench.store import reconcile
from decklog.bus import Bus, NatsOptions
from decklog.sandbox import NatsServer, Process, free_port

_ANSWERS = {
    "/apis": {"groups": []},
    "/api/v1": {"resources": [{"name": "configmaps", "kind": "ConfigMap", "namespaced": True}]},
    "/api/v1/namespaces/kube-system": {"metadata": {"uid": "bench"}},
    "/api/v1/configmaps": {"metadata": {"resourceVersion": "1"}},
}


async def measure(folder: Path, nats: NatsServer, count: int) -> dict[str, float]:
    lines = [b'{"type":"ADDED","object":%b}\n' % reconcile(number, 0)[0][1].body for number in range(count)]
    watching, go = asyncio.Event(), asyncio.Event()

    async def answer(request: web.Request) -> web.StreamResponse:
        if "watch" not in request.query:
            return web.json_response(_ANSWERS[request.path])
        await (response := web.StreamResponse()).prepare(request)
        watching.set()
        await go.wait()
        for line in lines:
            await response.write(line)
        return await asyncio.Future()

    runner = web.ServerRunner(web.Server(answer), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    kubeconfig = {
        "clusters": [{"name": "bench", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench"}}],
        "current-context": "bench",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    env = os.environ | {"KUBECONFIG": str(folder / "kubeconfig"), "DECKLOG_NATS_URL": nats.url}
    with Process([DECKLOG, "watcher", "--kind", "configmaps"], folder / "watcher.log", env=env) as watcher:

        def cpu_seconds() -> float:
            return sum(sum(psutil.Process(part.pid).cpu_times()[:2]) for part in (watcher, nats))

        async with asyncio.timeout(300), Bus.open(NatsOptions(nats.url), "default") as bus:
            await watching.wait()
            cpu, began, seen = cpu_seconds(), time.perf_counter(), 0
            go.set()
            async with aclosing(bus.events.follow()) as deliveries:
                while seen < count:
                    batch = (await anext(deliveries)).value
                    seen += len(batch.changes) if batch else 0
        figures = {
            "events": count,
            "events_per_second": count / (time.perf_counter() - began),
            "events_per_cpu_second": count / (cpu_seconds() - cpu),
            "watcher_memory_mb": psutil.Process(watcher.pid).memory_info().rss / 1e6,
        }
    await runner.cleanup()
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, NatsServer(Path(name) / "nats") as server:
        measured = asyncio.run(measure(Path(name), server, int(sys.argv[1]) if sys.argv[1:] else 200_000))
    print(json.dumps({figure: round(value) for figure, value in measured.items()}, indent=2))
