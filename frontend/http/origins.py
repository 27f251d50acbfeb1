"""Telling where a request comes from: another site's web page, or a reverse proxy.

The `Origin` header identifies an ordinary cross-origin request. In a DNS rebinding attack, a page
makes its own domain resolve to this server, so its requests look same-origin and only `Host`
reveals them. docs/reference/security.md has the rules, under "Web pages".
"""

import re
import socket
from collections.abc import Mapping

from starlette.types import Scope

from baton.runtime.host.network import is_loopback
from baton.runtime.settings.commands import FrontendSettings

Headers = Mapping[bytes, bytes]

# Public DNS has no names under these domains, so no site can own one.
_PRIVATE_DOMAINS = ".localhost .local .localdomain .internal .lan .home .home.arpa .corp .svc"
_ADDRESS = re.compile(r"\[[0-9a-f:.]+(%[\w.-]+)?\](:\d*)?|[0-9.]+(:\d*)?")
_ANY_PROXY_HEADER = re.compile(
    rb"""
    (.+-)?forwarded(-.+)?                 # Forwarded, X-Forwarded-For, X-Original-Forwarded-For
    | via | cdn-loop
    | (.+-)?(real|client|connecting|originating|remote|user)-?(ip|ipv6|addr)  # X-Real-IP
    | x-original-(for|host|proto|uri|url)
    | x-envoy-.+ | cf-ray | cloudfront-.+ | tailscale-.+
    """,
    re.VERBOSE,
)
_PROXY_HEADERS = b"forwarded", b"x-forwarded-for", b"x-forwarded-proto", b"x-real-ip"


class HostPolicy:
    def __init__(self, settings: FrontendSettings) -> None:
        listed = settings.allowed_hosts
        self._names = {socket.gethostname().lower(), settings.host.lower(), *listed}
        self._suffixes = (*_PRIVATE_DOMAINS.split(), *(n[1:] for n in listed if n.startswith("*")))
        # `--admin-networks` suggests a container whose port is published on loopback only.
        self._is_local = is_loopback(settings.host) or bool(settings.admin_networks)

    def is_known(self, host: str) -> bool:
        """Whether this `Host` is certain not to be another site's domain."""
        if _ADDRESS.fullmatch(host := host.lower()):
            return True
        name = host.partition(":")[0].removesuffix(".")
        return "." not in name or name in self._names or name.endswith(self._suffixes)

    def allows_unknown(self, headers: Headers) -> bool:
        """Whether a request with an unknown `Host` may pass, outside `/admin`."""
        if self._is_local and not any(name in headers for name in _PROXY_HEADERS):
            return False
        # A page can forge a proxy's headers. But it cannot remove `Accept-Language`, and it
        # cannot add `Sec-Fetch-Mode`, which browsers send to a public domain only over HTTPS.
        is_browser = b"origin" in headers or b"accept-language" in headers
        is_browser = is_browser or headers.get(b"user-agent", b"").startswith(b"Mozilla/")
        return not is_browser or b"sec-fetch-mode" in headers


def is_same_origin(origin: bytes, headers: Headers) -> bool:
    """Whether the request comes from one of this server's own pages.

    A proxy may have changed the scheme and `Host`, so two other headers are consulted. A foreign
    page can forge neither: only the browser sets `Sec-Fetch-Site`, and setting `X-Forwarded-Host`
    needs a CORS preflight.
    """
    if site := headers.get(b"sec-fetch-site"):
        return site == b"same-origin"
    authority = origin.partition(b"://")[2].lower()
    ours = headers.get(b"host", b"").lower(), headers.get(b"x-forwarded-host", b"").lower()
    return bool(authority) and authority in ours


def is_forwarded(scope: Scope) -> bool:
    """Whether a proxy passed the request on. Its client is then never treated as local.

    Only the headers' names matter, so a client can only lose rights by adding one. A tunnel or a
    TCP proxy leaves no sign at all, so a port behind one needs `--admin-key`.
    """
    # nginx with only `proxy_pass` adds no header, but most of its releases then use HTTP/1.0.
    return scope["http_version"] == "1.0" or any(
        _ANY_PROXY_HEADER.fullmatch(name.replace(b"_", b"-")) for name, _ in scope["headers"]
    )
