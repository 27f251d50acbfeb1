"""Checks the credentials for mutual TLS between services, and the API's HTTPS certificate.

No peer is contacted, so a secret that differs from the other services' goes unnoticed.
"""

from collections.abc import Iterator

from baton.cli.doctor.finding import Finding, failure_from_error
from baton.frontend.http.tls import load_tls
from baton.runtime.errors import SetupError
from baton.runtime.rpc.trust import Trust, Untrusted
from baton.runtime.settings.commands import ServeSettings
from baton.runtime.settings.frontend import AccessSection


def check_trust(settings: ServeSettings) -> Iterator[Finding]:
    try:
        trust = Trust.given_in(settings) or Trust()  # The doctor must not create a secret.
        if settings.router_endpoint:
            trust.check_peer(settings.router_endpoint)
    except (SetupError, Untrusted) as error:
        yield failure_from_error("trust", error, default_remedy="correct the --cluster-* flags")
        return
    if trust.identity:
        source = "--cluster-secret" if settings.cluster_secret else "--cluster-ca-file"
        yield Finding("ok", "trust", f"services use mutual TLS, under {source}")
    elif not trust.is_local:
        message = "anyone who can reach a worker or router may use it, and nothing is encrypted"
        yield Finding("warning", "trust", message, "replace --cluster-trust with --cluster-secret")
    else:
        message = (
            "workers and routers stay on loopback, under mutual TLS with a secret made for "
            "this user; other addresses need a --cluster-secret"
        )
        yield Finding("note", "trust", message)
    if settings.kv_transport == "ucx":
        message = "UCX may open TCP ports, which authenticate nobody"
        yield Finding("warning", "trust", message, "use --kv-transport auto, which opens none")


def check_https(settings: AccessSection) -> Iterator[Finding]:
    try:
        if load_tls(settings):
            yield Finding("ok", "https", f"the API speaks TLS, with {settings.ssl_certfile}")
    except SetupError as error:
        yield failure_from_error("https", error, default_remedy="correct the --ssl-* flags")
