"""The example CronJob operator, under a rig and under `decklog run`."""

import copy
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import msgspec
import pytest
import sqlalchemy as sa
import yaml
from click.testing import CliRunner

from decklog import ApiError
from decklog.admission.configurations import CONFIGURATIONS
from decklog.check import check
from decklog.cli.main import decklog
from decklog.data.streams.admissions import Role
from decklog.data.streams.records import Outcome
from decklog.kinds import Job
from decklog.sandbox import tool
from decklog.store.db.database import Database
from decklog.workers.loading import load_controller
from decklog.workers.webhooks.local import PORT_LABEL
from tests.docs.snippets import written_in
from tests.processes import ROOT, Installation

SOURCE = ROOT / "examples" / "cronjob" / "cronjobs.py"
EXAMPLE = yaml.safe_load(SOURCE.with_name("example.yaml").read_text())
NAME, V1, V2 = "cronjobs.batch.example.com", "cronjobs.v1.batch.example.com", "cronjobs.v2.batch.example.com"
cronjobs = load_controller(str(SOURCE))


def example(namespace, name="report", **spec):
    made = copy.deepcopy(EXAMPLE)
    made["metadata"] = {"name": name, "namespace": namespace}
    made["spec"] |= spec
    return made


def registered(cluster):
    return [each for kind in CONFIGURATIONS.values() for each in cluster.list(kind, labels=PORT_LABEL)]


@contextmanager
def removing_the_crd(cluster):
    """With nobody to convert, the kind would keep the garbage collector of the shared cluster busy."""
    try:
        yield
    finally:
        cluster.delete("crd", NAME)
        cluster.wait(lambda: cluster.get("crd", NAME) is None)


@pytest.fixture(scope="class")
def rig(open_rig):
    with open_rig(cronjobs) as opened, removing_the_crd(opened):
        yield opened


class TestUnderARig:
    def test_old_version_is_defaulted_stored_in_the_new_and_read_in_both(self, rig, here, tmp_path):
        zone = {"metadata": {"annotations": {"batch.example.com/time-zone": "Asia/Tokyo"}}}
        rig.patch("namespace", here, zone)
        rig.settle()
        command = [tool("kubectl"), f"--kubeconfig={rig.kubeconfig}", f"--cache-dir={tmp_path}", "apply"]
        text = yaml.safe_dump(example(here))
        applied = subprocess.run(
            [*command, "--validate=false", "-f-"], input=text, capture_output=True, text=True
        )
        assert (applied.returncode, applied.stderr) == (
            0,
            "Warning: use batch.example.com/v2, where the schedule has named fields\n",
        )
        old, new = (rig.get(version, "report", here)["spec"] for version in (V1, V2))
        assert old.pop("schedule") == "30 6 * * 1-5"
        assert new.pop("schedule") == {
            "minute": "30",
            "hour": "6",
            "dayOfMonth": "*",
            "month": "*",
            "dayOfWeek": "1-5",
        }
        assert old == new and new["timeZone"] == "Asia/Tokyo"
        assert new["jobTemplate"] == EXAMPLE["spec"]["jobTemplate"]
        assert rig.get("crd", NAME)["status"]["storedVersions"] == ["v2"]

    @pytest.mark.parametrize(
        ("changes", "reason"),
        [
            ({"schedule": "61 * * * *"}, "the minute is '61', but must be from 0 to 59"),
            ({"schedule": "* * *"}, "the month is ''"),
            ({"schedule": "0 0 30 2 *"}, "never fires"),
            ({"timeZone": "Mars/Olympus"}, "no time zone Mars/Olympus"),
            ({"name": "n" * 53}, "at most 52 characters"),
        ],
    )
    def test_invalid_object_is_refused_in_words(self, rig, here, changes, reason):
        with pytest.raises(ApiError) as refusal:
            rig.create(example(here, **changes))
        assert refusal.value.code == 403 and reason in str(refusal.value)

    def test_server_side_apply_works_across_versions(self, rig, here):
        """The API server then converts objects from which it has taken required fields."""
        rig.apply(example(here, suspend=True))
        rig.patch(V2, "report", {"spec": {"jobsToKeep": 9}}, here, manager="other")
        spec = rig.apply(example(here, schedule="0 0 * * *"))["spec"]
        assert (spec["schedule"], spec["jobsToKeep"], spec.get("suspend")) == ("0 0 * * *", 9, None)

    def test_jobs_start_on_schedule_and_follow_the_concurrency_policy(self, rig, here):
        def jobs_after_a_day():
            rig.settle()
            rig.advance(timedelta(days=1))
            rig.settle()
            return [
                job["metadata"]["name"]
                for job in rig.list(Job, here)
                if "deletionTimestamp" not in job["metadata"]
            ]

        hour = (datetime.now(UTC).hour + 12) % 24
        rig.create(example(here, schedule=f"0 {hour} * * *"))
        (first,) = jobs_after_a_day()
        assert jobs_after_a_day() == rig.get(V1, "report", here)["status"]["active"] == [first]
        rig.patch(V1, "report", {"spec": {"concurrencyPolicy": "Replace"}}, here)
        (later,) = jobs_after_a_day()
        assert int(later.removeprefix("report-")) - int(first.removeprefix("report-")) == 2 * 86400

    def test_failed_conversion_tells_the_reader_and_is_recorded(self, rig, here, monkeypatch):
        rig.create(example(here))
        rig.settle()  # The reconciler uses what is broken next, too.
        with monkeypatch.context() as patch:
            patch.setattr(
                cronjobs.primary.__annotations__["spec"].__annotations__["schedule"], "fields", None
            )
            with pytest.raises(ApiError, match=f"CronJob {here}/report cannot be converted from v2 to v1"):
                rig.get(V1, "report", here)
            # The API server's own cache of v1 may be converting the object meanwhile, and fails as well.
            failed = rig.wait(lambda: [r for r in rig.reviews() if r.admission.role is Role.CONVERT])
            assert {(each.outcome, each.error.type) for each in failed} == {(Outcome.ERROR, "TypeError")}


