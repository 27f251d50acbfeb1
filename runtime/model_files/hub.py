"""Files from the Hugging Face hub. Its client reads HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE.

That client is imported late, since a model on disk should not wait for it.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from baton.runtime.errors import ModelError, one_line

log = logging.getLogger(__name__)

# Gives the names that are needed, of those that there are. Raises `ModelError` if some are missing.
Choose = Callable[[Sequence[str]], list[str]]

_TIMEOUT_S = 10
_PARALLEL_DOWNLOADS = 8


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
            return self._download(names), names
        except ModelError:
            raise
        except Exception as error:  # The client raises its own, its transport's and the disk's.
            if cached:
                log.debug("using the cached copy of %s: %s", self.id, one_line(error))
                return cached
            raise self._failure(error) from error

    def measure(self, choose: Choose) -> HubFiles:
        from huggingface_hub import hf_hub_download

        try:
            files = [
                hf_hub_download(self.id, name, revision=self.revision, dry_run=True)
                for name in choose(self._list())
            ]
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

    def _download(self, names: Sequence[str]) -> Path:
        """File by file, since a mirror's listing may name a commit that it cannot serve whole."""
        from huggingface_hub import hf_hub_download

        first, *others = names
        file = hf_hub_download(self.id, first, revision=self.revision)
        folder = Path(file).parents[first.count("/")]
        # The folder is named for its commit, so a push meanwhile cannot mix two versions.
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(partial(hf_hub_download, self.id, revision=folder.name), others))
        return folder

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
