"""The secret that one user's services on a machine share when they are given none."""

import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from baton.runtime.errors import SetupError
from baton.runtime.settings.cluster import state_folder

RUN_VARIABLE = "_BATON_RUN_SECRET"  # From `baton serve`, for a cluster that no other service joins.

_NAME = "cluster-secret"
_NUM_BYTES = 32
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class _Unusable(Exception):
    pass


def new_secret() -> str:
    return secrets.token_hex(_NUM_BYTES)


def local_secret() -> str:
    """The first service to start makes it."""
    if secret := os.environ.get(RUN_VARIABLE):
        return secret
    problems = []
    for folder in _folders():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _require_own(folder)
            if (mode := stat.S_IMODE(folder.stat().st_mode)) & _OTHERS:
                folder.chmod(mode & ~_OTHERS)  # The default discovery folder is in it too.
            if not os.path.lexists(folder / _NAME):
                _make(folder / _NAME)
            return _read(folder / _NAME)
        except OSError as error:
            problems.append(f"{folder}: {error.strerror}")
        except _Unusable as error:
            problems.append(str(error))
    raise SetupError(
        f"cannot keep a secret for this user's services ({'; '.join(problems)}); "
        "set XDG_STATE_HOME to a folder of this user's, or give each the same --cluster-secret"
    )


def existing_local_secret() -> str | None:
    for folder in _folders():
        with suppress(OSError, _Unusable):
            _require_own(folder)
            return _read(folder / _NAME)
    return None


def _folders() -> Iterator[Path]:
    """Service accounts and containers often have no home that they can write."""
    with suppress(RuntimeError):
        yield state_folder().expanduser()
    with suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir(), f"baton-state-{os.geteuid()}")


def _require_own(folder: Path) -> None:
    if {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
        raise _Unusable(f"{folder} belongs to another user")


def _make(file: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:
        draft.write(new_secret().encode())
        os.fsync(draft.fileno())
        with suppress(FileExistsError):  # Of several services that start at once, one wins.
            os.link(draft.name, file)


def _read(file: Path) -> str:
    status = file.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & _OTHERS:
        raise _Unusable(f"{file} is open to other users")
    secret = file.read_text(errors="replace").strip()
    if len(secret) < 2 * _NUM_BYTES:
        raise _Unusable(f"{file} is damaged")
    return secret
