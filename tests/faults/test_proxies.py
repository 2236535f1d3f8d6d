"""The proxies that other tests rely on leave nothing behind that could fail a later test."""

import asyncio
from types import SimpleNamespace

import psutil
from yarl import URL

from decklog.process.child import LOOPBACK
from tests.chaos.proxies import ApiProxy, Link


async def test_closed_proxy_keeps_no_socket_though_the_server_is_slow_to_end_a_watch(control_plane):
    link = Link()
    plane = SimpleNamespace(url=await link.front(control_plane.url), ca_file=control_plane.ca_file)
    proxy = await ApiProxy(plane, control_plane.token).start()
    reader, writer = await asyncio.open_connection(LOOPBACK, URL(proxy.url).port)
    writer.write(b"GET /api/v1/namespaces?watch=1&resourceVersion=0 HTTP/1.1\r\nHost: proxy\r\n\r\n")
    await reader.readuntil(b"ADDED")
    link.silent = True
    writer.close()
    while proxy.watches:
        await asyncio.sleep(0.01)
    await proxy.close()
    ports = [each.raddr.port for each in psutil.Process().net_connections() if each.raddr]
    await link.close()
    assert URL(plane.url).port not in ports
