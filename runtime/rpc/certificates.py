"""A service's certificate for mutual TLS, derived from the cluster's secret or read from files."""

import hashlib
import secrets
import ssl
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from baton.runtime.errors import SettingsError

_MIN_SECRET_LENGTH = 32
_MEMBER_NAME = "member.baton.invalid"  # The name in every derived certificate.
_AUTHORITY_NAME = "Baton cluster"
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
# Derived certificates never expire. Anyone with the secret can issue a new one, so an expiry would
# protect nothing, and would make clocks matter.
_VALIDITY = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_PEM, _PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
_UNENCRYPTED = serialization.NoEncryption()


@dataclass(frozen=True, slots=True)
class Identity:
    """The certificate authority, a service's certificate chain and its private key, all in PEM."""

    authority: bytes
    chain: bytes
    key: bytes = field(repr=False)
    peer_name: str | None = None  # The name that peers must have. If None, the host dialled.

    def own_name(self) -> str | None:
        """Returns one host name or address that the certificate is valid for."""
        with suppress(x509.ExtensionNotFound):
            extensions = x509.load_pem_x509_certificate(self.chain).extensions
            for name in extensions.get_extension_for_class(x509.SubjectAlternativeName).value:
                if isinstance(name, x509.DNSName | x509.IPAddress):
                    return str(name.value).replace("*", "any")
        return None

    def context(self, is_server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.authority.decode())
        # `ssl` loads a key only from a file, so the key is written encrypted, with a one-time
        # password that stays in memory.
        password, key = secrets.token_hex(32), serialization.load_pem_private_key(self.key, None)
        encryption = serialization.BestAvailableEncryption(password.encode())
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.chain + key.private_bytes(_PEM, _PKCS8, encryption))
            context.load_cert_chain(file.name, password=password)
        return context


@lru_cache(maxsize=1)  # A process needs it several times, and scrypt is slow by design.
def derive_identity(secret: str) -> Identity:
    """Derives the cluster's authority from the secret, and issues a certificate for a new key.

    Every service derives the same P-256 authority key with scrypt, so each can sign its own
    certificate, and the secret is never sent.
    """
    if len(secret := secret.strip()) < _MIN_SECRET_LENGTH:
        raise SettingsError(
            f"--cluster-secret needs at least {_MIN_SECRET_LENGTH} characters; "
            "make one with `openssl rand -hex 32`"
        )
    # Anyone who connects sees a certificate, and can test guesses of the secret against it. scrypt
    # makes each guess expensive.
    given = secret.encode(errors="surrogateescape")
    seed = hashlib.scrypt(given, salt=b"baton cluster authority 1", n=1 << 14, r=8, p=1, dklen=48)
    signer = ec.derive_private_key(int.from_bytes(seed) % (_P256_ORDER - 1) + 1, ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    member = (
        _certificate_builder(_MEMBER_NAME, key, signer)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(_MEMBER_NAME)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
    )
    authority, chain = (
        builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)
        for builder in (_certificate_builder(_AUTHORITY_NAME, signer, signer), member)
    )
    return Identity(authority, chain, key.private_bytes(_PEM, _PKCS8, _UNENCRYPTED), _MEMBER_NAME)


def _certificate_builder(
    name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    subject, issuer = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, each)])
        for each in (name, _AUTHORITY_NAME)
    )
    serial = x509.random_serial_number()
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), serial, *_VALIDITY
    ).add_extension(x509.BasicConstraints(ca=key is signer, path_length=None), critical=True)


def read_identity(ca_file: Path, cert_file: Path, key_file: Path) -> Identity:
    authority = _read_certificates("--cluster-ca-file", ca_file)
    chain = _read_certificates("--cluster-cert-file", cert_file)
    try:
        key = serialization.load_pem_private_key(_read("--cluster-key-file", key_file), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SettingsError(
            f"cannot use {key_file}; --cluster-key-file takes a PEM private key with no password"
        ) from None
    if key.public_key() != x509.load_pem_x509_certificate(chain).public_key():
        raise SettingsError(
            f"{key_file} is not the key of {cert_file}; "
            "give --cluster-cert-file and --cluster-key-file as a pair"
        )
    identity = Identity(authority, chain, key.private_bytes(_PEM, _PKCS8, _UNENCRYPTED))
    try:
        _check_handshake(identity)
    except ssl.SSLError as error:
        reason = getattr(error, "verify_message", None) or error.reason
        raise SettingsError(
            f"peers would refuse {cert_file} ({reason}); --cluster-cert-file must be in date, "
            "signed by --cluster-ca-file, and for both server and client authentication"
        ) from None
    return identity


def _read(flag: str, file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {file} ({error.strerror}); check {flag}") from None


def _read_certificates(flag: str, file: Path) -> bytes:
    try:
        certificates = x509.load_pem_x509_certificates(_read(flag, file))
    except ValueError:
        raise SettingsError(f"cannot use {file}; {flag} takes PEM certificates") from None
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)


def _check_handshake(identity: Identity) -> None:
    """Runs a TLS handshake in memory. gRPC would fail only later, and without a reason."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client_context = identity.context(is_server=False)
    client_context.check_hostname = False
    client = client_context.wrap_bio(to_client, to_server)
    server = identity.context(is_server=True).wrap_bio(to_server, to_client, server_side=True)
    for side in client, server, client, server:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
