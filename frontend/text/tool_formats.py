"""The formats in which models write tool calls, and how to tell a chat template's format."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    is_opener_optional: bool = False  # A call without the opener must begin the reply.
    is_json_list: bool = False  # One opener is followed by all the calls, as a JSON list.
    name_end: str = ""  # If set, this stands between the name and the arguments.


# <tool_call>{"name": "f", "arguments": {}}</tool_call>, which Qwen writes too.
HERMES = ToolFormat("<tool_call>", "</tool_call>")
# {"name": "f", "parameters": {}}, with or without the opener, as Llama 3 writes it.
LLAMA = ToolFormat("<|python_tag|>", arguments_key="parameters", is_opener_optional=True)
# [TOOL_CALLS][{"name": "f", "arguments": {}}]
MISTRAL = ToolFormat("[TOOL_CALLS]", is_json_list=True)
# [TOOL_CALLS]f[ARGS]{}
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", name_end="[ARGS]")


def detect_format(template: str) -> ToolFormat | None:
    """Tells the format from the source of a template that takes `tools`. None if it is unknown."""
    if MISTRAL.opener in template:
        return MISTRAL_NAMED if MISTRAL_NAMED.name_end in template else MISTRAL
    # Some templates use Hermes's opener around XML arguments, which is another format.
    if HERMES.opener in template and not ("<function=" in template or "<arg_key>" in template):
        return HERMES
    return LLAMA if LLAMA.opener in template or "ipython" in template else None
