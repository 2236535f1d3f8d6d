"""What the listener makes of the head of a request."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from decklog.workers.webhooks.wire import HEAD_BYTES, Connection, Head, Refusal

POST = b"POST /a/b?timeout=10s HTTP/1.1\r\n"


@asynccontextmanager
async def connected():
    """A connection that the test reads itself, and the caller's socket."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    _, connection = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: Connection(lambda _: asyncio.sleep(0), set()), ours
    )
    with theirs:
        try:
            yield connection, theirs
        finally:
            connection.transport.abort()
            await asyncio.sleep(0)


async def head_of(sent):
    async with connected() as (connection, caller):
        caller.send(sent + b"\r\n{}")
        head = await connection.read_head()
        assert await connection.read(2) == b"{}"
        return head


async def test_requests_are_read_however_they_are_cut():
    sent = (POST + b"Content-Length: 2\r\n\r\n{}") * 2

    async def read_two():
        return [await connection.read((await connection.read_head()).length) for _ in range(2)]

    async with connected() as (connection, _):
        for size in range(1, len(sent)):
            reading = asyncio.create_task(read_two())
            for start in range(0, len(sent), size):
                connection.data_received(sent[start : start + size])
                await asyncio.sleep(0)
            assert await reading == [b"{}", b"{}"]


async def test_caller_that_sends_ahead_is_held_up_and_loses_nothing():
    sent = bytes(range(256)) * HEAD_BYTES
    async with connected() as (connection, caller), asyncio.timeout(60):
        sending = asyncio.create_task(asyncio.get_running_loop().sock_sendall(caller, sent))
        while connection.transport.is_reading():
            await asyncio.sleep(0)
        assert not sending.done()
        assert await connection.read(len(sent)) == sent
        await sending
        caller.close()
        with pytest.raises(ConnectionError):
            await connection.read_head()


async def test_answer_that_is_not_taken_holds_the_next_one_up():
    async with connected() as (connection, caller), asyncio.timeout(60):
        connection.write(bytes(left := 2**22))
        draining = asyncio.create_task(connection.drain())
        await asyncio.sleep(0)
        assert not draining.done()
        while left:
            left -= len(await asyncio.get_running_loop().sock_recv(caller, left))
        await draining


@pytest.mark.parametrize(
    ("sent", "length", "is_last"),
    [
        (POST + b"content-LENGTH:  2 \r\n", 2, False),
        (POST + b"Content-Length: 2\r\nConnection:TE, Close\r\n", 2, True),
        (POST + b"X-Content-Length: 1\r\nContent-Length: 2\r\n", 2, False),
        (POST + b"Transfer-Encoding: chunked\r\n", None, False),
        (b"POST /a/b HTTP/1.0\r\nContent-Length: 2\r\n", 2, True),
    ],
)
async def test_head_is_read_and_the_body_is_left(sent, length, is_last):
    assert await head_of(sent) == Head(b"POST", "/a/b", length, is_last)


@pytest.mark.parametrize(
    "sent",
    [
        b"\r\n",
        b"PRI * HTTP/2.0\r\n",
        b"POST /a/b\r\n",
        b"POST /\xff HTTP/1.1\r\n",
        b"CONNECT a:1 HTTP/1.1\r\n",
        b"GET / HTTP/1.1\n\n" + POST,
        POST + b"Content-Length: 2\r\nContent-Length: 3\r\n",
        POST + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n",
        POST + b"Content-Length: 2\r\nTransfer-Encoding : chunked\r\n",
        POST + b"Content-Length: -2\r\n",
        POST + b"Content-Length: " + b"9" * 5000 + b"\r\n",
        POST + b"Content-Length: " + b"0" * 5000 + b"2\r\n",
        POST + b"Connection: upgrade\r\nUpgrade: h2c\r\n",
    ],
    ids=lambda sent: repr(sent[-40:]),
)
async def test_head_that_leaves_a_doubt_is_refused(sent):
    with pytest.raises(Refusal) as refused:
        await head_of(sent)
    assert refused.value.status == 400
