"""The console over HTTP, on both databases."""

import asyncio
import time
from datetime import UTC, datetime

from openapi_schema_validator import validate as validate_answer
from openapi_spec_validator import validate as validate_description

from decklog.bus import NatsOptions
from decklog.console import values
from decklog.console.access import SESSION_SECONDS
from decklog.console.routes import ROUTES
from decklog.console.views import lists as list_views
from decklog.data.objects import Ref
from decklog.data.streams.records import Failure, Intent, Op, Read, Trigger, TriggerType, Verb, Write
from decklog.presenting.plain import iso_time
from decklog.store.db.database import Database
from decklog.store.db.positions import StoredStream
from decklog.store.query import gaps, searching
from tests.console.serving import BEARER, TOKEN, api, on_sqlite, serving
from tests.store.builders import CONFIG_MAP, T0, item, record, ref, write

PERIOD = f"since={iso_time(T0)}&until={iso_time(T0 + 600)}"
QUERIES = {
    "overview": PERIOD,
    "keys": PERIOD,
    "status": "",
    "find": "q=blue",
    "gaps": "",
    "write": "id=reconcile-3&number=0",
    "history": "",
    "tail": "after=0",
    "events": "",
    "object": "object=widget/blue",
    "diff": "object=cm/blue",
    "reconcile": "id=reconcile-3",
    "read": "id=reconcile-3&number=0",
    "export": "id=reconcile-3",
    "quotas": "",
    "tenant": f"tenant=oil&{PERIOD}",
}


@on_sqlite
async def test_every_page_and_call_needs_the_token_in_a_header(client):
    wrong = [{}, {"Authorization": "Bearer é"}, {"Authorization": f"Bearer {TOKEN[:-1]}"}]
    wrong += [{"Cookie": f"decklog-{client.port}={value}"} for value in (TOKEN, f"{2**40}.00", ".")]
    for name in (*ROUTES, "openapi.json"):
        for prefix in ("/", "/api/v1/"):
            for headers in wrong:
                response = await client.get(f"{prefix}{name}?token={TOKEN}", headers=headers)
                assert response.status == 401


@on_sqlite
async def test_a_session_ends_and_signing_in_stays_on_the_console(client, monkeypatch):
    for target in ("/history?limit=1", "//localhost/", "/\\localhost", "/\t/localhost", "http://localhost/"):
        signed = await client.post(
            "/sign-in", data={"token": f" {TOKEN}\n", "next": target}, allow_redirects=False
        )
        assert signed.headers["Location"] == (target if "history" in target else "/")
    client.session.cookie_jar.clear()
    cookie = {"Cookie": signed.headers["Set-Cookie"].partition(";")[0]}
    assert (await client.get("/history", headers=cookie)).status == 200
    later = time.time() + SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert (await client.get("/history", headers=cookie)).status == 401


