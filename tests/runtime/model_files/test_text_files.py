import json
import random

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from baton.runtime.errors import ModelError, SettingsError
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.gguf import read_gguf
from baton.runtime.model_files.locate import default_names, find_model
from baton.runtime.model_files.text_files import TextFiles, load_text_files
from support.inputs import ggufs
from support.models import END_OF_TURN, EOS, TEMPLATE, byte_level_tokenizer, edit_json


def test_eos_ids_are_the_union_of_config_generation_config_and_tokenizer(model_copy):
    edit_json(model_copy / "config.json", eos_token_id=7)
    edit_json(model_copy / "generation_config.json", eos_token_id=[END_OF_TURN, 9])
    edit_json(model_copy / "tokenizer_config.json", eos_token={"content": "</s>"})
    assert load_text_files(ModelFolder(model_copy)).eos_token_ids == {7, END_OF_TURN, 9, EOS}


def test_a_multimodal_folder_has_its_values_in_other_places(model_copy, tiny_model):
    text_config = {"eos_token_id": [7], "vocab_size": 100}
    edit_json(model_copy / "config.json", vocab_size=..., eos_token_id=8, text_config=text_config)
    edit_json(model_copy / "tokenizer_config.json", chat_template=...)
    (model_copy / "processor_config.json").write_text('{"chat_template": "{{ processor }}"}')
    files = load_text_files(ModelFolder(model_copy))
    assert (files.eos_token_ids, files.chat_template) == ({EOS, 7, 8}, "{{ processor }}")
    with pytest.raises(SettingsError, match="has other tokens than"):
        load_text_files(ModelFolder(model_copy), tokenizer=str(tiny_model))


def test_the_template_comes_from_the_flag_then_its_file_then_the_tokenizer(model_copy, tmp_path):
    def template(flag=None):
        return load_text_files(ModelFolder(model_copy), flag).chat_template

    assert template() == TEMPLATE
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    edit_json(model_copy / "tokenizer_config.json", chat_template=named)
    assert template() == "listed"
    edit_json(model_copy / "tokenizer_config.json", chat_template=None)
    assert template() is None
    edit_json(model_copy / "tokenizer_config.json", chat_template=TEMPLATE)
    (model_copy / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert template() == "json"
    (model_copy / "chat_template.jinja").write_text("own file")
    assert template() == "own file"
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfmy\r\nfile")
    assert template(str(tmp_path / "mine.jinja")) == "my\nfile"
    assert template("{{ inline }}" * 1000) == "{{ inline }}" * 1000
    with pytest.raises(SettingsError, match="neither a file nor a Jinja template"):
        template("mine.jinj")


NAMED = {"default": "plain", "tool_use": "with tools", "rag": "with documents"}
TOOL_FILE = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize(
    ("in_config", "files"),
    [
        ([{"name": name, "template": text} for name, text in NAMED.items()], {}),
        (NAMED, {}),
        ("old", {"chat_template.jinja": "plain", TOOL_FILE: "with tools"}),
        (NAMED, {"chat_template.jinja": "for both"}),
        (None, {"additional_chat_templates/default.jinja": "plain", TOOL_FILE: "with tools"}),
    ],
)
def test_named_templates_are_those_that_transformers_picks(model_copy, in_config, files):
    edit_json(model_copy / "tokenizer_config.json", chat_template=in_config)
    (model_copy / "additional_chat_templates").mkdir()
    for name, text in files.items():
        (model_copy / name).write_text(text)
    ours, theirs = (
        load_text_files(ModelFolder(model_copy)),
        AutoTokenizer.from_pretrained(model_copy),
    )
    assert ours.chat_template == theirs.get_chat_template()
    assert (ours.tool_use_template or ours.chat_template) == theirs.get_chat_template(tools=[{}])
    assert load_text_files(ModelFolder(model_copy), "{{ flag }}").tool_use_template is None


def test_a_gguf_file_has_named_templates_too(tmp_path):
    keys = ggufs.tokenizer_keys() | {"tokenizer.chat_template.tool_use": "with tools"}
    files = load_text_files(read_gguf(ggufs.write(tmp_path / "a.gguf", "llama", keys)))
    assert (files.chat_template, files.tool_use_template) == (TEMPLATE, "with tools")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json is damaged"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer_config.json", '{"a": 1,}', "tokenizer_config.json is not valid JSON.*line 1"),
        ("generation_config.json", "[]", "must hold a JSON object"),
        ("generation_config.json", '{"eos_token_id": "2"}', "eos_token_id must be ids"),
    ],
)
def test_a_damaged_file_is_named(model_copy, name, content, message):
    (model_copy / name).unlink()
    if content:
        (model_copy / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        load_text_files(ModelFolder(model_copy))


def test_a_file_that_cannot_be_read_is_named_with_the_cause(model_copy):
    (template := model_copy / "chat_template.jinja").write_text("{{ 'é' }}", "latin-1")
    with pytest.raises(ModelError, match=r"chat_template\.jinja is not UTF-8.*0xe9"):
        load_text_files(ModelFolder(model_copy))
    with pytest.raises(SettingsError, match=r"chat_template\.jinja is not UTF-8.*0xe9"):
        load_text_files(ModelFolder(model_copy), str(template))
    template.unlink()
    template.mkdir()
    with pytest.raises(ModelError, match=r"cannot read .*\.jinja: Is a directory"):
        load_text_files(ModelFolder(model_copy))
    with pytest.raises(SettingsError, match=r"cannot read .*\.jinja: Is a directory"):
        load_text_files(ModelFolder(model_copy), str(template))


def test_what_is_not_a_model_is_refused_without_the_network(tiny_model, tmp_path):
    for model, message in [
        (tmp_path / "missing", "there is no folder"),
        (tmp_path, "has no config.json"),
        (tiny_model / "config.json", "is a file"),
        ("not a name!", "neither a folder nor a hub id"),
    ]:
        with pytest.raises(ModelError, match=message):
            find_model(str(model), weights=True)


def test_a_model_answers_to_what_was_given_and_to_its_last_part(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert default_names("owner/name") == ("owner/name", "name")
    assert default_names("/models/name/") == ("/models/name/", "name")
    assert default_names("/hub/models--owner--a--b/snapshots/f00/")[-1] == "owner/a--b"
    assert default_names("name") == ("name",)
    assert default_names(".") == (".", tmp_path.name)


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "WordLevel"])
def test_a_tokenizers_digest_follows_its_content_and_not_the_order_of_its_keys(kind):
    tokenizer, marks = byte_level_tokenizer(), [("<s>", 0), ("</s>", 1), ("<|end|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s> <|end|>", None, marks)
    content, rng = json.loads(tokenizer.to_str()), random.Random(0)
    if kind != "BPE":
        pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 9}
        content["model"] |= {"type": kind, "unk_token": "<s>"} | pieces

    def digest():
        def shuffled(pairs):
            return dict(rng.sample(pairs, len(pairs)))

        mixed = json.loads(json.dumps(content), object_pairs_hook=shuffled)
        text = json.dumps(mixed, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
        return TextFiles(text, None, {}, frozenset()).tokenizer_digest

    (same,) = {digest() for _ in range(20)}
    content["pre_tokenizer"]["add_prefix_space"] = True
    assert digest() != same
