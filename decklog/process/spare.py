"""Starts a Python command in a copy of this process, which saves it the imports that both have.

The two also share the memory of those modules. The copy is made early and then waits, because a fork is safe
only while there is one thread, and because it must inherit nothing that a user's code has set up. Where that
cannot be done, and for every later start, the command is run as any other.
"""

import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

from setproctitle import setproctitle

from decklog.process.child import Child, Process, die_with_parent


class Spare:
    """Enter it in the main thread. `main` does what `python -m MODULE` would, with `sys.argv`."""

    def __init__(self, module: str, main: Callable[[], None]) -> None:
        self._module = module
        self._main = main
        self._waiting: _Fork | None = None

    def __enter__(self) -> Self:
        if _can_fork():
            with suppress(OSError):  # If processes are scarce, starting the command says so.
                self._waiting = _Fork(self._main)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._waiting is not None:
            self._waiting.discard()
            self._waiting = None

    def process(self, arguments: Sequence[str], env: Mapping[str, str]) -> Process:
        """It writes where this process does. Its first start uses the copy up."""

        def spawn() -> Child | None:
            fork, self._waiting = self._waiting, None
            if fork is not None:
                fork.begin([self._module, *arguments], env)
            return fork

        return Process([sys.executable, "-P", "-m", self._module, *arguments], None, env=env, spawn=spawn)


def _can_fork() -> bool:
    """On macOS, system libraries crash in a fork even of a single thread."""
    threads = Path("/proc/self/task")
    return sys.platform == "linux" and threads.is_dir() and len(list(threads.iterdir())) == 1


class _Fork:
    def __init__(self, main: Callable[[], None]) -> None:
        self.returncode: int | None = None
        tie = die_with_parent()
        reading, self._writing = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # A collection writes to every object that it walks, which would end the sharing.
        self.pid = os.fork()
        if not self.pid:
            os.close(self._writing)
            _live(main, reading, tie)
        os.close(reading)

    def begin(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        # If it has been killed meanwhile, `wait` tells.
        with suppress(BrokenPipeError), os.fdopen(self._writing, "wb") as pipe:
            pickle.dump((list(argv), dict(env)), pipe)

    def wait(self) -> int:
        try:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # SIGCHLD is ignored, so the status is lost. `subprocess` says 0 too.
            self.returncode = 0
        return self.returncode

    def discard(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        os.close(self._writing)
        self.wait()


def _live(main: Callable[[], None], orders: int, tie: Callable[[], None]) -> NoReturn:
    """All of the copy's life. It never returns, or it would go on with what its parent was doing."""
    status = 1
    try:
        os.setsid()
        tie()
        with os.fdopen(orders, "rb") as pipe:
            sys.argv, env = pickle.load(pipe)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        setproctitle(" ".join(sys.argv))  # So that a search for the parent's command line finds only that.
        os.environ.clear()
        os.environ.update(env)
        with suppress(OSError):
            os.chdir(f"/proc/{os.getppid()}/cwd")  # Where a new process would begin by now.
        main()
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
