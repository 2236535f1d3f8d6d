"""The console as it is deployed: two replicas on PostgreSQL, behind a proxy that ends TLS."""

import asyncio
import itertools
import ssl
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
import trustme
from aiohttp.test_utils import make_mocked_request

from decklog.console.access import Access
from decklog.sandbox import free_port
from tests.chaos.proxies import AbortingConnector
from tests.console.serving import BEARER, TOKEN, Page
from tests.processes import Installation
from tests.store.builders import T0, item, record

NAME = "history.example.org"


@asynccontextmanager
async def proxy(authority, ports):
    """Passes each connection on unchanged, to the next of the ports in turn. Gives its own port."""
    turns = itertools.cycle(ports)

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", next(turns))
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    authority.issue_cert(NAME).configure_cert(tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
    async with await asyncio.start_server(forward, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
async def test_two_replicas_behind_tls_act_as_one_and_keep_their_metrics_in(tmp_path, database_url, feeder):
    env = {"DECKLOG_CONSOLE_TOKEN": TOKEN, "DECKLOG_CONSOLE_HOSTS": NAME}
    authority, metrics_port = trustme.CA(), free_port()
    authority.configure_trust(trust := ssl.create_default_context())
    with Installation(tmp_path, "no-kubeconfig", database_url=database_url, env=env) as installation:
        replicas = [installation.start("console", "--metrics-port", str(port)) for port in (metrics_port, 0)]
        connector = AbortingConnector(ssl=trust, force_close=True)
        async with (
            proxy(authority, [replica.wait_ready().port for replica in replicas]) as port,
            aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session,
        ):
            headers = {"Host": NAME}

            async def ask(address, method="GET", form=None, **more):
                options = {"headers": headers | more, "server_hostname": NAME, "allow_redirects": False}
                response = await session.request(
                    method, f"https://127.0.0.1:{port}{address}", data=form, **options
                )
                await response.read()
                return response

            assert [(await ask(path)).status for path in ("/history", "/metrics")] == [401, 421]
            assert (await ask("/metrics", Host="127.0.0.1")).status == 401
            assert (await ask("/history", Host="other.example.org", **BEARER)).status == 421
            form = {"token": TOKEN, "next": "/history?limit=2"}
            signed = await ask("/sign-in", "POST", form, Origin=f"https://{NAME}")
            assert {"Secure", "HttpOnly"} <= set(signed.headers["Set-Cookie"].split("; "))
            headers["Cookie"] = signed.headers["Set-Cookie"].partition(";")[0]

            # The session and each page's cursor come from one replica and go to the other.
            address, rows = signed.headers["Location"], []
            while address:
                page = Page(await (await ask(address)).text())
                address, rows = page.link("Older"), rows + page.rows
            assert rows == [f"reconcile-{number}" for number in range(5, -1, -1)]
            after = (await (await ask("/api/v1/history")).json())["after"]
            feeder.history(record(item("late"), id="late", at=T0 + 99))
            tail = await (await ask(f"/api/v1/tail?after={after}")).json()
            assert [line["id"] for line in tail["items"]] == ["late"]

            async with session.get(f"http://127.0.0.1:{metrics_port}/metrics") as scraped:
                assert "decklog_ready 1" in await scraped.text()
            async with session.get(f"http://127.0.0.1:{metrics_port}/history", headers=BEARER) as absent:
                assert absent.status == 404


@pytest.mark.parametrize(
    ("access", "headers", "shown"),
    [
        (Access(TOKEN), {"Host": "localhost:8080"}, True),
        (Access(TOKEN), {"Host": "192.0.2.7"}, False),
        (Access(TOKEN), {"Host": "127.0.0.1", "X-Forwarded-For": "192.0.2.7"}, False),
        (Access(TOKEN), {"Host": "127.0.0.1", "X-Real-IP": "192.0.2.7"}, False),
        (Access(TOKEN), {"Host": "127.0.0.1", "x-forwarded-proto": "https"}, False),
        (Access(TOKEN), {"Host": "127.0.0.1", "Via": "1.1 proxy"}, False),
        (Access(TOKEN, [NAME]), {"Host": "localhost"}, False),
        (Access(TOKEN, on_loopback=False), {"Host": "localhost"}, False),
        (Access(TOKEN, on_loopback=False), {"Host": "192.0.2.7", **BEARER}, True),
    ],
)
def test_metrics_need_the_token_wherever_the_console_is_exposed(access, headers, shown):
    assert access.shows_metrics(make_mocked_request("GET", "/metrics", headers)) == shown
