"""Identifies an external server's weights, so that the frontend can tell model versions apart.

A server reports only where it loaded them from. If the worker cannot read that path, the path or
hub id itself is the identity, so new weights need a new path. It is computed at each connection.
"""

from hashlib import blake2b
from pathlib import Path

_SUFFIXES = ".safetensors", ".gguf", ".bin", ".pt"
_NUM_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def identify_weights(location: str) -> str:
    """A digest of the weight files at `location`, or `location` if it has none. It blocks."""
    path, digest = Path(location), blake2b(digest_size=16)
    try:
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        files = [file for file in files if file.suffix in _SUFFIXES and file.is_file()]
        for file in files:
            digest.update(str(size := file.stat().st_size).encode())
            # 4 MB from across the file is enough, since training changes whole matrices.
            with file.open("rb", buffering=0) as opened:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    opened.seek(offset)
                    digest.update(opened.read(_SAMPLE_BYTES))
    except (OSError, ValueError):
        return location
    return digest.hexdigest() if files else location
