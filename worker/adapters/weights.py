"""Telling an outside server's weights from others. It says only where it loaded them from."""

from hashlib import blake2b
from pathlib import Path

_SUFFIXES = ".safetensors", ".gguf", ".bin", ".pt"
_NUM_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def identify_weights(location: str) -> str:
    """A digest of the files at this path, or else the path or hub id as it is. It blocks."""
    path, digest = Path(location), blake2b(digest_size=16)
    try:
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        files = [file for file in files if file.suffix in _SUFFIXES and file.is_file()]
        for file in files:
            digest.update(_sample(file))
    except (OSError, ValueError):
        return location
    return digest.hexdigest() if files else location


def _sample(file: Path) -> bytes:
    """Training changes whole matrices, so pieces tell as much as hundreds of gigabytes would."""
    size = file.stat().st_size
    with file.open("rb", buffering=0) as opened:
        pieces = [str(size).encode()]
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
            opened.seek(offset)
            pieces.append(opened.read(_SAMPLE_BYTES))
    return b"".join(pieces)
