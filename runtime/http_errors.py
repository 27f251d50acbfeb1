"""What another server's error says."""

import msgspec

_MAX_MESSAGE_LENGTH = 300


def error_message(body: bytes | bytearray) -> str:
    """One line, from any of the shapes that servers give an error."""
    text = body.decode(errors="replace")
    try:
        found = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        found = "" if text.lstrip().startswith("<") else text  # A proxy's page says no more.
    for key in "error", "message", "detail":
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return " ".join(str(found).split())[:_MAX_MESSAGE_LENGTH]
