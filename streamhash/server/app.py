"""Assembles the ASGI application, and runs it on uvicorn."""

import logging
import os
import socket
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from ipaddress import ip_address
from pathlib import PurePath

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from streamhash.api.index import Index
from streamhash.errors import InputError, StreamhashError
from streamhash.server import schemas
from streamhash.server.messages import (
    create_error_response,
    create_json_response,
    create_oversized_body_response,
)
from streamhash.server.openapi import Endpoint, build_openapi_document
from streamhash.server.photos import PhotoOptions
from streamhash.server.routes import Handlers
from streamhash.server.security import AccessPolicy, SecurityMiddleware, create_access_policy

_SEARCH_PATH = "/api/search"
_EXPECTED_ERRORS = (HTTPException, ClientDisconnect, StreamhashError)
_SHUTDOWN_TIMEOUT_SECONDS = 3
_STATIC_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

_logger = logging.getLogger("streamhash")


def _list_endpoints(handlers: Handlers) -> list[Endpoint]:
    job_path = "/api/duplicates/{job}"
    return [
        Endpoint("POST", _SEARCH_PATH, handlers.search, schemas.SearchResponse, body=schemas.SearchRequest),
        Endpoint("GET", "/api/image", handlers.get_image, "image/jpeg", query=schemas.ImageParameters),
        Endpoint("POST", "/api/embed", handlers.embed_image, schemas.EmbedResponse, body="image/*"),
        Endpoint("GET", "/api/info", handlers.get_info, dict),
        Endpoint("GET", "/api/schema", handlers.get_schema, schemas.SchemaResponse),
        Endpoint("GET", "/api/rows", handlers.list_rows, schemas.RowsResponse, query=schemas.RowsParameters),
        Endpoint("GET", "/api/row", handlers.get_row, schemas.RowResponse, query=schemas.RowParameters),
        Endpoint(
            "POST",
            "/api/duplicates",
            handlers.start_deduplication,
            schemas.JobResponse,
            body=schemas.DuplicatesRequest,
        ),
        Endpoint(
            "GET", job_path, handlers.get_deduplication, schemas.JobResponse, query=schemas.JobParameters
        ),
        Endpoint("POST", f"{job_path}/plan", handlers.download_plan, "text/csv", body=schemas.PlanRequest),
    ]


def _create_constant_route(path: str, response: Response) -> Route:
    async def get_response(_: Request) -> Response:
        return response

    return Route(path, get_response)


def _create_static_routes() -> Iterator[Route]:
    """Yield one route per file of the page, so that no request value is ever used as a path."""
    for file in files("streamhash.server").joinpath("static").iterdir():
        if media_type := _STATIC_MEDIA_TYPES.get(PurePath(file.name).suffix):
            response = Response(
                file.read_bytes(), headers={"Cache-Control": "no-cache"}, media_type=media_type
            )
            yield _create_constant_route(
                "/" if file.name == "index.html" else f"/static/{file.name}", response
            )


async def _handle_error(index_path: str, _: Request, error: Exception) -> Response:
    """Convert an exception to a JSON error without a stack trace or the directory of the index."""
    match error:
        case HTTPException(status_code=413):
            return create_oversized_body_response(error.detail)
        case HTTPException():
            return create_error_response(error.status_code, error.detail, error.headers)
        case ClientDisconnect():
            return create_error_response(400, "The client disconnected.")
        case InputError():
            return create_error_response(400, str(error).replace(index_path, os.path.basename(index_path)))
        case StreamhashError():
            _logger.error("%s", error)
    # uvicorn logs any other exception, with its stack trace, on standard error.
    return create_error_response(500, "The request failed. The server's standard error has the cause.")


def create_app(index: Index, handlers: Handlers, policy: AccessPolicy) -> ASGIApp:
    endpoints = _list_endpoints(handlers)
    routes = [
        *(Route(endpoint.path, endpoint.handler, methods=[endpoint.method]) for endpoint in endpoints),
        _create_constant_route("/openapi.json", create_json_response(build_openapi_document(endpoints))),
        *_create_static_routes(),
    ]
    handle_error = partial(_handle_error, str(index.path))
    starlette_app = Starlette(
        routes=routes, exception_handlers=dict.fromkeys((*_EXPECTED_ERRORS, Exception), handle_error)
    )

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        """Call the search handler directly: Starlette's router and middleware cost as much as it does."""
        if scope["path"] != _SEARCH_PATH or scope["method"] != "POST":
            return await starlette_app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await handlers.search(request)
        except Exception as error:
            if not isinstance(error, _EXPECTED_ERRORS):
                logging.getLogger("uvicorn.error").exception("Search request failed")
            response = await handle_error(request, error)
        await response(scope, receive, send)

    return SecurityMiddleware(dispatch_request, policy)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise StreamhashError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        ) from error


def format_server_url(bound_address: str, port: int, token: str | None) -> str:
    """Return the address of the page. A wildcard address is shown as this machine's host name."""
    host = f"[{bound_address}]" if ":" in bound_address else bound_address
    if ip_address(bound_address).is_unspecified:
        host = socket.gethostname()
    return f"http://{host}:{port}/" + ("" if token is None else f"?token={token}")


class Server:
    """A listening socket for `index`. Port 0 selects a free port. Call `run`, then `close`."""

    def __init__(
        self,
        index: Index,
        host: str,
        port: int,
        *,
        token: str | None = None,
        photo_options: PhotoOptions | None = None,
        search_thread_count: int | None = None,
    ) -> None:
        self._socket = _listen(host, port)
        bound_address, bound_port = self._socket.getsockname()[:2]
        policy = create_access_policy(host, bound_address, bound_port, token)
        self.url = format_server_url(bound_address, bound_port, policy.token)
        self._handlers = Handlers(index, photo_options or PhotoOptions(), search_thread_count)
        config = uvicorn.Config(
            create_app(index, self._handlers, policy),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until `stop` is called or, on the main thread, until SIGINT or SIGTERM."""
        self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def close(self) -> None:
        self._handlers.close()
        self._socket.close()
