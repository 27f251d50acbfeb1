"""What a model family has to say: how its config and tensor names map onto the kernels' terms."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from baton.engine.models.checkpoint import Checkpoint
from baton.kernels.spec import ModelSpec, Weights
from baton.runtime.errors import ModelError

Config = TypeVar("Config", bound=BaseModel)


class Architecture(Protocol):
    """A family's reading of one `config.json`."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def optional_tensors(self) -> tuple[str, ...]:
        """How the names end of tensors that some files hold, and that may go unread."""

    def weights(self, checkpoint: Checkpoint) -> Weights: ...


def parse_config(kind: type[Config], values: Mapping[str, Any]) -> Config:
    try:
        return kind.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "missing":
            raise ModelError(f"config.json lacks {key}") from None
        problem = error["msg"].replace("Input should", "it must")
        raise ModelError(f"config.json has {key} = {error['input']!r}; {problem}") from None
