"""A folder of a model's files, in Hugging Face's format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.runtime.errors import ModelError
from baton.runtime.text_encoding import read_text

TEMPLATE_FOLDER = "additional_chat_templates"  # NAME.jinja for each named chat template.

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True, slots=True)
class ModelFolder:
    path: Path

    def text(self, name: str) -> str | None:
        """None when there is no such file."""
        file = self.path / name
        if not file.exists():
            return None
        text = read_text(file, ModelError)
        refuse_lfs_pointer(file)
        return text

    def json(self, name: str, *, keeps_nulls: bool = False) -> dict[str, Any]:
        """Empty when there is no such file."""
        text = self.text(name)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.path / name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.path / name} must hold a JSON object")
        return {key: value for key, value in content.items() if keeps_nulls or value is not None}


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
