"""Loading the certificate and key for HTTPS."""

import ssl
from typing import NoReturn

from baton.runtime.errors import SettingsError
from baton.runtime.settings.frontend import AccessSection


def load_tls(settings: AccessSection) -> ssl.SSLContext | None:
    """None means plain HTTP. OpenSSL's errors name no file, so each file is checked first."""
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if certificate is None:
        if key:
            raise SettingsError("--ssl-keyfile needs its certificate as --ssl-certfile")
        return None
    for flag, path in ("--ssl-certfile", certificate), ("--ssl-keyfile", key or certificate):
        try:
            path.open("rb").close()
        except OSError as error:
            raise SettingsError(f"cannot read {flag} {path}: {error.strerror}") from error
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except ssl.SSLError as error:
        raise SettingsError(f"--ssl-certfile {certificate} holds no PEM certificate") from error

    def refuse_passphrase() -> NoReturn:  # OpenSSL would otherwise prompt on the terminal.
        raise SettingsError(
            f"{key or certificate} has a passphrase; give --ssl-keyfile without one"
        )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except ssl.SSLError as error:
        reason = f" ({error.reason.lower().replace('_', ' ')})" if error.reason else ""
        raise SettingsError(
            f"{key or certificate} holds no usable PEM key for the certificate{reason}; "
            "pass the certificate's key as --ssl-keyfile"
        ) from error
    return context
