"""nats-server with JetStream, on loopback and behind a generated password.

The password is in a file that only its owner can read, never in a command line. Streams survive
in the directory from one server to the next, and two servers never share one.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from decklog.errors import DecklogError
from decklog.process.child import LOOPBACK, Process, Startable, free_port
from decklog.process.files import claim, write_private
from decklog.process.programs import nats_server

_USER = "decklog"
# Go lets its heap double between collections. A fifth nearly halves the server's memory, for little CPU.
_THRIFTY = {"GOGC": "20"}


class NatsServer(Process):
    """One server. `url` includes the credential, and `store` is JetStream's directory.

    `storage_bytes` is how much the streams' size limits may add up to. The server's own default is a share
    of the free disk, with which it refuses to create streams, or to open them again, as the disk fills.

    Port 0 picks a free one. `config` is appended to the generated configuration. A `thrifty` server takes
    less memory. `name`, `password`, `cluster_port` and `routes` (every server's `cluster_port`) are for
    `NatsCluster`.
    """

    def __init__(
        self,
        directory: Path,
        *,
        port: int = 0,
        config: str = "",
        storage_bytes: int = 2**50,
        thrifty: bool = False,
        name: str = "decklog",
        password: str | None = None,
        cluster_port: int | None = None,
        routes: Sequence[int] = (),
    ) -> None:
        self.directory = directory.absolute()
        self.store = self.directory / "jetstream"
        self.port = port or free_port()
        self._password = password or secrets.token_hex(16)
        self.url = self._url(self.port)
        self._lock: IO[str] | None = None
        self._config_file = self.directory / "nats.conf"

        authorization = {"user": _USER, "password": self._password, "timeout": 10}
        settings: dict[str, object] = {
            "server_name": name,
            "listen": f"{LOOPBACK}:{self.port}",
            "authorization": authorization,
            "jetstream": {"store_dir": str(self.directory), "max_file_store": storage_bytes},
        }
        if cluster_port is not None:
            settings["cluster"] = {
                "name": "decklog",
                "listen": f"{LOOPBACK}:{cluster_port}",
                "authorization": authorization,
                "routes": [self._url(route) for route in routes],
            }
        lines = [
            f"{key}: {json.dumps(value, indent=2, ensure_ascii=False)}" for key, value in settings.items()
        ]
        self._config = "\n".join([*lines, config, ""])
        super().__init__(
            [nats_server(), "--config", self._config_file],
            self.directory / "nats.log",
            ready=self._accepts_clients,
            env=_THRIFTY | os.environ if thrifty else None,
        )

    def start(self, *, timeout_seconds: float = 90) -> None:
        """Start the server and wait until it accepts the credential."""
        if self._lock is None:
            self._lock = claim(self.directory)
        try:
            write_private(self._config_file, self._config)
            super().start(timeout_seconds=timeout_seconds)
        except BaseException as error:
            self.kill()
            if isinstance(error, OSError):
                raise DecklogError(
                    f"cannot write to {self.directory}: {error.strerror}; check its disk"
                ) from None
            raise

    def kill(self) -> None:
        """End the server as a crash would, and release its directory."""
        super().kill()
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def usable_bytes(self) -> int:
        """How much the streams could hold: what they do now, and what is free on their disk."""
        held = 0
        for block in self.store.rglob("*.blk"):
            with contextlib.suppress(FileNotFoundError):
                held += block.stat().st_size
        return held + shutil.disk_usage(self.directory).free

    def has_jetstream(self) -> bool:
        """Whether JetStream answers, which in a NATS cluster takes an elected leader."""
        with self._send("SUB ready 1\r\nPUB $JS.API.INFO ready 0\r\n\r\n") as lines:
            reply = next((line for line in lines if line.startswith(b"{")), None)
        return reply is not None and "error" not in json.loads(reply)

    def _url(self, port: int) -> str:
        return f"nats://{_USER}:{self._password}@{LOOPBACK}:{port}"

    def _accepts_clients(self) -> bool:
        # Logging in tells this server apart from another that already has the port.
        with self._send("PING\r\n") as lines:
            return b"PONG\r\n" in lines

    @contextlib.contextmanager
    def _send(self, commands: str) -> Iterator[IO[bytes]]:
        login = json.dumps({"user": _USER, "pass": self._password, "verbose": False})
        with (
            socket.create_connection((LOOPBACK, self.port), timeout=0.5) as link,
            link.makefile("rb") as lines,
        ):
            link.sendall(f"CONNECT {login}\r\n{commands}".encode())
            yield lines


class NatsCluster(Startable):
    """Servers that form one NATS cluster. `url` is their `urls`, joined by commas."""

    def __init__(self, directory: Path, *, size: int = 3, config: str = "") -> None:
        password = secrets.token_hex(16)
        routes = [free_port() for _ in range(size)]
        self.servers = [
            NatsServer(
                directory / f"node-{index}",
                config=config,
                name=f"node-{index}",
                password=password,
                cluster_port=port,
                routes=routes,
            )
            for index, port in enumerate(routes)
        ]
        self.urls = [server.url for server in self.servers]
        self.url = ",".join(self.urls)

    def start(self) -> None:
        """Start every server and wait until JetStream answers through each."""
        try:
            for server in self.servers:
                server.start()
            for server in self.servers:
                server.wait_until(server.has_jetstream)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Stop every server."""
        for server in self.servers:
            server.stop()
