"""`decklog show`: all about one reconcile."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click
import msgspec

from decklog.cli import audit_options as options
from decklog.cli import output as out
from decklog.cli.audit_text import describe_trigger, print_changes
from decklog.data.objects import Item
from decklog.data.records import Op, Outcome, Read, Record, unpack_digests

if TYPE_CHECKING:
    from decklog.store.database import Database
    from decklog.store.history import Reconcile


@click.command()
@click.argument("reconcile", metavar="ID")
@options.output_option("text", "json")
@options.with_database
def show(database: Database, reconcile: str, output: str) -> None:
    """Show what one reconcile was triggered by, read and wrote. The start of its id is enough."""
    from decklog.store import records

    with database.read() as tx:
        line = records.find(tx, reconcile)
        record = records.load(tx, line.id)
    if output == "json":
        out.print_json(_as_data(line, record))
    else:
        _print(line, record)
    if absent := records.missing(record):
        out.note(f"Gap: {len(absent)} of the versions that this reconcile refers to were not stored.")


def _result(record: Record, read: Read) -> Any:
    def decoded(digest: str) -> Any:
        return msgspec.json.decode(record.objects.get(digest, b"null"))

    if read.op is Op.LIST and read.result in record.objects:
        return [decoded(member) for member in unpack_digests(record.objects[read.result])]
    return decoded(read.result)


def _as_data(line: Reconcile, record: Record) -> dict[str, Any]:
    from decklog.store import writes
    from decklog.store.plain import plain

    data: dict[str, Any] = plain(line)
    return data | {
        "source": record.source,
        "settings": msgspec.json.decode(record.objects.get(record.settings, b"null")),
        "requeue_after": record.requeue_after,
        "triggers": plain(record.triggers),
        "reads": [plain(read) | {"value": _result(record, read)} for read in record.reads],
        "writes": plain(writes.reports(record)),
        "error": plain(record.error),
        "quota": msgspec.to_builtins(record.quota),
    }


def _describe_result(record: Record, read: Read) -> str:
    if read.failure is not None:
        return f"{read.failure.type}: {read.failure.message}"
    if not read.result:
        return "known to need no write" if read.op is Op.SETTLED else "not found"
    if (content := record.objects.get(read.result)) is None:
        return "(not stored)"
    if read.op is Op.LIST:
        return f"{len(unpack_digests(content))} objects"
    if read.op in (Op.GET, Op.FETCH):
        return f"version {Item.of(content).resource_version}"
    return f"{len(content)} bytes" if read.op in (Op.PAGE, Op.DISCOVER) else out.clip(content.decode(), 100)


def _section(title: str) -> None:
    out.echo()
    out.echo(title, bold=True)


def _print(line: Reconcile, record: Record) -> None:
    from decklog.store import writes

    waited = (
        f", after {out.duration(max(0, record.started - record.triggers[0].at))} in the queue"
        if record.triggers
        else ""
    )
    unknown = " (it is still running, or its worker died)" if record.outcome is Outcome.UNKNOWN else ""
    facts = {
        "Reconcile": record.id + (" (shadow: nothing was sent)" if record.shadow else ""),
        "Controller": record.controller,
        "Object": record.primary,
        "Worker": record.worker,
        "Started": out.moment(record.started) + waited,
        "Took": "" if unknown else out.duration(record.duration),
        "Outcome": record.outcome + unknown,
        "Runs again": "" if record.requeue_after is None else f"after {out.duration(record.requeue_after)}",
        "Repeated": line.repeated_at and f"{line.repeats}x, last {out.moment(line.repeated_at)}",
        "Hot loop": record.throttled,
        "Settings": record.objects.get(record.settings, b"").decode(),
    }
    for name, fact in facts.items():
        if fact:
            out.echo(f"{name + ':':12}{fact}")
    if record.triggers:
        _section("Triggers")
    for trigger in record.triggers:
        out.echo(f"  {out.moment(trigger.at)}  {describe_trigger(trigger)}")
    if record.reads:
        _section("Reads")
    for read in record.reads:
        query = f" [{out.clip(read.query, 100)}]" if read.query and read.op is not Op.SETTLED else ""
        out.echo(f"  {read.op} {read.ref}{query}: {_describe_result(record, read)}")
    _section("Writes" if record.writes else "No writes")
    for write in writes.reports(record):
        target = f"{write.ref} {write.subresource}".strip()
        failure = f" ({write.failure.message})" if write.failure else ""
        out.echo(
            f"  {write.verb} {target} at +{out.duration(write.at - record.started)}: {write.outcome}{failure}"
        )
        print_changes(write.changes, "    ")
    if error := record.error:
        _section("Error")
        for text in (error.traceback or f"{error.type}: {error.message}").splitlines():
            out.echo(f"  {text}")
