import csv
import io
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import click
import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from msgspec.structs import replace

from decklog.cli.main import decklog
from decklog.cli.run.recorder import retention_arguments, retention_options
from decklog.data.objects import Kind
from decklog.data.streams.admissions import Reservation
from decklog.data.streams.quota import QuotaShare, QuotaSync, QuotaUsage
from decklog.data.streams.records import Failure, Outcome
from decklog.errors import DecklogError
from decklog.presenting.plain import iso_time
from decklog.store.retention.pruning import Retention
from tests.store.builders import CONFIG_MAP, item, record, write
from tests.webhooks.test_history import review

DECKLOG = [sys.executable, "-c", "from decklog.cli.main import main; main()"]
HOSTILE = '=HYPERLINK("x")\x1b[2J\r\nforged\u202e;@x'
DOCS = Path(__file__).parents[2] / "docs"


def widget(size):
    return item("blue", spec={"size": size}, managers={"kubectl-edit": {"f:spec": {"f:size": {}}}})


@pytest.fixture
def run(database_url, feed):
    """Three hours ago a Widget was listed. One hour ago it was edited and reconciled, then failed once."""
    start = time.time() - 3 * 3600
    edited = start + 2 * 3600
    old, new = (item("blue", kind=CONFIG_MAP, data={"size": size}) for size in "12")
    feed.listing(widget(1), at=start)
    feed.listing(old, kind=CONFIG_MAP, at=start)
    edit = feed.change(widget(2), at=edited)
    feed.change(new, at=edited + 1)
    feed.listing(edit, at=edited + 60, gap=True, detail="410 Gone")
    usage = QuotaUsage(0, "pods", "10", "4", (QuotaShare("dev", "4", "10"),))
    writes = [write(new, before=old, at=edited)]
    failure = Failure("ValueError", HOSTILE, traceback=f"Traceback\nValueError: {HOSTILE}")
    feed.history(
        record(edit, id="aa11", at=edited, writes=writes, quota=QuotaSync("oil", "u", 1, (usage,))),
        record(edit, id="bb22", at=edited + 3000, outcome=Outcome.ERROR, error=failure, worker=HOSTILE),
    )

    def invoke(*arguments):
        environment = {"DECKLOG_DATABASE_URL": database_url}
        return CliRunner().invoke(decklog, arguments, env=environment, catch_exceptions=False)

    return invoke


def test_history_filters(run):
    def ids(*arguments):
        return [line["id"] for line in json.loads(run("history", "-o", "json", *arguments).stdout)]

    assert ids("WD/blue") == ids("-n", "shop", "--limit", "0") == ["aa11", "bb22"]
    assert ids("--wrote", "cm/blue", "-n", "shop") == ids("--until", "30m ago") == ["aa11"]
    assert ids("--outcome", "Error,timeout") == ids("--since", "30m") == ids("--limit", "1") == ["bb22"]
    assert ids("-c", "other") == ids("--cluster", "staging") == []
    assert run("history", "--since", "yesterday").exit_code == 2


def test_summary_gives_the_failure_rate_and_the_failing_keys(run):
    assert (
        json.loads(run("history", "--summary", "-o", "json").stdout)["controllers"][0]["failure_rate"] == 0.5
    )
    printed = run("history", "--summary").stdout
    assert "50.0%" in printed
    assert "bb22" in printed.partition("Failing keys")[2]


def test_hostile_text_stays_text(run):
    for command in (["history"], ["show", "bb"], ["history", "-o", "csv"], ["show", "bb", "-o", "json"]):
        printed = run(*command).stdout
        assert "HYPERLINK" in printed
        assert printed.replace("\n", "").isprintable()
    _, failed = csv.DictReader(io.StringIO(run("history", "-o", "csv").stdout))
    assert failed["worker"].startswith("'=")
    assert failed["worker"].endswith(";'@x")


def test_show_gives_each_write_as_a_diff(run):
    assert '~ data.size: "1" -> "2"' in run("show", "a").stdout
    shown = json.loads(run("show", "a", "-o", "json").stdout)
    assert shown["reads"][0]["value"]["spec"] == {"size": 2}
    assert shown["writes"][0]["changes"] == [{"path": "data.size", "before": "1", "after": "2"}]


def test_why_ends_at_the_field_manager(run):
    printed = run("why", "cm/blue", "data.size").stdout
    assert re.search(r"reconcile aa11.*spec.size: 1 -> 2.*field manager kubectl-edit", printed, re.DOTALL)
    assert json.loads(run("why", "cm/blue", "-o", "json").stdout)["origin"] == "outside"


def test_why_tells_of_a_gap_that_may_hide_a_later_change(run):
    assert "410 Gone" in run("why", "widget/blue").stderr
    assert not run("why", "cm/blue").stderr


def test_selection_for_replay_or_export_tells_of_gaps(run, feed, tmp_path):
    feed.history(record(item("a"), settings="not hex"))
    assert "could not be stored" in run("export", "--all", "-f", str(tmp_path / "all.decklog")).stderr


