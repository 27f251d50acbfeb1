"""Creates files and folders that only their owner can read, whatever the umask.

They hold secrets, or data that reveals prompts: KV blocks, traces and chat history.
"""

import errno
import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

_FILE_MODE, _FOLDER_MODE = 0o600, 0o700
_LONGEST_SOCKET_PARENT = 64  # A socket's whole path has at most 107 bytes.


def state_folder() -> Path:
    """The folder for this user's secret, discovery and history. The caller expands the tilde."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "baton")


def private_opener(path: str | Path, flags: int) -> int:
    """An `opener` for `open` that makes the file private. Pipes and devices keep their mode."""
    descriptor = os.open(path, flags, _FILE_MODE)
    try:
        make_private(path, descriptor)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def make_private_folder(folder: Path) -> None:
    """Missing parents are created private too. Existing parents keep their mode."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(_FOLDER_MODE, exist_ok=True)
    make_private(folder)


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """A private temporary folder, whose path leaves room for the names of Unix sockets."""
    is_short = len(tempfile.gettempdirb()) <= _LONGEST_SOCKET_PARENT
    can_move = os.access("/tmp", os.W_OK)
    parent = "/tmp" if can_move and not is_short else None
    return tempfile.TemporaryDirectory(prefix="baton-", dir=parent)


def make_private(path: str | Path, descriptor: int | None = None) -> None:
    """Restricts a file or folder to its owner. Raises `OSError` if another user owns it."""
    target = path if descriptor is None else descriptor
    found = os.stat(target)  # noqa: PTH116
    mode = {stat.S_IFREG: _FILE_MODE, stat.S_IFDIR: _FOLDER_MODE}.get(stat.S_IFMT(found.st_mode))
    if mode is None or mode == stat.S_IMODE(found.st_mode):
        return
    with suppress(OSError):
        os.chmod(target, mode)  # noqa: PTH101
        return
    if found.st_uid != os.geteuid():
        raise PermissionError(
            errno.EPERM, "it is another user's, and cannot be made private", str(path)
        )
    log.warning("other users may be able to read %s, whose mode cannot be changed", path)
