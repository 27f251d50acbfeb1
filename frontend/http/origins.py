"""Keeping other sites' pages out: `Origin` against plain requests, `Host` against rebinding.

A rebinding page has its own name resolve to this server, and so passes for the same origin. Its
name in `Host` is all that gives it away. It cannot use HTTPS, since no certificate would match.
"""

import re
import socket
from collections.abc import Mapping

from baton.runtime.host.network import is_loopback
from baton.runtime.settings.commands import FrontendSettings

Headers = Mapping[bytes, bytes]

# Public DNS has no such names, so no site can own one. Nor can it own one without a dot.
_PRIVATE_DOMAINS = ".localhost .local .localdomain .internal .lan .home .home.arpa .corp .svc"
_ADDRESS = re.compile(r"\[[0-9a-f:.]+(%[\w.-]+)?\](:\d*)?|[0-9.]+(:\d*)?")
_PROXY_HEADERS = b"forwarded", b"x-forwarded-for", b"x-forwarded-proto", b"x-real-ip"


class Hosts:
    def __init__(self, settings: FrontendSettings) -> None:
        listed = settings.allowed_hosts
        self._names = {socket.gethostname().lower(), settings.host.lower(), *listed}
        self._endings = (*_PRIVATE_DOMAINS.split(), *(n[1:] for n in listed if n.startswith("*")))
        # With --admin-networks, it may be a container whose port is published on loopback alone.
        self._is_local = is_loopback(settings.host) or bool(settings.admin_networks)

    def knows(self, host: str) -> bool:
        """Whether this `Host` cannot be another site's."""
        if _ADDRESS.fullmatch(host := host.lower()):
            return True
        name = host.partition(":")[0].removesuffix(".")
        return "." not in name or name in self._names or name.endswith(self._endings)

    def excuses(self, headers: Headers) -> bool:
        """Whether an unknown name is to be expected, and no rebinding page can have sent this."""
        if self._is_local and not any(name in headers for name in _PROXY_HEADERS):
            return False
        # A page can add a proxy's headers. But it can neither remove `Accept-Language`, nor add
        # `Sec-Fetch-Mode`, which browsers send to a name like this over HTTPS only.
        is_browser = b"origin" in headers or b"accept-language" in headers
        is_browser = is_browser or headers.get(b"user-agent", b"").startswith(b"Mozilla/")
        return not is_browser or b"sec-fetch-mode" in headers


def is_same_origin(origin: bytes, headers: Headers) -> bool:
    """A proxy may have changed the scheme and `Host`. Another origin's page can set neither header
    that then decides: the one is the browser's own, and the other needs a preflight.
    """
    if site := headers.get(b"sec-fetch-site"):
        return site == b"same-origin"
    authority = origin.partition(b"://")[2].lower()
    ours = headers.get(b"host", b"").lower(), headers.get(b"x-forwarded-host", b"").lower()
    return bool(authority) and authority in ours
