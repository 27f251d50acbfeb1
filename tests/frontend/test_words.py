"""Remembered words give the tokens that the tokenizer gives the whole text."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from baton.frontend.text import words
from baton.frontend.text.words import Words, keeps_words_apart
from baton.runtime.model_files.vocabularies import SPLITTINGS, add_markers, byte_level_bpe, surround

PARTS = *"aAs1 .'/\n\r\t\x1c\xa0\u0301é日", " ", "  ", "'s", "<m>", "<left>", "<alone>"
WORDS = st.lists(st.sampled_from(PARTS), max_size=5).map("".join)
TEXTS = st.lists(WORDS, max_size=8).map(" ".join)


def merging_all(splitting=SPLITTINGS["gpt-2"]):
    """Any two bytes of the parts merge, so a cut in the wrong place changes the tokens."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    pairs = list(product(sorted(set(spell("".join(PARTS))[0][0])), repeat=2))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = byte_level_bpe(ids, [" ".join(pair) for pair in pairs], splitting)
    add_markers(tokenizer, {"<m>": True})
    surround(tokenizer, "<m>", None)
    tokenizer.add_tokens(
        [AddedToken("<left>", lstrip=True), AddedToken("<alone>", single_word=True)]
    )
    return tokenizer


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama3", "qwen2", "tekken"])
def test_any_text_has_the_tokenizers_own_tokens(name, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 50)
    tokenizer = merging_all(SPLITTINGS[name])
    trim = processors.ByteLevel(trim_offsets=name in ("smollm", "llama3"))
    tokenizer.post_processor = processors.Sequence([trim, tokenizer.post_processor])
    assert keeps_words_apart(tokenizer)
    remembering = Words(tokenizer)

    @settings(max_examples=150)
    @given(TEXTS, st.booleans())
    def check(text, marks):
        expected = tokenizer.encode(text, add_special_tokens=marks).ids
        assert remembering.encode(text, marks) == remembering.encode(text, marks) == expected

    check()


def test_special_tokens_go_on_both_sides():
    tokenizer = merging_all()
    ends = [("<m>", tokenizer.token_to_id("<m>")), ("<left>", tokenizer.token_to_id("<left>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<m> $A <left>", special_tokens=ends)
    for text in "", "a", "as as as":
        assert Words(tokenizer).encode(text, True) == tokenizer.encode(text).ids


def splitting(pattern, adds_space=False):
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
    steps = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_])
    return lambda tokenizer: setattr(tokenizer, "pre_tokenizer", steps)


@pytest.mark.parametrize(
    "change",
    [
        splitting(r"\S+ ?"),
        splitting(SPLITTINGS["qwen2"].pattern, adds_space=True),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Strip()),
        lambda tokenizer: tokenizer.add_tokens(["a s"]),
        lambda tokenizer: tokenizer.add_tokens([AddedToken(" s", single_word=True)]),
        lambda tokenizer: tokenizer.add_tokens([AddedToken("<r>", rstrip=True)]),
    ],
)
def test_a_tokenizer_whose_tokens_may_span_a_space_gets_the_whole_text(change):
    change(tokenizer := merging_all())
    text = "a s.a <r> a"
    assert not keeps_words_apart(tokenizer)
    assert Words(tokenizer).encode(text, True) == tokenizer.encode(text).ids
