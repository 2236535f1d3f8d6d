"""Sends ready-made writes, 64 at a time, and reads nothing: the least that any controller could do.

Each argument is a JSON file with a list of `[method, path, body]`. The first file is sent at once, and each
further one at a SIGUSR1. It imports nothing of decklog's, so that it starts quickly.
"""

import asyncio
import base64
import json
import os
import signal
import ssl
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

_AT_ONCE = 64
_CONTENT_TYPES = {"POST": "application/json", "PATCH": "application/merge-patch+json"}


def _session() -> aiohttp.ClientSession:
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
    return aiohttp.ClientSession(
        cluster["server"],
        connector=aiohttp.TCPConnector(
            ssl=ssl.create_default_context(cadata=authority), keepalive_timeout=60
        ),
        headers={"Authorization": f"Bearer {user['token']}"},
    )


async def _send(session: aiohttp.ClientSession, writes: Iterator[list[Any]]) -> None:
    for method, path, body in writes:
        headers = {"Content-Type": _CONTENT_TYPES[method]}
        async with session.request(method, path, json=body, headers=headers) as response:
            answer = await response.read()
        if not response.ok:
            raise RuntimeError(f"{method} {path} failed: {answer.decode()}")


async def main(files: list[str]) -> None:
    signalled = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signalled.set)
    async with _session() as session:
        for writes in [iter(json.loads(Path(file).read_text())) for file in files]:
            await asyncio.gather(*(_send(session, writes) for _ in range(_AT_ONCE)))
            await signalled.wait()
            signalled.clear()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1:]))