def test_events_show_gaps_and_their_times_can_be_pasted(run):
    listed = run("events", "widgets", "--type", "modified")
    assert "410 Gone" in listed.stderr
    when = listed.stdout.splitlines()[1].split()[0]
    assert "size: 2" in run("get", "widget/blue", "--at", when).stdout


def test_object_in_the_past(run):
    assert json.loads(run("get", "widget/blue", "--at", "2h", "-o", "json").stdout)["spec"] == {"size": 1}
    assert run("diff", "widget/blue", "--from", "2h").stdout == "~ spec.size: 1 -> 2\n"
    with pytest.raises(DecklogError, match="not being recorded"):
        run("get", "widget/blue", "--at", "1d")


def test_quota_shows_a_tenants_total_and_each_share(run):
    rows = [line.split()[:6] for line in run("quota", "oil").stdout.splitlines()[1:]]
    assert rows == [["oil", "0", "pods", "(all)", "4", "10"], ["oil", "0", "pods", "dev", "4", "10"]]
    assert json.loads(run("quota", "--at", "2h", "-o", "json").stdout) == []


def test_quota_shows_a_reservation_until_it_expires_unless_its_object_was_stored(run, feed):
    def reserving(number, *reservations):
        made = review(number)
        return replace(made, started=began, admission=replace(made.admission, reservations=reservations))

    began, pods = time.time() - 600, {"pods of item 0": "1"}
    feed.history(
        reserving(1, Reservation("oil", pods)),
        reserving(2, Reservation("oil", pods, ended=True)),
        reserving(3, Reservation("gas", pods)),
    )

    def shown(seconds, *options):
        return run("quota", "oil", "--at", iso_time(began + seconds), *options).stdout

    quotas, reserved = shown(10).split("\n\n")
    assert "(all)" in quotas and re.fullmatch(r"TENANT .* REVIEW\noil .* pods of item 0  1 .*\n", reserved)
    (one,) = json.loads(shown(10, "--reservations", "-o", "json"))
    assert (one["amounts"], one["review"]) == (pods, review(1).id)
    assert len(shown(10, "--reservations", "-o", "csv").splitlines()) == 2
    assert "RESERVED" not in shown(-1) + shown(41) + run("quota").stdout


def test_documented_views_and_examples(run, feed, database):
    feed.history(review(1))
    feed.listing(kind=Kind("", "v1", "Pod", "pods"), end=False, writers=())
    page = (DOCS / "sql.md").read_text()
    with database.read() as tx:
        for view, columns in re.findall(r"^\| `(decklog_\w+)` \|.*\|(.*)\|$", page, re.MULTILINE):
            assert tx.rows(sa.text(f"SELECT {', '.join(re.findall(r'`([a-z_]+)`', columns))} FROM {view}"))
        rate, wrote, busiest, pods = (
            tx.rows(sa.text(sql)) for sql in re.findall(r"```sql(.*?)```", page, re.DOTALL)
        )
    assert rate == [("widgets", 50)]
    assert [row[1:] for row in wrote] == [("apply", "blue", "widgets", "Widget", "blue")]
    assert [row.changes for row in busiest] == [2, 2]
    assert [row[1:] for row in pods] == [("4", "10")]


def test_follow_prints_what_is_recorded_later(run, feed, database_url):
    command = [*DECKLOG, "history", "-f", "-o", "json", "--limit", "1", "--database-url", database_url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert json.loads(process.stdout.readline())["id"] == "bb22"
            feed.history(record(item("late"), id="cc33"))
            assert json.loads(process.stdout.readline())["id"] == "cc33"
        finally:
            process.kill()


def test_db_upgrade(database_url):
    printed = [
        CliRunner().invoke(decklog, ["db", "upgrade", "--database-url", database_url]).stdout for _ in "12"
    ]
    assert ("set up" in printed[0], "already" in printed[1]) == (True, True)


def test_recorder_states_its_retention_and_stops_cleanly(nats_server, tmp_path):
    urls = ["--nats-url", nats_server.url, "--database-url", f"sqlite:///{tmp_path}/history.db"]
    with subprocess.Popen([*DECKLOG, "recorder", *urls], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("history is kept for 14 days, up to 5 GB" in line for line in process.stderr)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["--retention-size", "500 mb", "--retention-age", "off"], "with no age limit, up to 0.5 GB"),
        (["--retention-size", "1GiB", "--retention-age", "1W"], "for 7 days, up to 1.07374 GB"),
        (["--retention-size", "5"], "at least 10MB"),
        (["--retention-age", "30"], "at least 1h"),
        (["--retention-age", "12M"], "at least 1h"),
        (["--retention-age", "365d", "--retention-size", "off"], "for 365 days, with no size limit"),
    ],
)
def test_retention_limits_as_people_type_them(arguments, printed):
    @click.command()
    @retention_options
    def recorder(retention_age, retention_size):
        click.echo(Retention(age=retention_age, size_bytes=retention_size))

    @click.command()
    @retention_options
    def parent(retention_age, retention_size):
        recorder(retention_arguments(retention_age, retention_size))

    assert printed in CliRunner().invoke(recorder, arguments).output
    assert printed in CliRunner().invoke(parent, arguments).output
