"""A service's certificate for mutual TLS: made from the cluster's secret, or read from files."""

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

_SHORTEST_SECRET = 32
_MEMBER = "member.baton.invalid"  # The name of everyone who knows the secret.
_AUTHORITY = "Baton cluster"
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
# Whoever knows the secret could issue a new one, so an expiry would add only trouble with clocks.
_ALWAYS = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_PEM, _PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8


@dataclass(frozen=True, slots=True)
class Identity:
    """All in PEM."""

    authority: bytes
    chain: bytes
    key: bytes = field(repr=False)
    peer_name: str | None = None  # What peers' certificates must say. None: the host dialled.

    def own_name(self) -> str | None:
        """One that its certificate is good for."""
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
        # `ssl` takes a key only from a file, so it goes there under a password that stays here.
        password, key = secrets.token_hex(32), serialization.load_pem_private_key(self.key, None)
        lock = serialization.BestAvailableEncryption(password.encode())
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.chain + key.private_bytes(_PEM, _PKCS8, lock))
            context.load_cert_chain(file.name, password=password)
        return context


@lru_cache(maxsize=1)  # Several parts of a process ask, and scrypt is slow by design.
def derive_identity(secret: str) -> Identity:
    """The authority's key follows from the secret, so each service can certify itself."""
    if len(secret := secret.strip()) < _SHORTEST_SECRET:
        raise SettingsError(
            f"--cluster-secret needs at least {_SHORTEST_SECRET} characters; "
            "make one with `openssl rand -hex 32`"
        )
    # Anyone who connects is shown a certificate, and can test guesses on it. So each is costly.
    given = secret.encode(errors="surrogateescape")
    seed = hashlib.scrypt(given, salt=b"baton cluster authority 1", n=1 << 14, r=8, p=1, dklen=48)
    signer = ec.derive_private_key(int.from_bytes(seed) % (_P256_ORDER - 1) + 1, ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    member = (
        _draft(_MEMBER, key, signer)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(_MEMBER)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
    )
    authority, chain = (
        draft.sign(signer, hashes.SHA256()).public_bytes(_PEM)
        for draft in (_draft(_AUTHORITY, signer, signer), member)
    )
    plain_key = key.private_bytes(_PEM, _PKCS8, serialization.NoEncryption())
    return Identity(authority, chain, plain_key, _MEMBER)


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    subject, issuer = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, each)]) for each in (name, _AUTHORITY)
    )
    serial = x509.random_serial_number()
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), serial, *_ALWAYS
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
    identity = Identity(
        authority, chain, key.private_bytes(_PEM, _PKCS8, serialization.NoEncryption())
    )
    try:
        _greet_itself(identity)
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


def _greet_itself(identity: Identity) -> None:
    """A handshake in memory, since gRPC would find a fault only later, and not say which."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    dialling = identity.context(is_server=False)
    dialling.check_hostname = False
    client = dialling.wrap_bio(back, there)
    server = identity.context(is_server=True).wrap_bio(there, back, server_side=True)
    for side in client, server, client, server:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
