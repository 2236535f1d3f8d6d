"""A part's port answers alike, whether or not a request goes through aiohttp."""

import asyncio
from urllib.parse import urlsplit

import pytest
from prometheus_client import Gauge

from decklog.service.endpoints import PATHS, Service
from decklog.service.listening import listening


async def ask(url, *parts):
    """The status, the content type and the body, and whether aiohttp has answered."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    for part in parts:
        writer.write(part.encode())
        await asyncio.sleep(0.001)
    head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    writer.close()
    first, *lines = head.split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    return (int(first.split()[1]), headers["Content-Type"], body), "Server" in headers


@pytest.mark.parametrize(
    ("headers", "statuses"),
    [
        ("host: localhost\r\nauthorization: right", [200, 503, 200]),
        ("Host: localhost", [200, 503, 401]),
        ("Host: example.com\r\nAuthorization: right", [200, 421, 421]),
    ],
)
async def test_plain_requests_and_others_get_the_same_answers(headers, statuses):
    service = Service(may_look=lambda visitor: visitor.headers.get("Authorization") == "right")
    Gauge("things", "How many", registry=service.registry).set(3)
    service.health.waiting("watcher", "none is running")
    async with listening(service, "127.0.0.1", 0, "--port") as url:
        for path, status in zip(PATHS, statuses, strict=True):
            start = f"GET {path} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n"
            plain, by_aiohttp = await ask(url, start + "\r\n")
            assert (plain[0], by_aiohttp) == (status, False)
            assert await ask(url, start + "Cookie: a=b\r\n\r\n") == (plain, True)
            assert (await ask(url, start[:6], start[6:], "\r\n"))[0] == plain


@pytest.mark.parametrize("cookie", ["", "Cookie: a=b\r\n"], ids=["plain", "through aiohttp"])
async def test_scrape_names_the_error_of_a_collector_and_the_next_one_works(cookie, caplog):
    service, counts = Service(), {}
    Gauge("things", "How many", registry=service.registry).set_function(lambda: counts["things"])
    request = f"GET /metrics HTTP/1.0\r\nHost: localhost\r\n{cookie}\r\n"
    async with listening(service, "127.0.0.1", 0, "--port") as url:
        (status, _, body), _ = await ask(url, request)
        assert status == 500
        assert body == "cannot collect the metrics (KeyError: 'things'): the log has the traceback\n"
        assert 'counts["things"]' in caplog.text
        counts["things"] = 3
        (status, _, body), _ = await ask(url, request)
        assert status == 200
        assert "things 3.0" in body


async def test_a_connection_that_never_asks_is_closed_with_the_port():
    async with listening(Service(), "127.0.0.1", 0, "--port") as url:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        assert (await ask(url, "GET /other HTTP/1.0\r\n\r\n"))[0][0] == 404
    assert await reader.read() == b""
    writer.close()
