"""Checks a request's Host, Origin and API key, before its body is read."""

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
    """Returns the host of `host[:port]`, in lower case, or "" if the text is malformed."""
    try:
        parts = urlsplit(f"//{authority}")
    except ValueError:
        return ""
    return (
        (parts.hostname or "").removesuffix(".") if parts.netloc == authority and "@" not in authority else ""
    )


def _origin(text: str) -> str:
    """Returns an origin from `--cors-origins` as a browser would send it, and refuses a malformed one."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _host_name(origin.partition("://")[2]):
        raise Eagle3Error(
            f"{text!r} is not an origin. Give --cors-origins one such as http://localhost:3000."
        )
    return origin


def _digest(key: bytes) -> bytes:
    """Hashes a key, so that the time that a comparison takes does not reveal even its length."""
    return hashlib.sha256(key).digest()


@dataclass(frozen=True)
class Access:
    """Says who may use the server. Each `check_` method raises `HttpError` for a request that may not.

    `keys` are the digests of the API keys, and with none no key is needed. `origins` are allowed besides the
    server's own, and `hosts` besides the loopback names.
    """

    keys: tuple[bytes, ...] = ()
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()

    @classmethod
    def of(cls, keys: list[str], origins: list[str], hosts: list[str]) -> "Access":
        """Builds it from the command line's values, and refuses any that are malformed."""
        if not all(key and key.isascii() and key.isprintable() for key in keys):
            raise Eagle3Error("An API key is empty, or is not printable ASCII. Give another.")
        if not all(names := tuple(map(_host_name, hosts))):
            raise Eagle3Error("--allow-host is not a host's name. Give one such as llm.example.org.")
        return cls(tuple(_digest(key.encode()) for key in keys), tuple(map(_origin, origins)), names)

    def check_host(self, scope: Scope) -> None:
        """Stops DNS rebinding, in which a web page points its own host name at 127.0.0.1."""
        name = _host_name(Headers(scope=scope).get("host", "localhost"))
        if not is_loopback(name) and name not in self.hosts:
            flag = f"--allow-host {name[:253] or 'NAME'}"
            raise HttpError(403, f"That Host is not this server's. Use localhost, or serve with {flag}.")

    def check_origin(self, scope: Scope) -> None:
        """Refuses a request from a web page that is neither the server's own nor listed."""
        headers = Headers(scope=scope)
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        allowed = (*self.origins, f"http://{host}", f"https://{host}")
        if origin is not None and origin.lower() not in allowed and "*" not in allowed:
            raise HttpError(
                403, "Pages from that Origin may not call this server. Add it with --cors-origins."
            )

    def check_key(self, scope: Scope) -> None:
        if not self.keys or scope["path"] in _PUBLIC_PATHS or scope["path"].startswith("/page/"):
            return
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both headers, and then either may hold the key.
        given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [_digest(each.encode("latin-1")) for each in given]
        if not sum(hmac.compare_digest(digest, key) for digest in digests for key in self.keys):
            raise HttpError(
                401,
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or as x-api-key.",
                code="invalid_api_key",
            )


@dataclass(frozen=True)
class Gate:
    """This middleware lets a request pass unless `check` raises `HttpError`."""

    app: ASGIApp
    check: Callable[[Scope], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.check(scope)
        except HttpError as error:
            await error.response(scope["path"])(scope, receive, send)
        else:
            await self.app(scope, receive, send)
