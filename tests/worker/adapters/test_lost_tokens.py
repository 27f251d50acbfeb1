import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.text_files import load_text_files
from baton.worker.adapters.lost_tokens import TokenRecoverer
from support.models import EOS


@pytest.fixture(scope="module")
def parts(tiny_model):
    files = load_text_files(ModelFolder(tiny_model))
    return files.tokenizer, TokenRecoverer(files)


@given(st.text(st.sampled_from("a 日本語テ🙂🎉é你") | st.characters(codec="utf-8"), max_size=12))
def test_each_chunk_gets_back_its_text_its_last_token_and_its_count(parts, text):
    tokenizer, speller = parts
    held = []
    for token in tokenizer.encode(text.replace("\ufffd", ""), add_special_tokens=False).ids:
        held.append(token)
        if "\ufffd" not in (piece := tokenizer.decode(held)):
            tokens = speller.recover(piece, token, len(held))
            assert (tokenizer.decode(tokens), tokens[-1], len(tokens)) == (piece, token, len(held))
            held = []


def test_bytes_that_are_no_text_keep_the_servers_rendering(parts):
    tokenizer, speller = parts
    (letter,), (*_, stray) = (tokenizer.encode(t, add_special_tokens=False).ids for t in "a🎉")
    assert tokenizer.decode(speller.recover("\ufffda", letter, 2)) == "\ufffda"
    assert tokenizer.decode(speller.recover("\ufffd", stray, 2)) == "\ufffd"
    assert speller.recover("\ufffd", EOS, 2)[-1] == EOS
