import contextlib
import socket

import pytest
import trio
from structlog.testing import capture_logs

from stressd.errors import UsageError
from stressd.outputs import http
from stressd.settings import Address
from support.evidence import passing


def exchange(request, idle_connections=0):
    async def main():
        listeners = await http.listen("127.0.0.1:0")
        address = listeners[0].socket.getsockname()
        async with trio.open_nursery() as nursery, contextlib.AsyncExitStack() as streams:
            nursery.start_soon(http.serve, listeners, passing())
            for _ in range(idle_connections + 1):
                stream = await streams.enter_async_context(await trio.open_tcp_stream(*address))
            response = b""
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.send_all(request)
                response = b"".join([chunk async for chunk in stream])
            nursery.cancel_scope.cancel()
        return response

    return trio.run(main)


@pytest.mark.parametrize(
    ("line", "status", "ending"),
    [
        (b"GET /healthz", b"200", b"ok\n"),
        (b"HEAD /metrics?x=1", b"200", b"\r\n\r\n"),
        (b"GET /", b"404", b"/healthz\n"),
        (b"POST /metrics", b"405", b"GET\n"),
    ],
)
def test_routes(line, status, ending):
    response = exchange(line + b" HTTP/1.0\r\n\r\n")
    assert response.split()[1] == status
    assert response.endswith(ending)


@pytest.mark.parametrize(
    "junk", [b"\0\xff\r\n\r\n", b"GET /" + b"a" * 100_000], ids=["junk", "huge"]
)
def test_a_bad_request_is_dropped(junk):
    assert exchange(junk) == b""


def test_idle_connections_do_not_lock_a_scraper_out():
    assert b"stressd_info" in exchange(b"GET /metrics HTTP/1.0\r\n\r\n", idle_connections=100)


def test_a_busy_port_is_an_error_only_if_it_was_asked_for(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(*taken.getsockname())
        with pytest.raises(UsageError, match="cannot listen on"):
            trio.run(http.listen, str(address))
        monkeypatch.setattr(http, "DEFAULT_ADDRESS", address)
        with capture_logs() as logs:
            assert trio.run(http.listen, None) == []
    assert [entry["log_level"] for entry in logs] == ["warning"]
