"""Files from the Hugging Face hub. Its client reads HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE.

That client is imported late, since a model on disk should not wait for it.
"""

import glob
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.runtime.errors import ModelError, one_line

log = logging.getLogger(__name__)

# Gives the names that are needed, of those that there are. Raises `ModelError` if some are missing.
Choose = Callable[[Sequence[str]], list[str]]

_TIMEOUT_S = 10


@dataclass(frozen=True, slots=True)
class HubFiles:
    file_bytes: int
    missing_bytes: int  # What a download would add to the cache.


@dataclass(frozen=True, slots=True)
class Repo:
    id: str
    revision: str | None = None

    def fetch(self, choose: Choose) -> tuple[Path, list[str]]:
        """A folder of the cache, and the names chosen. If the hub fails, an old copy will do."""
        cached = self._cached(choose)
        try:
            names = choose(self._list())
            return self._download(names, is_quiet=bool(cached)), names
        except ModelError:
            raise
        except Exception as error:  # The client raises its own, its transport's and the disk's.
            if cached:
                log.debug("using the cached copy of %s: %s", self.id, one_line(error))
                return cached
            raise self._failure(error) from error

    def measure(self, choose: Choose) -> HubFiles:
        from huggingface_hub import snapshot_download

        try:
            names = [glob.escape(name) for name in choose(self._list())]
            files = snapshot_download(
                self.id, revision=self.revision, allow_patterns=names, dry_run=True
            )
        except ModelError:
            raise
        except Exception as error:
            raise self._failure(error) from error
        missing = (file.file_size or 0 for file in files if file.will_download)
        return HubFiles(sum(file.file_size or 0 for file in files), sum(missing))

    def _list(self) -> list[str]:
        """Unlike a download, this has a time limit on a dead network."""
        from huggingface_hub import model_info

        files = model_info(self.id, revision=self.revision, timeout=_TIMEOUT_S).siblings
        return [file.rfilename for file in files or ()]

    def _cached(self, choose: Choose) -> tuple[Path, list[str]] | None:
        from huggingface_hub import errors, snapshot_download

        try:
            folder = snapshot_download(
                self.id, revision=self.revision, allow_patterns=[], local_files_only=True
            )
        except errors.HFValidationError as error:
            problem = f"{self.id} is neither a folder nor a hub id such as owner/name"
            raise ModelError(problem) from error
        except OSError:
            return None
        with suppress(ModelError):
            return Path(folder), choose(names_under(Path(folder)))
        return None

    def _download(self, names: Sequence[str], is_quiet: bool) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm.auto import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            """The hub leaves its bars open, and they would be redrawn over later output."""

            def __init__(self, *args: Any, **options: Any) -> None:
                options.pop("name", None)
                options.update(disable=is_quiet, leave=False)
                super().__init__(*args, **options)
                bars.callback(self.close)

        with ExitStack() as bars:
            patterns = [glob.escape(name) for name in names]
            return Path(
                snapshot_download(
                    self.id, revision=self.revision, allow_patterns=patterns, tqdm_class=Bar
                )
            )

    def _failure(self, error: Exception) -> ModelError:
        from huggingface_hub import errors

        if isinstance(error, errors.RevisionNotFoundError):
            return ModelError(f"{self.id} has no revision {self.revision}; check --revision")
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            return ModelError(
                f"{self.id} is neither a folder nor a model that the hub gives you "
                f"(HTTP {status}); check the name, and set HF_TOKEN if it is private or gated"
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return ModelError(
                f"cannot download {self.id} (it is not in the cache, and HF_HUB_OFFLINE is set); "
                "unset that, or give a folder"
            )
        return ModelError(
            f"cannot download {self.id} ({one_line(error)}); check the network and the disk, "
            "or give a folder"
        )


def names_under(folder: Path) -> list[str]:
    """As the hub lists them. Models nest no deeper than this."""
    files = (file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file())
    return sorted(file.relative_to(folder).as_posix() for file in files)
