"""The secret for mutual TLS that one user's services share when they have no --cluster-secret."""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from baton.runtime.errors import SetupError
from baton.runtime.host.private_files import state_folder

RUN_VARIABLE = "_BATON_RUN_SECRET"  # How `baton serve` gives its children one run's own secret.

_NAME = "cluster-secret"
_NUM_BYTES = 32
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def new_secret() -> str:
    return secrets.token_hex(_NUM_BYTES)


def local_secret() -> str:
    """Returns the secret, and creates it if this is the first service to start."""
    if secret := os.environ.get(RUN_VARIABLE):
        return secret
    problems = []
    for folder in _folders():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _require_own(folder)
            if (mode := stat.S_IMODE(folder.stat().st_mode)) & _OTHERS:
                folder.chmod(mode & ~_OTHERS)  # The default discovery folder is in it too.
            create_secret_file(folder / _NAME)
            return _read(folder / _NAME)
        except OSError as error:
            problems.append(f"{folder}: {error.strerror}")
    raise SetupError(
        f"cannot keep a secret for this user's services ({'; '.join(problems)}); "
        "set XDG_STATE_HOME to a folder that this user owns, or give them one --cluster-secret"
    )


def existing_local_secret() -> str | None:
    for folder in _folders():
        with suppress(OSError):
            _require_own(folder)
            return _read(folder / _NAME)
    return None


def _folders() -> Iterator[Path]:
    """The second is for service accounts and containers, which often have no writable home."""
    with suppress(RuntimeError):
        yield state_folder().expanduser()
    with suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir(), f"baton-state-{os.geteuid()}")


def _require_own(folder: Path) -> None:
    if {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
        raise OSError(errno.EPERM, "it belongs to another user")


def create_secret_file(file: Path) -> None:
    """Writes a new secret atomically, unless the file exists."""
    if os.path.lexists(file):
        return
    with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:
        draft.write(new_secret().encode())
        os.fsync(draft.fileno())
        with suppress(FileExistsError):  # If several services start at once, the first one wins.
            os.link(draft.name, file)


def _read(file: Path) -> str:
    status = file.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & _OTHERS:
        raise OSError(errno.EPERM, f"{file.name} is open to other users")
    secret = file.read_text(errors="replace").strip()
    if len(secret) < 2 * _NUM_BYTES:
        raise OSError(errno.EINVAL, f"{file.name} is damaged")
    return secret
