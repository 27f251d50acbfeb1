"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def blocks(page, language):
    return [code for kind, code in _BLOCK.findall(PAGES[page]) if kind == language]


def prose(page):
    return _BLOCK.sub("", PAGES[page])


def command_lines(page, program):
    """The arguments of each call of `program` in the page's shell examples."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if program in words and words[0] not in ("helm", "kubectl"):
            yield [word for word in words[words.index(program) + 1 :] if word != "&"]
