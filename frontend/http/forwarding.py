"""Detecting requests that came through a reverse proxy.

A proxy on the same host gives every client a loopback address. A forwarded request therefore never
counts as local, whatever address it names and whatever `--admin-networks` says.

A request counts as forwarded if it has `Forwarded`, `Via`, an `X-Forwarded-*` header, or a client's
address in a header such as `X-Real-IP`, `True-Client-IP` or `CF-Connecting-IP`. So does a request
in HTTP/1.0. A tunnel or a TCP proxy leaves no sign, so a port behind one needs `--admin-key`.
"""

import re

from starlette.types import Scope

_PROXY_HEADER = re.compile(
    rb"""
    (.+-)?forwarded(-.+)?                 # Forwarded, X-Forwarded-For, X-Original-Forwarded-For
    | via | cdn-loop
    | (.+-)?(real|client|connecting|originating|remote|user)-?(ip|ipv6|addr)  # X-Real-IP
    | x-original-(for|host|proto|uri|url)
    | x-envoy-.+ | cf-ray | cloudfront-.+ | tailscale-.+
    """,
    re.VERBOSE,
)


def is_forwarded(scope: Scope) -> bool:
    """Only the headers' names matter, and a client can only lose rights by adding one."""
    # nginx with only `proxy_pass` adds no header, but most of its releases then use HTTP/1.0.
    return scope["http_version"] == "1.0" or any(
        _PROXY_HEADER.fullmatch(name.replace(b"_", b"-")) for name, _ in scope["headers"]
    )
