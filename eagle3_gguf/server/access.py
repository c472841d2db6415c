"""Who may talk to the server. These checks come before a body is read."""

import hashlib
import hmac
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.server.errors import HttpError

_PUBLIC_PATHS = ("/", "/health", "/v1/health")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _host_name(authority: str) -> str:
    """Empty if it is malformed."""
    try:
        parts = urlsplit(f"//{authority}")
    except ValueError:
        return ""
    return (
        (parts.hostname or "").removesuffix(".") if parts.netloc == authority and "@" not in authority else ""
    )


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _host_name(origin.partition("://")[2]):
        raise Eagle3Error(
            f"{text!r} is not an origin. Give --cors-origins one such as http://localhost:3000."
        )
    return origin


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # so that not even a key's length shows in the time taken


@dataclass(frozen=True)
class Access:
    keys: tuple[bytes, ...] = ()  # digests
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # besides loopback's own names

    @classmethod
    def of(cls, keys: list[str], origins: list[str], hosts: list[str]) -> "Access":
        if not all(key and key.isascii() and key.isprintable() for key in keys):
            raise Eagle3Error("An API key is empty, or is not printable ASCII. Give another.")
        if not all(names := tuple(map(_host_name, hosts))):
            raise Eagle3Error("--allow-host is not a host's name. Give one such as llm.example.org.")
        return cls(tuple(_digest(key.encode()) for key in keys), tuple(map(_origin, origins)), names)

    def check_host(self, scope: Scope) -> None:
        """A web page can point its own name at 127.0.0.1, and then only this header gives it away."""
        name = _host_name(Headers(scope=scope).get("host", "localhost"))
        if not is_loopback(name) and name not in self.hosts:
            raise HttpError(
                403, "That Host is not this server's. Use localhost, or add it with --allow-host."
            )

    def check_origin(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        allowed = (*self.origins, f"http://{host}", f"https://{host}")
        if origin is not None and origin.lower() not in allowed and "*" not in allowed:
            raise HttpError(
                403, "Pages from that Origin may not call this server. Add it with --cors-origins."
            )

    def check_key(self, scope: Scope) -> None:
        if not self.keys or scope["path"] in _PUBLIC_PATHS:
            return
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        digest = _digest(given.encode("latin-1"))
        if not sum(hmac.compare_digest(digest, key) for key in self.keys):
            raise HttpError(
                401,
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY.",
                code="invalid_api_key",
            )


@dataclass(frozen=True)
class Gate:
    """Middleware that lets a request pass unless `check` raises."""

    app: ASGIApp
    check: Callable[[Scope], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.check(scope)
        except HttpError as error:
            await error.response()(scope, receive, send)
        else:
            await self.app(scope, receive, send)
