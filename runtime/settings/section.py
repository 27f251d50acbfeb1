"""The base class of all settings, and the markers that a field may carry.

A section is a small frozen model of related settings. Each of its fields becomes a flag, a
`BATON_*` variable and a config key, and the field's docstring becomes the help text.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # A process validates only its own command's class.
    )

    title: ClassVar[str]  # The heading in `--help` and in docs/settings.md.

    @classmethod
    def take_from(cls, other: "Section", **changes: Any) -> Self:
        """Builds this class from the fields that it shares with `other`, plus `changes`.

        For example, `FrontendSettings.take_from(serve_settings)` leaves out the engine's fields.
        """
        shared = other.model_fields_set & cls.model_fields.keys()
        return cls.model_validate({name: getattr(other, name) for name in shared} | changes)

    def replace(self, **changes: Any) -> Self:
        return self.take_from(self, **changes)


@dataclass(frozen=True, slots=True)
class Flag:
    """Marks a field whose flag is not just its name with dashes."""

    name: str | None = None
    # An alias gets no variable, because Kubernetes sets BATON_PORT for a service named baton.
    aliases: tuple[str, ...] = ()


SECRET = Field(repr=False)  # Marks a field that must stay out of errors and off command lines.
