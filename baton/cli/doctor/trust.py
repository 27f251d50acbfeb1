"""Whether services started with these settings would know each other, and clients the frontend."""

from collections.abc import Iterator

from baton.cli.doctor.finding import Finding, from_refusal
from baton.frontend.http.tls import load_tls
from baton.runtime.errors import SetupError
from baton.runtime.rpc.trust import Trust, Untrusted
from baton.runtime.settings.commands import ServeSettings
from baton.runtime.settings.frontend import AccessSection


def check_trust(settings: ServeSettings) -> Iterator[Finding]:
    try:
        trust = Trust.given_in(settings) or Trust()  # The doctor makes no secret.
        if settings.router_endpoint:
            trust.check_peer(settings.router_endpoint)
    except (SetupError, Untrusted) as error:
        yield from_refusal("trust", error, otherwise="correct the --cluster-* flags")
        return
    if trust.identity:
        source = "--cluster-secret" if settings.cluster_secret else "--cluster-ca-file"
        yield Finding("ok", "trust", f"services use mutual TLS, under {source}")
    elif not trust.is_local:
        message = "anyone who can reach a worker or router may use it, and traffic is in clear"
        yield Finding("warning", "trust", message, "replace --cluster-trust with --cluster-secret")
    else:
        message = (
            "workers and routers stay on loopback, under mutual TLS with a secret made for "
            "this user; --cluster-secret lets them leave it"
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
        yield from_refusal("https", error, otherwise="correct the --ssl-* flags")