def test_run_registers_records_and_cleans_up_also_after_a_crash(control_plane, cluster, tmp_path, here):
    def command(*arguments, status=0):
        result = CliRunner().invoke(decklog, arguments, env={"DECKLOG_HOME": str(tmp_path / "home")})
        assert result.exit_code == status, result.output
        return result.stdout

    (definition,) = yaml.safe_load_all(command("manifests", "--crds", "-c", str(SOURCE)))
    cluster.install(definition)
    arguments = "run", "-c", str(SOURCE), "--watch-namespace", here
    with Installation(tmp_path, control_plane.kubeconfig) as installation, removing_the_crd(cluster):
        crashed = installation.start(*arguments).wait_ready()
        crashed.kill()
        left = {each["metadata"]["name"] for each in registered(cluster) if "cronjobs" in str(each)}
        unreviewed = example(here, "unreviewed", schedule={}, suspend=True) | {
            "apiVersion": "batch.example.com/v2"
        }
        assert len(left) == 2 and "timeZone" not in cluster.create(unreviewed)["spec"]

        running = installation.start(*arguments).wait_ready()
        assert not left & {each["metadata"]["name"] for each in registered(cluster)}
        with pytest.raises(ApiError):
            cluster.create(example(here, schedule="99 * * * *"))
        cluster.create(example(here))
        assert running.metric("decklog_webhook_certificate_expiry_timestamp_seconds") > 0
        generated = example(here, timeZone="Asia/Tokyo") | {
            "metadata": {"generateName": "a-", "namespace": here}
        }
        name = cluster.create(generated)["metadata"]["name"]
        version = cluster.patch(V2, name, {"spec": {"timeZone": None}}, here)["metadata"]["resourceVersion"]
        cluster.wait(lambda: version in command("events", "-n", here))
        cluster.wait(lambda: "denied" in command("history", "--reviews"))
        running.stop(grace_seconds=60)
        assert not [each for each in registered(cluster) if "cronjobs" in str(each)]
        restored = cluster.get("crd", NAME)
        assert restored["spec"]["conversion"] == definition["spec"]["conversion"]
        assert not restored["metadata"].get("annotations")

    (denied,) = msgspec.json.decode(command("history", "--outcome=denied", "--user=admin", "-ojson"))
    assert (denied["webhook"], denied["trigger"], denied["primary"]["name"]) == ("check", "create", "report")
    shown = command("show", denied["id"])
    assert f"create of CronJob {here}/report by admin" in shown and "denied: the minute is '99'" in shown
    why = command("why", "cronjob/report", "-n", here, "--field", "spec.timeZone")
    assert "spec.timeZone was defaulted by webhook default of cronjobs, in review " in why
    why_again = command("why", f"cronjob/{name}", "-n", here, "--field", "spec.timeZone")
    assert '"Asia/Tokyo" -> "UTC"' in why_again and "was defaulted by webhook default" in why_again
    mutation = command("show", why.partition("in review ")[2].split()[0])
    assert "spec.timeZone" in mutation and f"get Namespace {here}" in mutation
    with Database.open(f"sqlite:///{tmp_path}/home/history.db") as database, database.read() as tx:
        verdicts = tx.rows(
            sa.text(
                "SELECT webhook, outcome, patched FROM decklog_reviews WHERE name = 'report' "
                "ORDER BY started_at, webhook DESC"
            )
        )
        assert verdicts == [
            ("default", "ok", 1),
            ("check", "denied", 0),
            ("default", "ok", 1),
            ("check", "ok", 0),
        ]
        assert not tx.rows(sa.text("SELECT id FROM decklog_reconciles WHERE triggered_by = 'create'"))

    assert "different" not in command("replay", "--all", "-c", str(SOURCE))
    (stricter := tmp_path / "stricter.py").write_text(SOURCE.read_text().replace("NAME = 52", "NAME = 5"))
    replayed = command("replay", "--reviews", "-c", str(stricter), status=1)
    assert f"would now be denied by check: create of CronJob {here}/report by admin" in replayed


@pytest.mark.long
def test_check_passes_and_tries_the_conversions():
    report = check(cronjobs, SOURCE.with_name("example.yaml"))
    assert report.passed and report.runs["round-trip"] > 10, str(report)


def test_cron_follows_the_zone_and_the_rule_for_days():
    from cron import Cron

    berlin, friday = ZoneInfo("Europe/Berlin"), datetime(2027, 3, 26, 12, tzinfo=UTC)
    weekdays = Cron.parse("30", "6", "*", "*", "1-5")
    assert weekdays.latest(friday, berlin) == datetime(2027, 3, 26, 5, 30, tzinfo=UTC)
    assert weekdays.after(friday, berlin) == datetime(2027, 3, 29, 4, 30, tzinfo=UTC)
    assert Cron.parse("0", "0", "1", "*", "7").after(friday, UTC) == datetime(2027, 3, 28, tzinfo=UTC)


def test_manual_builds_exactly_the_example():
    parts = [snippet.code for snippet in written_in("python") if snippet.page.name == "cronjob.md"]
    assert "".join(parts).split() == SOURCE.read_text().split('"""', 2)[2].split()
