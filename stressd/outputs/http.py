"""Serves /metrics and /healthz: one request to a connection, each with a deadline."""

import contextlib
from http import HTTPStatus

import h11
import structlog
import trio

from stressd.errors import UsageError
from stressd.outputs import metrics
from stressd.results.evidence import Evidence
from stressd.settings import DEFAULT_ADDRESS, Address, parse_address

log = structlog.get_logger()
_CONNECTIONS_MAX = 64
_REQUEST_BYTES_MAX = 16384
_DEADLINE_SECONDS = 10
_TEXT = "text/plain; charset=utf-8"


async def listen(setting: str | None) -> list[trio.SocketListener]:
    """A busy port is an error if the user asked for it, and only a warning if it is the default."""
    if setting == "off":
        return []
    address = parse_address(setting) if setting else DEFAULT_ADDRESS
    try:
        with trio.fail_after(_DEADLINE_SECONDS):
            listeners = await trio.open_tcp_listeners(address.port, host=address.host)
    except (OSError, UnicodeError, trio.TooSlowError) as error:
        problem = f"cannot listen on {address}: {getattr(error, 'strerror', None) or repr(error)}"
        if setting:
            raise UsageError(problem) from None
        log.warning(f"{problem}; running without metrics (see --listen)")
        return []
    bound = Address(*listeners[0].socket.getsockname()[:2])
    log.info("serving metrics", url=f"http://{bound}/metrics")
    return listeners


async def serve(listeners: list[trio.SocketListener], evidence: Evidence) -> None:
    open_scopes: list[trio.CancelScope] = []

    async def handle(stream: trio.SocketStream) -> None:
        # The oldest gives way, so that idle connections cannot lock a scraper out.
        if len(open_scopes) >= _CONNECTIONS_MAX:
            open_scopes.pop(0).cancel()
        with trio.move_on_after(_DEADLINE_SECONDS) as scope:
            open_scopes.append(scope)
            with contextlib.suppress(trio.BrokenResourceError, h11.ProtocolError):
                await _answer(stream, evidence)
        if scope in open_scopes:
            open_scopes.remove(scope)

    await trio.serve_listeners(handle, listeners)


async def _answer(stream: trio.SocketStream, evidence: Evidence) -> None:
    connection = h11.Connection(h11.SERVER, max_incomplete_event_size=_REQUEST_BYTES_MAX)
    while (request := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await stream.receive_some(_REQUEST_BYTES_MAX))
    if not isinstance(request, h11.Request):
        return
    status, content_type, body = _route(request, evidence)
    headers = {
        "Content-Type": content_type,
        "Content-Length": str(len(body)),
        "Connection": "close",
    }
    response = h11.Response(status_code=status, reason=status.phrase, headers=[*headers.items()])
    await stream.send_all(connection.send(response) + (b"" if request.method == b"HEAD" else body))


def _route(request: h11.Request, evidence: Evidence) -> tuple[HTTPStatus, str, bytes]:
    path = request.target.partition(b"?")[0]
    if request.method not in (b"GET", b"HEAD"):
        return HTTPStatus.METHOD_NOT_ALLOWED, _TEXT, b"use GET\n"
    if path == b"/metrics":
        return HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.render(evidence)
    if path == b"/healthz":
        return HTTPStatus.OK, _TEXT, ", ".join(["ok", *evidence.caveats()]).encode() + b"\n"
    return HTTPStatus.NOT_FOUND, _TEXT, b"try /metrics or /healthz\n"
