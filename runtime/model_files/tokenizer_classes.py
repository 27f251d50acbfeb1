"""The classes of transformers' tokenizers, as far as they overrule what tokenizer.json says.

A class has default special tokens, and builds some steps anew from its options. Each leaves alone
a file of another kind, since models often name a class that is not theirs.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from baton.runtime.model_files.vocabularies import SPLITTINGS, Splitting, sentencepiece_steps

Steps = dict[str, Any]  # By the attribute of `Tokenizer` that holds each.
Markers = Mapping[str, tuple[str, int]]  # Each special token and its id, by name.


class Options(BaseModel):
    """Of tokenizer_config.json."""

    tokenizer_class: str | None = None
    add_prefix_space: bool | None = None
    legacy: bool = False
    do_lower_case: bool = True
    tokenize_chinese_chars: bool = True
    strip_accents: bool | None = None
    split_special_tokens: bool = False
    # These two count only where there is no tokenizer.json.
    add_bos_token: bool = False
    add_eos_token: bool = False


@dataclass(frozen=True, slots=True)
class TokenizerClass:
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    fits: Callable[[Tokenizer], bool] = lambda _: True
    steps: Callable[[Tokenizer, Options, Markers], Steps] = lambda *_: {}
    splitting: Splitting | None = None  # If it can be read from vocab.json and merges.txt.
    resets_special_tokens: bool = False  # They lose such flags as `lstrip`.


def _byte_level_steps(splitter: Any) -> list[splitters.ByteLevel]:
    steps: Any = splitter if isinstance(splitter, splitters.Sequence) else [splitter]
    return [step for step in steps if isinstance(step, splitters.ByteLevel)]


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    return bool(_byte_level_steps(tokenizer.pre_tokenizer))


def _gpt2(tokenizer: Tokenizer, options: Options, _: Markers) -> Steps:
    """The file's way of finding words stays: SmolLM names this class, but was trained on digits."""
    splitter = copy.deepcopy(tokenizer.pre_tokenizer)
    for step in _byte_level_steps(splitter):
        step.add_prefix_space = bool(options.add_prefix_space)
    return {"pre_tokenizer": splitter}


def _roberta(tokenizer: Tokenizer, options: Options, markers: Markers) -> Steps:
    steps = _gpt2(tokenizer, options, markers)
    if (first := markers.get("cls_token")) and (last := markers.get("sep_token")):
        adds_space = bool(options.add_prefix_space)
        steps["post_processor"] = processors.RobertaProcessing(last, first, True, adds_space)
    return steps


def _llama(_: Tokenizer, options: Options, __: Markers) -> Steps:
    return sentencepiece_steps(options.add_prefix_space is not False, options.legacy)


def _code_llama(_: Tokenizer, options: Options, __: Markers) -> Steps:
    return sentencepiece_steps(options.add_prefix_space is not False)


def _bert(_: Tokenizer, options: Options, markers: Markers) -> Steps:
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.tokenize_chinese_chars,
        strip_accents=options.strip_accents,
        lowercase=options.do_lower_case,
    )
    steps = {"normalizer": normalizer, "pre_tokenizer": splitters.BertPreTokenizer()}
    around = _around(markers.get("cls_token"), markers.get("sep_token"), has_types=True)
    return steps | {"decoder": decoders.WordPiece()} | around


def _xlm_roberta(_: Tokenizer, options: Options, markers: Markers) -> Steps:
    scheme = "never" if options.add_prefix_space is False else "always"
    splitter = splitters.Sequence([splitters.WhitespaceSplit(), splitters.Metaspace("▁", scheme)])
    around = _around(markers.get("bos_token"), markers.get("eos_token"), has_types=False)
    return {"pre_tokenizer": splitter} | around


def _around(first: tuple[str, int] | None, last: tuple[str, int] | None, has_types: bool) -> Steps:
    if not (first and last):
        return {}
    single = [first[0], "$A", last[0]]
    second = ["$B:1", f"{last[0]}:1"] if has_types else [last[0], "$B", last[0]]
    return {"post_processor": processors.TemplateProcessing(single, single + second, [first, last])}


def _has_byte_fallback(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer.model, models.BPE) and bool(tokenizer.model.byte_fallback)


def _tokens(**texts: str) -> dict[str, str]:
    return {f"{kind}_token": text for kind, text in texts.items()}


_END = "<|endoftext|>"
_GPT2_TOKENS = _tokens(bos=_END, eos=_END, unk=_END)
_LLAMA_TOKENS = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_FILLING_TOKENS = _tokens(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>")

PLAIN = TokenizerClass()  # It takes tokenizer.json as it is.
BERT = TokenizerClass(
    _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
    lambda tokenizer: isinstance(tokenizer.model, models.WordPiece),
    _bert,
)
# By name, less "Tokenizer".
CLASSES = {
    "Bert": BERT,
    "DistilBert": BERT,
    "Electra": BERT,
    "GPT2": TokenizerClass(_GPT2_TOKENS, _is_byte_level, _gpt2, SPLITTINGS["gpt-2"]),
    "Qwen2": TokenizerClass(
        _tokens(eos=_END, unk=_END, pad=_END), _is_byte_level, _gpt2, SPLITTINGS["qwen2"], True
    ),
    "Roberta": TokenizerClass(_ROBERTA_TOKENS, _is_byte_level, _roberta, SPLITTINGS["gpt-2"]),
    "XLMRoberta": TokenizerClass(
        _ROBERTA_TOKENS, lambda tokenizer: isinstance(tokenizer.model, models.Unigram), _xlm_roberta
    ),
    "Llama": TokenizerClass(_LLAMA_TOKENS, _has_byte_fallback, _llama),
    "CodeLlama": TokenizerClass(_LLAMA_TOKENS | _FILLING_TOKENS, _has_byte_fallback, _code_llama),
}
# By `model_type`: the class if the files name none, and the class whatever they name.
_USUAL = {"gpt2": "GPT2", "opt": "GPT2", "qwen3": "Qwen2"}
_USUAL |= {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_FIXED = {"qwen2": "Qwen2", "mistral": "PreTrained"}


def class_name(options: Options, model_config: Mapping[str, Any]) -> str:
    model_type = str(model_config.get("model_type"))
    named = options.tokenizer_class or model_config.get("tokenizer_class")
    name = _FIXED.get(model_type) or named or _USUAL.get(model_type, model_type)
    return str(name).removesuffix("Fast").removesuffix("Tokenizer")
