import http.client
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from support.cli import invoke_command
from support.server import start_server

from streamhash.server import schemas
from streamhash.server.app import format_server_url
from streamhash.server.security import create_access_policy


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "example.test"}, 400),
        ({"Host": "localhost.example.test:8000"}, 400),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ],
)
def test_host_and_origin_are_checked(shop_client, headers, status_code):
    response = shop_client.get("/api/info", headers=headers)
    assert response.status_code == status_code
    assert "access-control-allow-origin" not in response.headers


def test_page_opens_from_a_link_and_has_a_content_security_policy(shop_client):
    response = shop_client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert response.status_code == 200
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "unsafe" not in response.headers["content-security-policy"]


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_policy_generates_a_token_for_an_address_other_than_loopback(address):
    first, second = (create_access_policy(address, address, 8000, None).token for _ in range(2))
    assert len(first) >= 32
    assert first != second
    assert format_server_url(address, 8000, first).endswith(f":8000/?token={first}")


def test_token_is_accepted_as_a_header_or_exchanged_for_a_cookie(shop_index):
    with start_server(shop_index.path, token="secret") as client:
        for path in ("/", "/?token=wrong", "/api/info", "/openapi.json", "/api/info?token=secret"):
            assert client.get(path).status_code == 401
        assert client.get("/api/info", headers={"Authorization": "Bearer secre"}).status_code == 401
        assert client.get("/api/info", headers={"Authorization": "Bearer secret"}).status_code == 200

        response = client.get("/?token=secret", follow_redirects=True)

        assert (response.status_code, response.url.query) == (200, b"")
        assert client.get("/api/info").status_code == 200


@pytest.mark.parametrize("is_chunked", [False, True])
def test_oversized_body_gets_413(shop_client, is_chunked):
    chunks = [b" " * schemas.MAX_JSON_BYTES] * 8
    response = shop_client.post("/api/search", content=iter(chunks) if is_chunked else b"".join(chunks))
    assert response.status_code == 413
    assert "2 MiB" in response.json()["error"]


def test_oversized_body_is_refused_before_it_is_sent(shop_client):
    connection = http.client.HTTPConnection("127.0.0.1", shop_client.base_url.port, timeout=10)
    connection.request("POST", "/api/search", headers={"Content-Length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()


def test_full_queue_gets_503(shop_client, monkeypatch):
    monkeypatch.setattr("streamhash.server.security.MAX_PENDING_REQUESTS", 0)
    response = shop_client.get("/api/info")
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_internal_error_reveals_no_details(shop_client, monkeypatch):
    def raise_error(index):
        raise RuntimeError("/private/path")

    monkeypatch.setattr("streamhash.Index.info", raise_error)
    response = shop_client.get("/api/info", headers={"Connection": "close"})
    assert response.status_code == 500
    assert response.json() == {"error": "The request failed. The server's standard error has the cause."}


def test_static_route_serves_only_the_files_of_the_page(shop_client):
    assert shop_client.get("/static/app.js").status_code == 200
    assert shop_client.get("/static/..%2Fapp.py").status_code == 404


def test_serve_prints_a_loopback_address_and_stops_cleanly_on_sigint(shop_index):
    command = [sys.executable, "-m", "streamhash", "serve", shop_index.path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            assert httpx.get(f"{url}api/info", timeout=60, trust_env=False).json()["rows"] == len(shop_index)
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (0, "")


def test_serve_reports_a_port_in_use(shop_index):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = invoke_command("serve", str(shop_index.path), f"--port={listener.getsockname()[1]}")
    assert result.exit_code == 1
    assert "--port" in result.stderr
