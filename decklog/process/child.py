"""A child process that logs to a file, can be made to fail, and does not outlive its parent.

On Linux the kernel kills the child even when the parent gets SIGKILL. Elsewhere that takes a
normal interpreter exit. The child has its own session, so Ctrl-C reaches only the parent, which
can then shut down in order.
"""

import abc
import atexit
import contextlib
import ctypes
import os
import pwd
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol, Self

from decklog.errors import DecklogError

LOOPBACK = "127.0.0.1"

_PR_SET_PDEATHSIG = 1
# Below the ephemeral range, so that no outgoing connection takes a stopped server's port.
_PORTS = range(15000, 32000)
_ports_given: set[int] = set()


def free_port() -> int:
    """Return a loopback port that is free now and that this process has not been given before."""
    for port in random.SystemRandom().choices(_PORTS, k=1000):
        if port not in _ports_given:
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind((LOOPBACK, port))
                _reserve(probe)
                _ports_given.add(port)
                return port
    raise DecklogError(f"no free port between {_PORTS.start} and {_PORTS.stop}; stop some servers")


def _reserve(probe: socket.socket) -> None:
    """Keep other processes from choosing the probe's port before our server has bound it.

    A connection that is closed from this end leaves the port in TIME_WAIT for about a minute. Meanwhile
    another probe cannot bind it, but a server can, because servers set SO_REUSEADDR.
    """
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    probe.settimeout(1)
    probe.listen()
    with socket.create_connection(probe.getsockname(), timeout=1):
        probe.accept()[0].close()


class Startable(abc.ABC):
    """Runs for the length of a `with` block."""

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def stop(self) -> None: ...

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


class Child(Protocol):
    """What `Process` needs of a `subprocess.Popen`."""

    pid: int

    @property
    def returncode(self) -> int | None: ...
    def wait(self) -> int: ...


class Process(Startable):
    """A command that can be started, stopped and started again with the same arguments.

    `ready` is polled after each start until it returns true; an `OSError` from it means "not yet".
    `env` replaces the environment, and `user` is the account to run as, which takes root.
    With no `log`, it writes where this process does. If `spawn` gives a child, that stands for the command.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path | None,
        *,
        ready: Callable[[], bool] = lambda: True,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: pwd.struct_passwd | None = None,
        stop_signal: signal.Signals = signal.SIGTERM,
        spawn: Callable[[], Child | None] = lambda: None,
    ) -> None:
        self.command = [str(part) for part in command]
        self.name = Path(command[0]).name
        self.log = log
        self._ready = ready
        self._spawn = spawn
        self._stop_signal = stop_signal
        self._options: dict[str, Any] = {"env": env, "cwd": cwd}
        if user is not None:
            self._options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        self._child: Child | None = None
        self._exited = threading.Event()
        self._exited.set()

    @property
    def pid(self) -> int:
        """The id of the latest child."""
        if self._child is None:
            raise DecklogError(f"{self.name} has not been started; call start() first")
        return self._child.pid

    @property
    def running(self) -> bool:
        """Whether the child is alive, paused or not."""
        return not self._exited.is_set()

    @property
    def returncode(self) -> int | None:
        """The exit status of the latest child, once it has one."""
        return self._child.returncode if self._child else None

    def start(self, *, timeout_seconds: float = 90) -> None:
        """Start the child unless it is running, and wait until it is ready."""
        if not self.running:
            spawned: Future[Child] = Future()
            exited = threading.Event()
            threading.Thread(target=self._keep, args=(spawned, exited), name=self.name, daemon=True).start()
            try:
                self._child = spawned.result()
            except (OSError, subprocess.SubprocessError) as error:
                raise DecklogError(
                    f"cannot start {self.name}: {error}; check the path and its mode"
                ) from error
            self._exited = exited
            atexit.register(self.kill)
        try:
            self.wait_until(self._ready, timeout_seconds=timeout_seconds)
        except BaseException:
            self.kill()
            raise

    def wait_until(self, condition: Callable[[], bool], *, timeout_seconds: float = 90) -> None:
        """Poll `condition`, failing as soon as the child exits."""
        began = time.monotonic()
        while True:
            with contextlib.suppress(OSError):
                if condition():
                    return
            waited = time.monotonic() - began
            if waited > timeout_seconds:
                raise self.failure(f"was not ready after {timeout_seconds:g} s")
            # A fast server is noticed within milliseconds, and a slow one is not pestered.
            if self._exited.wait(min(0.002 + waited / 20, 0.1)):
                raise self.failure(f"exited with status {self.returncode}")

    def wait_exited(self, *, timeout_seconds: float) -> bool:
        """Wait for the child to exit, and return whether it has."""
        return self._exited.wait(timeout_seconds)

    def stop(self, *, grace_seconds: float = 5) -> None:
        """Ask the child to exit, and kill it after the grace period."""
        self._signal(self._stop_signal)
        self.resume()
        self._exited.wait(grace_seconds)
        self.kill()

    def kill(self) -> None:
        """End the child as a crash would."""
        self._signal(signal.SIGKILL, children=True)
        self._exited.wait()
        atexit.unregister(self.kill)

    def restart(self) -> None:
        """Stop the child, then start it on the same ports and data."""
        self.stop()
        self.start()

    def pause(self) -> None:
        """Freeze the child: its connections stay open and nothing answers."""
        self._signal(signal.SIGSTOP, children=True)
        if sys.platform == "linux":
            # On a busy machine, its other threads go on answering until one has taken the signal.
            deadline, stopped = time.monotonic() + 5, os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            with contextlib.suppress(ChildProcessError):
                while self.running and time.monotonic() < deadline:
                    if os.waitid(os.P_PID, self.pid, stopped):
                        break
                    time.sleep(0.001)

    def resume(self) -> None:
        """Undo `pause`."""
        self._signal(signal.SIGCONT, children=True)

    def failure(self, what: str) -> DecklogError:
        """Build an error that quotes the last line of the log and says where the rest is."""
        if self.log is None:
            return DecklogError(f"{self.name} {what}")
        last = "no output"
        with contextlib.suppress(OSError, IndexError), self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 4096))
            last = log.read().decode(errors="replace").strip().splitlines()[-1][-300:]
        return DecklogError(f"{self.name} {what} ({last}); see {self.log}")

    def _signal(self, number: signal.Signals, *, children: bool = False) -> None:
        if not self.running:
            return
        pids = [self.pid]
        if children:
            # PostgreSQL's backends start their own sessions, so a group signal would miss them.
            with contextlib.suppress(OSError):
                pids += map(int, Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split())
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _keep(self, spawned: "Future[Child]", exited: threading.Event) -> None:
        # The parent-death signal fires when the spawning *thread* ends, so this one stays.
        try:
            with self.log.open("ab") if self.log else contextlib.nullcontext() as log:
                child = self._spawn() or subprocess.Popen(
                    self.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=die_with_parent() if sys.platform == "linux" else None,
                    **self._options,
                )
        except Exception as error:
            spawned.set_exception(error)
            return
        spawned.set_result(child)
        child.wait()
        exited.set()


def die_with_parent() -> Callable[[], None]:
    """Call it before a fork, and its result in the child. Linux only."""
    # Looked up before the fork, after which the loader's lock may be held by a vanished thread.
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return in_child
