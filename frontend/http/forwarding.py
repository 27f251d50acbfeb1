"""Telling a request that a proxy has passed on, whose client may be anywhere."""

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
    """What the headers say is never believed. A client gains nothing by adding one."""
    # An nginx with nothing but `proxy_pass` adds no header, but most of its releases speak 1.0.
    return scope["http_version"] == "1.0" or any(
        _PROXY_HEADER.fullmatch(name.replace(b"_", b"-")) for name, _ in scope["headers"]
    )
