"""Decides who gets in: by the host they asked for, the page they came from and their key."""

import hashlib
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from callboard.asgi.failures import Failure
from callboard.errors import InvalidRequest

_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_KEY = re.compile(r"[!-~]+")


class BrowserGate:
    """Keeps out web pages, which can send requests from inside their visitor's machine."""

    def __init__(
        self, app: ASGIApp, hosts: Collection[str] | None, origins: Collection[str]
    ) -> None:
        """With None for `hosts`, any name will do."""
        self._app = app
        self._hosts = None if hosts is None else {"localhost", *map(str.lower, hosts)}
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Failure | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host and not self._is_ours(host, scope):
            advice = "name it in allowed_hosts (--allow-host)"
            return Failure(403, f"the host {host!r:.100} is not allowed; {advice}", "bad_host")
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins):
            advice = "name it in allowed_origins (--allow-origin)"
            return Failure(
                403, f"the origin {origin!r:.100} is not allowed; {advice}", "bad_origin"
            )
        return None

    def _is_ours(self, host: str, scope: Scope) -> bool:
        """A page that points its own name at this machine passes the origin check.

        That is DNS rebinding, and it takes a name, so any address is fine.
        """
        if self._hosts is None or "*" in self._hosts:
            return True
        if not (parts := _HOST.fullmatch(host)):
            return False
        name = parts["ipv6"] or parts["name"]
        # A test client with no socket reports the name in its URL as the server's.
        if name in self._hosts or name == (scope.get("server") or [None])[0]:
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


class Keys:
    """It compares digests, so the time that a refusal takes says nothing about a key."""

    def __init__(self, api_keys: Collection[str], admin_key: str | None) -> None:
        admin_keys = [] if admin_key is None else [admin_key]
        if not all(map(_KEY.fullmatch, [*api_keys, *admin_keys])):
            raise InvalidRequest("a key must be one or more ASCII characters, with no spaces")
        if admin_key in api_keys:
            raise InvalidRequest("the admin key must differ from every API key")
        self._callers = set(map(_digest, api_keys))
        self._admins = set(map(_digest, admin_keys))

    def identify(self, request: Request) -> str:
        """A name for the caller that no other key has. Where no key is needed, all share one."""
        if not self._callers:
            return ""
        return _check(request, self._callers | self._admins, "an API key")

    def identify_admin(self, request: Request) -> str:
        return _check(request, self._admins, "the admin key")


def _check(request: Request, digests: Collection[str], needed: str) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    digest = _digest(key.strip())
    if scheme.lower() != "bearer" or digest not in digests:
        message = f"this route needs {needed}, sent as 'Authorization: Bearer KEY'"
        raise Failure(401, message, "invalid_api_key", headers={"www-authenticate": "Bearer"})
    return digest


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
