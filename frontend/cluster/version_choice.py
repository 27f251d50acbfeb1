"""Which of a model's ready versions is tried first for a request."""

from collections.abc import Sequence

from baton.frontend.cluster.versions import Version
from baton.frontend.text.request import Chat, GenerationRequest, Message

_MOST_CHATS = 20_000  # That one version remembers, at about 100 bytes each.
# A chat leaves a version whose requests per worker pass the idlest one's by this factor and margin.
_BUSY_FACTOR, _BUSY_MARGIN = 2, 4


def choose_version(
    versions: Sequence[Version], ask: GenerationRequest | None, commit: bool
) -> Version:
    """A chat stays on the version that has its last turn cached. Other requests go round robin.

    `versions` are ready, and sorted by `next_turn`. Without `commit`, nothing changes.
    """
    prompt, salt = (ask.prompts[0], ask.cache_salt) if ask else ("", "")
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    previous = _version_of_last_turn(versions, messages, salt)
    chosen = previous or versions[0]
    if commit and not previous:
        _take_turn(versions)
    if commit and messages:
        chosen.chats[_key(messages, salt)] = None
        if len(chosen.chats) > _MOST_CHATS:
            chosen.chats.popitem(last=False)
    return chosen


def _version_of_last_turn(
    versions: Sequence[Version], messages: Sequence[Message], salt: str
) -> Version | None:
    """Unless it is far busier than another, as when most of its workers have been replaced."""
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        return None
    key = _key(messages[: replies[-1]], salt)
    most = _BUSY_FACTOR * min(each.requests_per_worker() for each in versions) + _BUSY_MARGIN
    return next((v for v in versions if key in v.chats and v.requests_per_worker() <= most), None)


def _key(messages: Sequence[Message], salt: str) -> int:
    return hash((salt, *(message["content"] for message in messages)))


def _take_turn(versions: Sequence[Version]) -> None:
    """Weighted round robin: the first waits less with more workers, and longer as they fill up."""
    first, elapsed = versions[0], versions[0].next_turn
    for version in versions:
        version.next_turn -= elapsed
    first.next_turn = (1 + first.requests_per_worker()) / len(first.answering())
