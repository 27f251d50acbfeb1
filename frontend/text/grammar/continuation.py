"""What a continued message already holds of the answer that a grammar is to bind."""

import json
import re
from contextlib import suppress

from baton.frontend.text.output import reasoning
from baton.frontend.text.request import StructuredOutput
from baton.frontend.text.tool_formats import ToolFormat

# A string, which may be cut short; a mark with the space around it; or space behind a value.
_JSON_PIECE = re.compile(
    r'"(?:[^"\\]|\\.?)*+"?|[ \t\r\n]*+([,:\[\]{}])[ \t\r\n]*+|[ \t\r\n]++', re.S
)


def answer_in(message: str, can_reason: bool) -> str:
    """What follows its reasoning."""
    _, mark, answer = message.rpartition(reasoning.CLOSE)
    return answer.lstrip() if mark and can_reason else message


def as_written_by_grammar(answer: str, shape: StructuredOutput) -> str:
    """JSON means the same however it is spaced and escaped, but its grammar knows only one way."""
    return _respaced(answer.lstrip()) if shape.kind == "json" else answer


def open_call_in(answer: str, form: ToolFormat) -> str:
    """From the opener of a call that has been begun and not ended."""
    _, opener, call = answer.rpartition(form.opener)
    if not opener:
        call = answer.lstrip() if form.is_bare and answer.lstrip().startswith("{") else ""
    return "" if form.closer and form.closer in call else opener + call


def _respaced(text: str) -> str:
    def rewrite(match: re.Match[str]) -> str:
        piece, mark, is_last = match[0], match[1], match.end() == len(text)
        if mark:
            return mark + " " * (mark in ",:" and not (is_last and piece.endswith(mark)))
        if piece.isspace():  # It parts a number or a word from what the model might add to it.
            return "" if text[match.start() - 1] == '"' else piece
        with suppress(ValueError):
            written = json.dumps(json.loads(piece), ensure_ascii=False)
            return written.encode().decode()  # An escape can make half of a surrogate pair.
        return piece

    return _JSON_PIECE.sub(rewrite, text)
