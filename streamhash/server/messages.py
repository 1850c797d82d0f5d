"""Decoding of request bodies and query strings, and encoding of JSON responses."""

import asyncio
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import parse_qsl

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from streamhash.io.serialization import JsonValue, convert_to_json_value
from streamhash.server.schemas import BODY_TIMEOUT_SECONDS, RowId

_MAX_SAFE_INTEGER = 2**53 - 1  # JavaScript rounds larger JSON numbers
_LINGER_SECONDS = 2
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Return the request body. Raise 413 as soon as it is known to exceed `max_bytes`."""
    declared_size = int(request.headers.get("content-length", 0))
    body = bytearray()
    if declared_size <= max_bytes:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                has_more = True
                while has_more and len(body) <= max_bytes:
                    message = await request.receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    body += message.get("body", b"")
                    has_more = message.get("more_body", False)
        except TimeoutError:
            raise HTTPException(408, f"The body did not arrive in {BODY_TIMEOUT_SECONDS} seconds.") from None
    if max(declared_size, len(body)) > max_bytes:
        raise HTTPException(413, f"The request body exceeds the limit of {max_bytes >> 20} MiB.")
    return bytes(body)


def decode_json[Message](body: bytes, message_type: type[Message]) -> Message:
    """Parse and validate `body`. Raise 400 for malformed JSON and 422 for an invalid field."""
    try:
        if _SURROGATE_ESCAPE.search(body):  # msgspec rejects a lone surrogate, which an id may contain
            return msgspec.convert(json.loads(body), message_type)
        return msgspec.json.decode(body, type=message_type)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"Invalid request: {error}.") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise HTTPException(400, f"The request body must be a JSON object: {error}.") from None


def decode_query_string[Message](request: Request, message_type: type[Message]) -> Message:
    """Parse and validate the query string, which is UTF-8 that may encode lone surrogates."""
    try:
        query_string = request.scope["query_string"].decode()
        parameters = parse_qsl(query_string, keep_blank_values=True, errors="surrogatepass")
        return msgspec.convert(dict(parameters), message_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise HTTPException(422, f"Invalid query string: {error}.") from None


def convert_for_client(value: object) -> JsonValue:
    """Convert `value` to JSON values, with each integer that JavaScript would round as a string."""
    return _quote_large_integers(convert_to_json_value(value))


def convert_ids_for_client(ids: list[RowId]) -> list[RowId]:
    """`convert_for_client` for a list of ids, which is on the path of every search."""
    return [str(value) if type(value) is int and abs(value) > _MAX_SAFE_INTEGER else value for value in ids]


def _quote_large_integers(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return [_quote_large_integers(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) > _MAX_SAFE_INTEGER else value


def _encode_json(content: object) -> bytes:
    try:
        return msgspec.json.encode(content)
    except UnicodeEncodeError:  # a lone surrogate, which the slower standard encoder writes as an escape
        return json.dumps(content, separators=(",", ":"), default=msgspec.structs.asdict).encode()


def create_json_response(
    content: object, status_code: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode_json(content), status_code, headers, "application/json")


def create_error_response(
    status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return create_json_response({"error": message}, status_code, headers)


class LingeringResponse(Response):
    """Sends its content at once, then discards the unread request body for a short time.

    Closing a socket with unread data resets the connection, and the client would never see the response.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):  # the client has had the response since before the timeout began
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body", "body": b""})


def create_oversized_body_response(message: str) -> Response:
    return LingeringResponse(
        _encode_json({"error": message}), 413, {"Connection": "close"}, "application/json"
    )