@on_sqlite
async def test_only_known_host_names_are_served_and_always_under_the_policy(client):
    hosts = {"localhost:80": 200, "[::1]:80": 200, "history.example.org": 200}
    hosts |= {"other.example.org": 421, "localhost.example.org": 421, "127.0.0.1.example.org": 421, "[": 421}
    for host, status in hosts.items():
        response = await client.get("/", headers=BEARER | {"Host": host})
        assert (host, response.status) == (host, status)
        assert response.headers["Content-Security-Policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )
    assert (await client.delete("/api/v1/history", headers=BEARER)).status == 405


async def test_every_answer_fits_the_openapi_description_and_renders(client):
    description = await api(client, "openapi.json")
    validate_description(description)
    for name in ROUTES:
        assert (await client.get(f"/{name}?{QUERIES[name]}", headers=BEARER)).status == 200
        content = description["paths"][f"/api/v1/{name}"]["get"]["responses"]["200"]["content"]
        if "application/json" in content:
            schema = content["application/json"]["schema"] | {"components": description["components"]}
            validate_answer(await api(client, f"{name}?{QUERIES[name]}"), schema)


async def test_a_timeline_pages_through_everything_once_in_order(client):
    whole = (await api(client, "object?object=widget/blue"))["items"]
    subjects = [e["event"]["ref"]["kind"] if e["event"] else e["reconcile"]["id"] for e in whole]
    assert subjects == [word for n in range(5, -1, -1) for word in ("ConfigMap", f"reconcile-{n}", "Widget")]
    for limit in (1, 4, 6, 18):
        seen, cursor = [], ""
        while cursor is not None:
            page = await api(client, f"object?object=widget/blue&limit={limit}&cursor={cursor}")
            assert page["items"]
            seen, cursor = seen + page["items"], page["next"]
        assert seen == whole
    child = (await api(client, "object?object=cm/blue"))["items"]
    assert sum(entry["reconcile"] is not None for entry in child) == 6


async def test_a_search_that_runs_out_of_time_goes_on_and_misses_nothing(client, feeder, monkeypatch):
    # Several reconciles start at the same moment, across the edge of a window.
    feeder.history(*(record(item(f"w{n}"), at=T0 + 20 + n // 5, worker=f"w-{n % 4}") for n in range(20)))
    period = f"since={iso_time(T0 + 21)}&until={iso_time(T0 + 41)}"
    lists = ["history?worker=w-1", f"history?with_writes=true&{period}", "history?shadow=false"]
    lists += ["events?type=added", f"events?type=modified&{period}"]
    wholes = [(await api(client, address))["items"] for address in lists]
    assert [len(whole) for whole in wholes] == [5, 2, 26, 2, 4]
    monkeypatch.setattr(searching, "WINDOW", 2)
    for seconds in (0, 60):
        monkeypatch.setattr(list_views, "_SEARCH_SECONDS", seconds)
        for address, whole in zip(lists, wholes, strict=True):
            seen, cursor = [], ""
            while cursor is not None:
                page = await api(client, f"{address}&limit=2&cursor={cursor}")
                seen, cursor = seen + page["items"], page["next"]
            assert seen == whole
    monkeypatch.setattr(list_views, "_SEARCH_SECONDS", 0)
    # Each half of this filter fits some of the reconciles in one stretch of time, but none fits both.
    empty_so_far = await client.get("/history?worker=w-1&with_writes=true", headers=BEARER)
    assert "data-go-on" in await empty_so_far.text()


async def test_an_owned_object_is_a_child_even_if_never_written(client, feeder):
    owners = [{"apiVersion": "example.com/v1", "kind": "Widget", "name": "blue"}]
    metadata = {"name": "adopted", "namespace": "shop", "ownerReferences": owners}
    causes = [item("adopted", kind=CONFIG_MAP, metadata=metadata), item("unrelated", kind=CONFIG_MAP)]
    triggers = [Trigger(TriggerType.ADDED, T0, ref(each), feeder.change(each).digest) for each in causes]
    feeder.history(record(item("blue"), at=T0 + 99, triggers=triggers))
    story = await api(client, "object?object=widget/blue")
    assert [child["name"] for child in story["children"]] == ["adopted", "blue"]


async def test_any_two_versions_are_compared(client):
    ids = [event["id"] for event in (await api(client, "object?object=widget/blue"))["versions"]]
    found = await api(client, f"diff?object=widget/blue&from={ids[4]}&to={ids[1]}")
    assert found["changes"] == [{"path": "spec.size", "before": 1, "after": 4}]
    await api(client, f"diff?object=cm/blue&to={ids[0]}", 404)


@on_sqlite
async def test_unusual_reconciles_and_gaps_are_told(client, feeder, database):
    old, new = (item("file", kind=CONFIG_MAP, data={"ini": f"a=1\nb={n}\nc=3"}) for n in (1, 2))
    refused, remote = Failure("ApiError", "it is forbidden"), Ref("", "Node", "", "one", "edge")
    writes = [
        write(new, before=old),
        Write(2, Verb.EFFECT, Ref("", "", "", "notify"), "", b"[1]", T0),
        Write(3, Verb.DELETE, remote, "", b"", T0, failure=refused),
    ]
    lost, bodies = item("lost"), {each.digest: each.body for each in (old, new)}
    timer = [Trigger(TriggerType.TIMER, T0)]
    reads = [Read(Op.FETCH, remote, failure=refused)]
    feeder.history(
        record(lost, id="odd", writes=writes, objects=bodies, reads=reads, triggers=timer),
        record(lost, id="shadow", writes=writes, shadow=True),
        Intent("dead", "widgets", ref(lost), "worker-1", writes[1]),
    )
    with database.write() as tx:
        gaps.mark(tx, StoredStream.HISTORY, None, T0 + 5, "the stream was wiped")
    for address, texts in {
        "write?id=odd&number=0": [">-b=1</del>", ">+b=2</ins>"],
        "reconcile?id=odd": [
            "b=2",
            "it is forbidden",
            "on a timer",
            "were not stored",
        ],
        "reconcile?id=shadow": ["none of its writes was sent"],
        "reconcile?id=dead": ["its worker died"],
        "object?object=widget/lost": ["the stream was wiped", "shop/file"],
        "history": ["the stream was wiped"],
        "overview": ["No reconcile in this period"],
    }.items():
        page = await (await client.get(f"/{address}", headers=BEARER)).text()
        assert [text for text in texts if text not in page] == []


@on_sqlite
async def test_a_page_stops_comparing_lines_when_its_time_is_up(client, feeder, monkeypatch):
    for n in (1, 2):
        feeder.change(item("file", kind=CONFIG_MAP, data={"ini": f"a=1\nb={n}\nc=3"}), at=T0 + 90 + n)
    for seconds, compared in ((60, True), (-1, False)):
        monkeypatch.setattr(values, "_COMPARING_SECONDS", seconds)
        page = await (await client.get("/diff?object=cm/file", headers=BEARER)).text()
        assert (">-b=1</del>" in page, "b=1" in page) == (compared, True)


async def test_filters_totals_and_quota_over_time(client):
    async def ids(query):
        return [line["id"] for line in (await api(client, f"history?{query}"))["items"]]

    typed = datetime.fromtimestamp(T0 + 12, UTC).strftime("%Y-%m-%d %H:%M:%S")
    assert await ids(f"until={typed}&wrote= CM/blue &worker=") == ["reconcile-1", "reconcile-0"]
    assert await ids("outcome=Error,timeout&controller=widgets&controller=other") == ["reconcile-5"]
    overview = await api(client, f"overview?{PERIOD}")
    assert [(c["passes"], c["failures"]) for c in overview["controllers"]] == [(6, 1)]
    assert [line["id"] for line in overview["failing"]] == ["reconcile-5"]
    tenant = await api(client, f"tenant?tenant=oil&since={iso_time(T0)}&until={iso_time(T0 + 25)}")
    assert (tenant["quotas"][0]["total"], [s["used"] for s in tenant["samples"]]) == ("2", ["0", "1", "2"])


async def test_bad_input_gets_a_reason_as_json_and_as_a_page(client):
    for address, status, reason in [
        ("history?limit=1001", 400, "<= 1000"),
        ("history?outcom=error", 400, "unknown field"),
        ("history?outcome=fine", 400, "fine"),
        ("history?since=banana", 400, "is not a time"),
        ("history?cursor=x", 400, "cursor is malformed"),
        ("history?object=gizmo", 404, "it has ConfigMap, Widget"),
        ("overview?since=now&until=1h", 400, "ends before it starts"),
        ("object?object=widget/%00", 404, "history has no Widget"),
        ("object?object=widget/blue&cursor=a~b", 400, "cursor is malformed"),
        (f"tail?after={2**64}", 400, "after"),
        ("reconcile?id=reconcile", 400, "type more of the id"),
        ("read?id=reconcile-1&number=9", 404, "made 1 reads"),
        ("export", 400, "missing required field"),
        ("tenant?tenant=gas", 404, "no quota of tenant"),
        ("nowhere", 404, "nothing is at this address"),
    ]:
        assert reason in (await api(client, address, status))["error"]
        page = await client.get(f"/{address}", headers=BEARER)
        assert (page.status, 'role="alert"' in await page.text()) == (status, True)
    assert (
        await client.get("/?since=0001-01-01&until=9999-12-31T23:59:59.9999", headers=BEARER)
    ).status == 200


@on_sqlite
async def test_a_query_past_its_time_limit_is_stopped(database, feeder):
    feeder.history(*(record(item(f"w{number}"), at=T0 + number) for number in range(2000)))
    async with serving(database, query_seconds=0) as client:
        assert "time limit" in (await api(client, "history?limit=1000", 503))["error"]


@on_sqlite
async def test_an_empty_history_and_a_lost_nats_are_explained(database, nats_server):
    nats_server.stop()
    async with serving(database, nats=NatsOptions(nats_server.url)) as client:
        while not (await api(client, "overview"))["live_problem"]:
            await asyncio.sleep(0.05)
        page = await (await client.get("/", headers=BEARER)).text()
    assert "Nothing is recorded yet" in page
    assert "What is running now is unknown" in page


async def test_an_unusable_database_is_explained_and_then_recovers(tmp_path):
    (obstacle := tmp_path / "folder").touch()
    with Database(f"sqlite:///{obstacle}/history.db") as database:
        async with serving(database) as client:
            assert "cannot create" in (await api(client, "history", 503))["error"]
            obstacle.unlink()
            assert (await api(client, "history"))["items"] == []
