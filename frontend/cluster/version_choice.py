"""Choosing which of a model's ready versions is tried first for a request.

A chat stays on the version that has cached its previous turn. The rest go by weighted round robin.
"""

from collections.abc import Sequence

from baton.frontend.cluster.versions import Version
from baton.frontend.text.request import Chat, GenerationRequest, Message

_MAX_RECENT_CHATS = 20_000  # For each version, at about 100 bytes a chat.
# A version is too busy if its requests per worker exceed FACTOR * the idlest version's + MARGIN.
_BUSY_FACTOR, _BUSY_MARGIN = 2, 4


def choose_version(
    versions: Sequence[Version], request: GenerationRequest | None, commit: bool
) -> Version:
    """`versions` must be ready and sorted by `next_turn`. With `commit=False`, no state changes."""
    prompt, salt = (request.prompts[0], request.cache_salt) if request else ("", "")
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    previous = _version_of_previous_turn(versions, messages, salt)
    chosen = previous or versions[0]
    if commit and not previous:
        _advance_round_robin(versions)
    if commit and messages:
        chosen.recent_chats[_hash_chat(messages, salt)] = None
        if len(chosen.recent_chats) > _MAX_RECENT_CHATS:
            chosen.recent_chats.popitem(last=False)
    return chosen


def _version_of_previous_turn(
    versions: Sequence[Version], messages: Sequence[Message], salt: str
) -> Version | None:
    """None if it is unknown or too busy, as when most of its workers have been replaced."""
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        return None
    chat = _hash_chat(messages[: replies[-1]], salt)
    max_load = _BUSY_FACTOR * min(each.requests_per_worker() for each in versions) + _BUSY_MARGIN
    known = (each for each in versions if chat in each.recent_chats)
    return next((each for each in known if each.requests_per_worker() <= max_load), None)


def _hash_chat(messages: Sequence[Message], salt: str) -> int:
    return hash((salt, *(message["content"] for message in messages)))


def _advance_round_robin(versions: Sequence[Version]) -> None:
    """Give the first version its next turn: sooner with more workers, later with more load."""
    first, elapsed = versions[0], versions[0].next_turn
    for version in versions:
        version.next_turn -= elapsed
    first.next_turn = (1 + first.requests_per_worker()) / len(first.serving_workers())
