"""A closed-loop HTTP load generator that is light enough to share cores with the server."""

import asyncio
import itertools
import json
import re
import time

import uvloop

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def encode_requests(path, bodies):
    """Return one complete HTTP request per JSON body."""
    header = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    payloads = (json.dumps(body) for body in bodies)
    return [f"{header}Content-Length: {len(payload)}\r\n\r\n{payload}".encode() for payload in payloads]


class _Connection(asyncio.Protocol):
    """Sends the next of the shared `requests` as soon as a response is complete."""

    def __init__(self, requests, bodies):
        self.finished = asyncio.get_running_loop().create_future()
        self._requests = requests
        self._bodies = bodies
        self._buffer = b""

    def connection_made(self, transport):
        self._transport = transport
        self._send_next_request()

    def data_received(self, data):
        self._buffer += data
        header, separator, body = self._buffer.partition(b"\r\n\r\n")
        if not separator or len(body) < int(_CONTENT_LENGTH.search(header)[1]):
            return
        if not header.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The request failed: {self._buffer!r}")
        if self._request_index < len(self._bodies):
            self._bodies[self._request_index] = body
        self._buffer = b""
        self._send_next_request()

    def connection_lost(self, error):
        if self._request_index is None:
            self.finished.set_result(None)
        else:
            self.finished.set_exception(error or ConnectionError("The server closed the connection."))

    def _send_next_request(self):
        self._request_index, request = next(self._requests, (None, None))
        if request is None:
            self._transport.close()
        else:
            self._transport.write(request)


def send_requests(port, requests, request_count, connection_count):
    """Cycle through `requests` on loopback. Return the seconds taken and the JSON of the first cycle."""
    remaining = enumerate(itertools.islice(itertools.cycle(requests), request_count))
    bodies = [None] * min(request_count, len(requests))

    async def run_connection():
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(
            lambda: _Connection(remaining, bodies), "127.0.0.1", port
        )
        await connection.finished

    async def measure_connections():
        start = time.perf_counter()
        await asyncio.gather(*(run_connection() for _ in range(connection_count)))
        return time.perf_counter() - start

    return uvloop.run(measure_connections()), [json.loads(body) for body in bodies]
