"""A BERT tokenizer that is saved as vocab.txt."""

from collections.abc import Mapping

from pydantic import BaseModel
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.runtime.errors import ModelError
from baton.runtime.model_config import parse_config

_MARKERS = {f"{kind}_token": f"[{kind.upper()}]" for kind in ("unk", "cls", "sep", "pad", "mask")}


class _Options(BaseModel):
    # Other classes, such as the Japanese one, split words in ways of their own.
    tokenizer_class: str = "BertTokenizer"
    do_lower_case: bool = True
    tokenize_chinese_chars: bool = True
    strip_accents: bool | None = None


def bert_normalizer(config: Mapping[str, object]) -> normalizers.Normalizer:
    options = parse_config(_Options, config, "tokenizer_config.json")
    return normalizers.BertNormalizer(
        handle_chinese_chars=options.tokenize_chinese_chars,
        strip_accents=options.strip_accents,
        lowercase=options.do_lower_case,
    )


def wordpiece_json(vocab: str, config: Mapping[str, object], special: Mapping[str, str]) -> str:
    """`config` is tokenizer_config.json."""
    options, markers = (
        parse_config(_Options, config, "tokenizer_config.json"),
        _MARKERS | {**special},
    )
    if options.tokenizer_class.removesuffix("Fast") != "BertTokenizer":
        raise ModelError(f"a {options.tokenizer_class:.80} is read only from tokenizer.json")
    ids = {token: id_ for id_, token in enumerate(vocab.removesuffix("\n").split("\n"))}
    unknown, first, last = needed = [markers[f"{kind}_token"] for kind in ("unk", "cls", "sep")]
    if missing := [token for token in needed if token not in ids]:
        raise ModelError(f"vocab.txt lacks {missing[0]:.80}")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = bert_normalizer(config)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((last, ids[last]), (first, ids[first]))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in markers.values() if token in ids])
    return str(tokenizer.to_str())
