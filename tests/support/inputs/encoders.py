"""Tiny random encoders, saved by transformers in the same format as real ones."""

import json

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from support.models import EOS, TEMPLATE, byte_level_tokenizer, save_model

MAX_TOKENS = 40
WORDS = "the a runner hands baton to next and race goes on without pause The Race".split()  # noqa: SIM905
TEXTS = [
    "the runner hands the baton",
    "a pause",
    "The Race goes on",
    "on",
    "",
    "next race",
    "zzz a",
]


def save_encoder(folder, family="bert", reranks=False, files=None, seed=0, **changes):
    """`files` are JSON contents by name."""
    import torch
    import transformers

    is_bert = family == "bert"
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=4 + len(WORDS),
        hidden_size=24,
        intermediate_size=50,
        num_hidden_layers=2,
        num_attention_heads=3,
        max_position_embeddings=MAX_TOKENS + (0 if is_bert else 2),
        type_vocab_size=2 if is_bert else 1,
        pad_token_id=1,
        **{"num_labels": 1} | changes,
    )
    torch.manual_seed(seed)
    kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    model = kind.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # Or every bias would be zero.
            weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder)
    _save_tokenizer(folder, is_bert)
    write_files(folder, files or {})
    return folder


def save_pooled_decoder(folder, family="qwen3", *after, headless=False, **changes):
    """A decoder with last-token pooling and the modules `after` it. Its texts end in an EOS."""
    model = save_model(folder, family, **changes)
    if headless:
        model.base_model.save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", EOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<|end|>"}
    pooling = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    write_files(folder, modules("Pooling", *after, **pooling) | {"tokenizer_config.json": config})
    return model


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def modules(*kinds, **pooling):
    """The files of a sentence-transformers model that has these after its Transformer."""
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(["Transformer", *kinds])
    ]
    pooling = {"word_embedding_dimension": 24} | pooling
    return {"modules.json": listed, "1_Pooling/config.json": pooling}


def _save_tokenizer(folder, is_bert):
    ids = {token: id_ for id_, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if is_bert else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "model_max_length": MAX_TOKENS,
        "model_input_names": ["input_ids", "attention_mask", *["token_type_ids"] * is_bert],
    }
    write_files(folder, {"tokenizer_config.json": config})
