"""Checks that apply to every request: Host, origin, token and queue length. Adds the security headers."""

import hmac
import secrets
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import parse_qs

from starlette.requests import cookie_parser
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streamhash.server.messages import create_error_response
from streamhash.server.schemas import MAX_PENDING_REQUESTS

_SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


@dataclass(frozen=True)
class AccessPolicy:
    """`host_names` are the accepted names in the Host header. None accepts any, and requires a token."""

    host_names: frozenset[str] | None
    token: str | None
    cookie_name: str


def create_access_policy(host: str, bound_address: str, port: int, token: str | None) -> AccessPolicy:
    """Return the policy of a server that resolved `host` to the IP address `bound_address`."""
    cookie_name = f"streamhash-{port}"  # a browser shares cookies between the ports of a host
    if not ip_address(bound_address).is_loopback:
        return AccessPolicy(None, token or secrets.token_urlsafe(24), cookie_name)
    names = {"localhost", "127.0.0.1", "::1", bound_address, host.lower()}
    return AccessPolicy(frozenset(f"[{name}]" if ":" in name else name for name in names), token, cookie_name)


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy
        self._pending_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        handler = self._check_request(scope) or self._app
        self._pending_count += 1
        try:
            await handler(scope, receive, send_with_headers)
        finally:
            self._pending_count -= 1

    def _check_request(self, scope: Scope) -> Response | None:
        """Return the response that replaces the application's, or None to let the request through."""
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"").decode("latin-1").lower()
        host_names = self._policy.host_names
        if host_names is not None and _remove_port(host) not in host_names:
            return create_error_response(400, "Invalid Host header. Use the address that the server printed.")
        if _is_cross_origin(scope, headers, host):
            return create_error_response(403, "Cross-origin requests are not allowed.")
        if self._policy.token is not None and (response := self._check_token(scope, headers)):
            return response
        if self._pending_count >= MAX_PENDING_REQUESTS:
            message = f"{MAX_PENDING_REQUESTS} requests are already pending. Retry shortly."
            return create_error_response(503, message, {"Retry-After": "1"})
        return None

    def _check_token(self, scope: Scope, headers: dict[bytes, bytes]) -> Response | None:
        """Accept a bearer token or a cookie. `/?token=` sets the cookie and drops the token from the URL."""
        if scope["path"] == "/":
            url_token = parse_qs(scope["query_string"].decode("latin-1")).get("token", [""])[0]
            if self._matches_token(url_token):
                response = RedirectResponse("./", 303)
                response.set_cookie(self._policy.cookie_name, url_token, httponly=True, samesite="lax")
                return response
        scheme, _, bearer_token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        cookies = cookie_parser(headers.get(b"cookie", b"").decode("latin-1"))
        if scheme.lower() == "bearer" and self._matches_token(bearer_token):
            return None
        if self._matches_token(cookies.get(self._policy.cookie_name, "")):
            return None
        message = (
            "A valid token is required. Open the address that the server printed, "
            "or send the header 'Authorization: Bearer TOKEN'."
        )
        return create_error_response(401, message, {"WWW-Authenticate": "Bearer"})

    def _matches_token(self, candidate: str) -> bool:
        token = self._policy.token
        return token is not None and hmac.compare_digest(candidate.encode(), token.encode())


def _remove_port(host: str) -> str:
    name, _, port = host.rpartition(":")
    return name if name and port.isdecimal() else host


def _is_cross_origin(scope: Scope, headers: dict[bytes, bytes], host: str) -> bool:
    """Return whether another site made the request. Following a link to the page is allowed."""
    if (fetch_site := headers.get(b"sec-fetch-site")) is not None:
        is_link = scope["path"] == "/" and headers.get(b"sec-fetch-dest") == b"document"
        return fetch_site not in (b"same-origin", b"none") and not is_link
    origin = headers.get(b"origin")
    return origin is not None and origin.decode("latin-1").lower().partition("://")[2] != host
