"""Builds the example curl command that `baton serve` prints. It works as is, and shows no key."""

import base64
import hashlib
import json
import shlex
from pathlib import Path
from typing import Literal

from baton.runtime.settings.commands import FrontendSettings

ExampleRoute = Literal["chat/completions", "completions", "embeddings", "rerank"]

_QUESTION = "What is the capital of France?"
_BODIES: dict[ExampleRoute, dict[str, object]] = {
    "chat/completions": {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 64},
    "completions": {"prompt": _QUESTION, "max_tokens": 64},
    "embeddings": {"input": _QUESTION},
    "rerank": {"query": _QUESTION, "documents": ["Bread is baked.", "Paris is the capital."]},
}


def curl_line(
    url: str, model_name: str, route: ExampleRoute, settings: FrontendSettings, private: Path
) -> str:
    """`private` is a folder that only this user can read, and is deleted with the cluster."""
    body = {"model": model_name, **_BODIES[route]}
    words = ["curl", f"{url}/v1/{route}"]
    if settings.ssl_certfile:  # The certificate may not name this address, so pin its key.
        words += ["--insecure", "--pinnedpubkey", _pin(settings.ssl_certfile)]
    if settings.api_key:  # A file, because another terminal would not see a variable.
        header = private / "authorization"
        header.touch(mode=0o600)
        header.write_bytes(f"Authorization: Bearer {settings.api_key[0]}\n".encode())
        words += ["-H", f"@{header}"]
    return shlex.join([*words, "-H", "Content-Type: application/json", "-d", json.dumps(body)])


def _pin(certificate: Path) -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    key = x509.load_pem_x509_certificate(certificate.read_bytes()).public_key()
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
    return f"sha256//{base64.b64encode(digest.digest()).decode()}"
