"""Who may ask for what, decided from a request's head, before any of its body is read."""

import hmac
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_address, ip_network

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.frontend.api.errors import AccessDenied, to_response
from baton.frontend.http.forwarding import is_forwarded
from baton.frontend.http.origins import Headers, Hosts, is_same_origin
from baton.runtime.host.network import is_loopback
from baton.runtime.settings.commands import FrontendSettings

PROBES = frozenset({"/health", "/live", "/metrics"})
_PAGES = frozenset({"/", "/docs", "/openapi.json"})


def is_admin(path: str) -> bool:
    return path == "/admin" or path.startswith("/admin/")


class AuthMiddleware:
    """A path that is not known to be open needs the key, so a new route is guarded from birth."""

    def __init__(self, app: ASGIApp, settings: FrontendSettings) -> None:
        self._app, self._hosts = app, Hosts(settings)
        self._api_keys = _digests(settings.api_key)
        self._admin_keys = _digests([settings.admin_key] if settings.admin_key else [])
        self._has_keys = bool(self._api_keys or self._admin_keys)
        self._origins = {each.encode() for each in settings.allowed_origins}
        self._networks = [ip_network(each) for each in settings.admin_networks]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = dict(scope["headers"]), self._app
        origin = headers.get(b"origin")
        is_foreign = origin is not None and not is_same_origin(origin, headers)
        try:
            if is_foreign:
                self._check_origin(headers[b"origin"], scope["path"])
                send = _readable_by(headers[b"origin"], send)
            if is_foreign and scope["method"] == "OPTIONS":  # A preflight carries no key.
                app = _preflight(headers)
            else:
                self._check_client(scope, headers)
        except AccessDenied as refusal:
            app = to_response(refusal, scope["path"])
        await app(scope, receive, send)

    def _check_origin(self, origin: bytes, path: str) -> None:
        # Opening the API to every site must not let each of them drain the workers.
        admits_any = b"*" in self._origins and (self._has_keys or not is_admin(path))
        if not (admits_any or origin in self._origins):
            problem = f"a page from {_shown(origin)} may not call this; see --allowed-origins"
            raise AccessDenied(403, problem, "origin_not_allowed")

    def _check_client(self, scope: Scope, headers: Headers) -> None:
        path = scope["path"]
        given = _given_keys(headers) if self._has_keys else ()
        is_operator, is_user = _holds(given, self._admin_keys), _holds(given, self._api_keys)
        if is_operator:
            return
        is_page = path in _PAGES or path.startswith("/console/")
        if is_admin(path):
            self._check_operator(scope, is_user)
        elif self._api_keys and not (is_user or is_page or path in PROBES):
            raise _without_api_key()
        # A rebinding page has no key. The console's files come first, to ask for one.
        if not (is_user or (is_page and self._has_keys) or scope["scheme"] == "https"):
            self._check_host(headers, path)
        if is_admin(path) and is_forwarded(scope):  # The address that passed is only the proxy's.
            problem = "through a proxy, /admin needs a frontend with --admin-key"
            raise AccessDenied(403, problem, "admin_key_required")

    def _check_operator(self, scope: Scope, is_user: bool) -> None:
        """For a client without the admin key."""
        if self._admin_keys:
            problem = "/admin needs the header Authorization: Bearer <the --admin-key>"
            raise AccessDenied(
                401, problem, "admin_key_required" if is_user else "invalid_admin_key"
            )
        if self._api_keys and not is_user:
            raise _without_api_key()
        if not (scope.get("client") and self._trusts(scope["client"][0])):
            problem = "off loopback, /admin needs a frontend with --admin-key or --admin-networks"
            raise AccessDenied(403, problem, "admin_key_required")

    def _check_host(self, headers: Headers, path: str) -> None:
        host = headers.get(b"host", b"")
        if self._hosts.knows(host.decode("latin-1")):
            return
        if is_admin(path) or not self._hosts.excuses(headers):
            problem = f"this frontend is not known as {_shown(host)}; see --allowed-hosts"
            raise AccessDenied(403, problem, "host_not_allowed")

    def _trusts(self, host: str) -> bool:
        with suppress(ValueError):
            if any(ip_address(host) in network for network in self._networks):
                return True
        return is_loopback(host)


def _without_api_key() -> AccessDenied:
    problem = "this needs the header Authorization: Bearer <the --api-key>"
    return AccessDenied(401, problem, "invalid_api_key")


def _digests(keys: Sequence[str]) -> list[bytes]:
    """They are all of one length, so a comparison does not even give away the key's."""
    return [sha256(key.encode()).digest() for key in keys]


def _given_keys(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return [sha256(key.strip()).digest() for key in keys if key]


def _holds(given: Sequence[bytes], keys: Sequence[bytes]) -> bool:
    return bool(keys) and sum(hmac.compare_digest(g, key) for g in given for key in keys) > 0


def _shown(value: bytes) -> str:
    return value[:200].decode("latin-1")


def _preflight(headers: Headers) -> Response:
    allowed = {
        "access-control-allow-methods": "GET, POST, PUT, PATCH",
        "access-control-allow-headers": headers.get(b"access-control-request-headers", b"").decode(
            "latin-1"
        ),
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _readable_by(origin: bytes, send: Send) -> Send:
    async def send_with_consent(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [
                *message["headers"],
                (b"access-control-allow-origin", origin),
                (b"access-control-expose-headers", b"x-request-id, retry-after"),
                (b"vary", b"origin"),
            ]
        await send(message)

    return send_with_consent
