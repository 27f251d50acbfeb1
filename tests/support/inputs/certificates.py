"""A certificate authority for tests, like one that an operator would provide."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

SECRET, OTHER_SECRET = "right-" * 6, "wrong-" * 6


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self._folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        self.file = self._write("ca", self._key, 1, x509.BasicConstraints(True, None))

    def issue(self, name, host="127.0.0.1", days=1, purposes=None):
        """Issues a certificate, and returns the settings with which a service uses it."""
        key, key_file = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        extensions = [x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])]
        extensions += [x509.ExtendedKeyUsage(purposes)] if purposes else []
        return {
            "cluster_ca_file": self.file,
            "cluster_cert_file": self._write(name, key, days, *extensions),
            "cluster_key_file": key_file,
        }

    def _write(self, name, key, days, *extensions):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        dates = (datetime.now(UTC) + timedelta(days=offset) for offset in (-9, days))
        serial = x509.random_serial_number()
        draft = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, *dates)
        for extension in extensions:
            draft = draft.add_extension(extension, critical=False)
        file = self._folder / f"{name}.pem"
        file.write_bytes(draft.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM))
        return file
