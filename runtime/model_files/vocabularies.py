"""Tokenizers from bare vocabularies, as GGUF files and older checkpoints hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


@dataclass(frozen=True, slots=True)
class Splitting:
    """How a text is cut into words before they are merged. A vocabulary does not tell."""

    pattern: str | None = None  # None: that of GPT-2.
    splits_digits: bool = False
    composes: bool = False  # To Unicode's NFC.
    takes_whole_words: bool = False  # One that is in the vocabulary skips the merges.
    adds_bos: bool = False  # Unless the file says otherwise.


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}|{_MARKS}[\r\n]*|{_SPACES}"


_LLAMA3 = Splitting(_words(r"\p{N}{1,3}"), takes_whole_words=True, adds_bos=True)
_QWEN2 = Splitting(_words(r"\p{N}"), composes=True)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"

# Under the names that GGUF files use. The frontend relies on this: no pattern matches a space
# together with a word before it.
SPLITTINGS = {
    "gpt-2": Splitting(),
    "smollm": Splitting(splits_digits=True),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": Splitting(_TEKKEN, takes_whole_words=True, adds_bos=True),
}


def byte_level_bpe(ids: Mapping[str, int], merges: Sequence[str], how: Splitting) -> Tokenizer:
    """A merge is two tokens with a space between."""
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(dict(ids), pairs, ignore_merges=how.takes_whole_words))
    steps: list[splitters.PreTokenizer] = []
    if how.splits_digits:
        steps.append(splitters.Digits(individual_digits=True))
    if how.pattern:
        steps.append(splitters.Split(Regex(how.pattern), "isolated"))
    steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=not how.pattern))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    if how.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def implied_merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the best score."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def sentencepiece_steps(adds_space: bool, is_legacy: bool = False) -> dict[str, object]:
    """As transformers has them. The legacy way adds a space after each marker too."""
    scheme = ("always" if is_legacy else "first") if adds_space else "never"
    spelling = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return {
        "normalizer": None,
        "pre_tokenizer": splitters.Metaspace("▁", scheme, split=False),
        "decoder": decoders.Sequence(spelling + [decoders.Strip(" ", left=1)] * adds_space),
    }


def sentencepiece_bpe(
    ids: Mapping[str, int], merges: list[tuple[str, str]], unknown: str | None, adds_space: bool
) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(dict(ids), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    for name, step in sentencepiece_steps(adds_space).items():
        setattr(tokenizer, name, step)
    return tokenizer


def add_markers(tokenizer: Tokenizer, is_special: Mapping[str, bool]) -> None:
    """Markers are never split, and special ones not shown."""
    markers = is_special.items()
    tokenizer.add_tokens([AddedToken(text, special=s, normalized=False) for text, s in markers])


def surround(tokenizer: Tokenizer, bos: str | None, eos: str | None) -> None:
    """Makes a text begin with `bos` and end with `eos`, where they are given."""
    # Under names of their own, since a template cannot hold every text.
    ends = [
        {"id": name, "ids": [tokenizer.token_to_id(text)], "tokens": [text]}
        for name, text in (("bos", bos), ("eos", eos))
        if text
    ]
    if ends:
        template = ["bos"] * bool(bos) + ["$A"] + ["eos"] * bool(eos)
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ends)


@lru_cache(2)  # A process asks for the same several times as it starts. Nobody may change it.
def parse_tokenizer(tokenizer_json: str) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_str(tokenizer_json)
    # Left over from training in some files, these would cut or pad prompts without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
