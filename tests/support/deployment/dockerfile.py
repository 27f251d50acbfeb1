"""Reading the Dockerfile and its build context."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]


@dataclass
class Stage:
    image: str  # What it descends from, through any stages between.
    steps: list[tuple[str, str]]  # Instructions and their arguments, the inherited ones first.

    def all(self, instruction):
        return [argument for name, argument in self.steps if name == instruction]

    @property
    def user(self):
        return ["0", *self.all("USER")][-1]

    @property
    def entrypoint(self):
        return json.loads(self.all("ENTRYPOINT")[-1])

    @property
    def environment(self):
        return dict(pair.split("=", 1) for line in self.all("ENV") for pair in shlex.split(line))


def read_stages():
    """By name. The last, which is built when no target is named, is under None."""
    text = re.sub(r"(?m)^\s*#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", "")
    stages = {}
    for instruction, argument in re.findall(r"(?m)^(\w+) (.*)", text):
        if instruction == "FROM":
            base, _, name = argument.partition(" AS ")
            parent = stages.get(base, Stage(base, []))
            stage = stages[name or None] = Stage(parent.image, [*parent.steps])
        else:
            stage.steps.append((instruction, argument))
    return stages


def is_in_context(path):
    """By `.dockerignore`: the last pattern that matches a path, or a folder above it, decides."""
    included = True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = re.escape(line.removeprefix("!")).replace(r"\*\*/", "(.+/)?")
            if re.fullmatch(pattern.replace(r"\*", "[^/]*") + "(/.+)?", str(path)):
                included = line.startswith("!")
    return included
