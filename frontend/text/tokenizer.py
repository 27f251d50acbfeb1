"""One model's way between text and tokens. Encoding takes time: keep it off the event loop."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from baton.frontend.text.output import reasoning
from baton.frontend.text.output.detokenizer import Detokenizer, Spelling
from baton.frontend.text.request import Chat
from baton.frontend.text.templates.chat_template import ChatTemplate
from baton.frontend.text.templates.special_tokens import Markers
from baton.frontend.text.tool_formats import HERMES
from baton.frontend.text.words import Words
from baton.runtime.errors import ContextLengthExceeded, RequestError
from baton.runtime.grammars import Grammars
from baton.runtime.model_files.text_files import TextFiles

_PIECE_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 64  # More than cutting a text in two can add.
# Characters for each token of the context. Prose has about 4, so none is tokenized twice.
_SUSPECT_RATIO, _MAX_RATIO = 8, 32
_ALWAYS_ALLOWED_CHARACTERS = 1 << 20


class ModelTokenizer:
    def __init__(self, files: TextFiles) -> None:
        self.eos_token_ids = files.eos_token_ids
        self.tokenizer_digest = files.tokenizer_digest
        self.tokenizer = tokenizer = files.tokenizer
        self._markers = markers = Markers(tokenizer)
        make = partial(
            ChatTemplate, special_tokens=files.special_tokens, markers=markers.contents()
        )
        self._template = for_tools = make(files.chat_template) if files.chat_template else None
        if files.tool_use_template:
            for_tools = make(files.tool_use_template, is_for_tools=True)
        self._tool_template = for_tools
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._spelling, self._words = Spelling(tokenizer), Words(tokenizer)
        self.sampling_defaults, self.grammars = files.sampling_defaults, Grammars(files)
        self.tool_format = (for_tools and for_tools.tool_format) or HERMES
        self.can_reason = tokenizer.token_to_id(reasoning.CLOSE) is not None or any(
            each and each.mentions_reasoning for each in (self._template, for_tools)
        )

    def render(self, chat: Chat) -> str:
        """For `encode_rendered`. The text knows which of its characters the template wrote."""
        if (template := self._tool_template if chat.tool_options else self._template) is None:
            raise RequestError(
                "this model has no chat template; give one with --chat-template, "
                "or use /v1/completions",
                "messages",
            )
        return template.render(chat)

    def encode(
        self, text: str, limit: int, param: str, add_special_tokens: bool, is_private: bool = False
    ) -> list[int]:
        """A raw prompt, in which any marker that is written out becomes its token."""
        self._refuse_hopeless(text, limit, param)
        return self._words.encode(text, add_special_tokens, is_private)

    def encode_chat(
        self, chat: Chat, limit: int, param: str, add_special_tokens: bool = False
    ) -> list[int]:
        """A template writes its own BOS, so a chat usually wants no special tokens added."""
        tokens = self.encode_rendered(self.render(chat), limit, param)
        return self._words.with_special_tokens(tokens) if add_special_tokens else tokens

    def encode_rendered(
        self, text: str, limit: int, param: str, is_private: bool = False
    ) -> list[int]:
        """What a client wrote stays text, even where it spells a marker."""
        tokens = self.encode(text, limit, param, False, is_private)
        return tokens if self._markers.are_own(text, tokens) else self._markers.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._spelling.at_start(list(tokens))

    def detokenizer(
        self, *, continues_prompt: bool, shown: Collection[str] | None = ()
    ) -> Detokenizer:
        """Of special tokens, only those in `shown` become text. None is all of them."""
        skipped = frozenset[int]() if shown is None else self._spelling.special_ids
        if shown:
            skipped = skipped.difference(map(self.tokenizer.token_to_id, shown))
        return Detokenizer(self._spelling, continues_prompt, skipped)

    def speller(self) -> Callable[[int], bytes]:
        """What gives a token's bytes, which need not be whole characters."""
        try:
            decode_bytes = self.grammars.vocabulary().decode_bytes
        except RequestError:
            decode_bytes = None

        def spell(token: int) -> bytes:
            text = self._spelling.within_text([token])
            if "\ufffd" not in text or not decode_bytes:
                return text.encode()
            return decode_bytes([token]) or b"\xff"  # llguidance drops that byte, as its own mark.

        return spell

    def _refuse_hopeless(self, text: str, limit: int, param: str) -> None:
        """Spares the tokenizer megabytes that cannot fit, whatever it makes of them."""
        fewest = len(text) // self._longest_token
        if fewest <= limit and len(text) > max(_PIECE_CHARACTERS, _SUSPECT_RATIO * limit):
            most = max(_ALWAYS_ALLOWED_CHARACTERS, _MAX_RATIO * limit)
            if len(text) > most:
                raise ContextLengthExceeded(
                    f"the prompt has {len(text)} characters; the limit is {most} "
                    f"for a model that takes {limit} tokens (--max-model-len)",
                    param,
                )
            fewest = self._count_up_to(text, limit)
        if fewest > limit:
            raise ContextLengthExceeded(
                f"the prompt has {len(text)} characters, which make at least {fewest} tokens; "
                f"this model takes {limit} (--max-model-len)",
                param,
            )

    def _count_up_to(self, text: str, limit: int) -> int:
        """A lower bound on its tokens, found piece by piece, and only until it passes `limit`."""
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self._words.encode(piece, False, is_private=True)) - _TOKENS_PER_CUT
            if count > limit:
                break
        return count
