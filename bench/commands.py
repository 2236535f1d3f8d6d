"""Times each command: those that read history on a generated one, and the start-up of the others.

    python -m bench.commands --reconciles 10000 [--database FILE_OR_URL | --postgres]

`process` is the command as a user runs it. `work` is the same inside this process, which leaves out the
imports and so shows what grows with history. Each is a median of three, in milliseconds.
"""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from bench.store import generate, milliseconds, parse_arguments, stored, workspace
from decklog.cli.main import decklog
from decklog.presenting.plain import iso_time
from decklog.store.db.database import Database
from decklog.store.query import history, objects
from decklog.store.query.history import HistoryFilter

CONTROLLER = "--controller bench.widgets:widgets"
# The long-running commands share most of their imports with `run`, whose start-up `make bench` includes.
STARTING = (
    *("--version", "--help", "run --help", "chart", "dockerfile", "new project", f"manifests {CONTROLLER}"),
    *(f"manifests {CONTROLLER} --install --image shop", "manifests --controller capsule-tenant --stand-ins"),
)


def reading(database: Database) -> list[str]:
    """Commands about the middle of history, which is far from both ends of any index."""
    name = f"widget-{stored(database) // 2 + 1}"
    with database.read() as tx:
        (line,) = history.page(tx, HistoryFilter(primary=objects.parse(tx, f"widget/{name}"))).items
    then, soon = iso_time(line.started), iso_time(line.started + 10)
    return [
        *("db upgrade", "history", f"history widget/{name}", "history widget/busy", "history widgets"),
        *(f"history --wrote configmap/{name}", "history --wrote configmap/busy", "history --outcome error"),
        *("history -c troubled", "history -n troubled", "history --hot-loops", f"history --until {then}"),
        *(f"history --summary --since {then} --until {soon}", f"show {line.id[:12]}"),
        *("events", f"events widget/{name}", "events widget/busy", "events configmaps"),
        *(f"events --until {then}", f"why configmap/{name}", "why configmap/busy data.value"),
        *(
            f"why configmap/busy --at {then}",
            f"get widget/busy --at {then}",
            f"diff widget/busy --from {then}",
        ),
        *("quota", "quota tenant-7", f"quota --at {then}", f"export {line.id} -o one.decklog"),
        f"replay {line.id} {CONTROLLER}",
        # These have to read all of history.
        *("history --summary", "history --worker nobody", "events --type deleted"),
        f"history --summary --since {then}",  # This reads half of it.
    ]


def as_process(command: str) -> None:
    program = Path(sys.executable).with_name("decklog")
    subprocess.run([program, *command.split()], check=True, capture_output=True)
    shutil.rmtree("project", ignore_errors=True)


def in_process(command: str) -> None:
    if (result := CliRunner().invoke(decklog, command.split(), catch_exceptions=False)).exit_code:
        sys.exit(f"`decklog {command}` failed: {result.output}")


def main() -> None:
    arguments = parse_arguments(__doc__)
    with workspace(arguments) as (folder, url), contextlib.chdir(folder):
        generate(url, arguments.reconciles)
        with Database.open(url) as database:
            print(f"{stored(database):,} reconciles in {database}\nprocess   work")
            commands = reading(database)
        # An installed package has its bytecode, which a checkout may have been told not to write.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"DECKLOG_DATABASE_URL": url, "PYTHONPATH": str(Path(__file__).parents[1])}
        for command in (*STARTING, *commands):
            whole = milliseconds(functools.partial(as_process, command))
            work = round(milliseconds(functools.partial(in_process, command))) if command in commands else ""
            print(f"{whole:7.0f} {work:>6}  {command}", flush=True)


if __name__ == "__main__":
    main()
