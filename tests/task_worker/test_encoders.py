"""Encoders against sentence-transformers, from text to numbers, and their batching."""

import asyncio
import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from baton.engine.loading.loader import load_engine
from baton.frontend.text.encoder_inputs import EncoderInputBuilder
from baton.runtime.embeddings import EncoderInput
from baton.runtime.errors import ModelError, SettingsError
from baton.runtime.settings.commands import KvWorkerSettings, WorkerSettings
from baton.runtime.tasks import in_background
from baton.task_worker.encoders.engine import Batcher, PendingInputs
from baton.task_worker.encoders.loading import load_encoder
from support.inputs.encoders import TEXTS, modules, save_encoder, write_files
from support.waiting import until

LONG = "the race goes on and on " * 10
VARIANTS = {
    "no files": {},
    "older cls": modules("Pooling", "Normalize", pooling_mode_cls_token=True),
    "older, two": modules("Pooling", pooling_mode_mean_tokens=True, pooling_mode_max_tokens=True),
    "newer": modules("Pooling", "Normalize", pooling_mode="weightedmean"),
    "newer, two": modules("Pooling", pooling_mode=["lasttoken", "mean_sqrt_len_tokens"]),
    "text": modules("Pooling")
    | {
        "sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"q": "a "}, "default_prompt_name": "q"},
    },
}


@pytest.fixture(params=["torch", "numpy"])
def kernels(request, monkeypatch):
    if request.param == "numpy":  # The oracle needs torch, so it is hidden from Baton alone.
        monkeypatch.setitem(sys.modules, "baton.task_worker.encoders.torch_ops", None)
    return request.param


def load(folder, **settings):
    return load_encoder(WorkerSettings(model=str(folder), threads=1, **settings))


async def encode(folder, write):
    loaded = load(folder)
    async with in_background(loaded.engine.run()):
        writer = EncoderInputBuilder(loaded.text_files.tokenizer, loaded.card, truncate_to=-1)
        return await loaded.engine.encode(write(writer))


async def assert_embeds_alike(folder):
    texts = [*TEXTS, LONG, "a <pad> pause"]
    actual = await encode(folder, lambda writer: writer.texts(texts))
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "roberta"])
@pytest.mark.parametrize("variant", VARIANTS)
async def test_embeddings_follow_the_models_files(tmp_path, family, variant, kernels):
    await assert_embeds_alike(save_encoder(tmp_path, family, files=VARIANTS[variant]))
    assert load(tmp_path).kernels.name == kernels


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu"])
async def test_a_large_step_is_divided_among_threads(tmp_path, activation, kernels):
    folder, texts = save_encoder(tmp_path, hidden_act=activation), [LONG] * 30 + TEXTS
    loaded = load_encoder(WorkerSettings(model=str(folder), threads=3))
    step = EncoderInputBuilder(loaded.text_files.tokenizer, loaded.card, truncate_to=-1).texts(
        texts
    )
    async with in_background(loaded.engine.run()):
        actual = await loaded.engine.encode(step)
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
async def test_weights_of_any_float_type_are_read(tmp_path, dtype):
    file, results = save_encoder(tmp_path) / "model.safetensors", []
    rounded = {name: value.to(dtype, copy=True) for name, value in load_file(file).items()}
    for tensors in rounded, {name: value.float() for name, value in rounded.items()}:
        save_file(tensors, file)
        results.append(await encode(tmp_path, lambda writer: writer.texts(TEXTS)))
    np.testing.assert_allclose(*results, atol=1e-6)


async def test_a_model_that_sentence_transformers_saved_itself_is_read(tmp_path):
    folder = save_encoder(tmp_path / "old", files=VARIANTS["older cls"], hidden_act="gelu_new")
    model = SentenceTransformer(str(folder), device="cpu", truncate_dim=7)
    model.max_seq_length = 11
    model.save(str(tmp_path / "new"), create_model_card=False)
    await assert_embeds_alike(tmp_path / "new")


async def test_a_pickled_checkpoint_with_the_first_berts_names_is_read(tmp_path):
    expected = await encode(save_encoder(tmp_path), lambda writer: writer.texts(TEXTS))
    renamed = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(tmp_path / "model.safetensors").items()
    }
    torch.save(renamed, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert (await encode(tmp_path, lambda writer: writer.texts(TEXTS)) == expected).all()


@pytest.mark.parametrize("lowercases", [True, False])
async def test_a_tokenizer_saved_as_vocab_txt_is_read(tmp_path, lowercases):
    (save_encoder(tmp_path, reranks=True) / "tokenizer.json").unlink()
    vocab = "[UNK] [PAD] [CLS] [SEP] [MASK] the The run ##ner cafe café , 日 本"
    (tmp_path / "vocab.txt").write_text(vocab.replace(" ", "\r\n") + "\r\n")
    write_files(tmp_path, {"tokenizer_config.json": {"do_lower_case": lowercases}})
    texts = ["The runner, café", "日本 [MASK] zzz"]
    actual = await encode(tmp_path, lambda writer: writer.pairs("the run", texts))
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([("the run", t) for t in texts])
    np.testing.assert_allclose(actual[:, 0], expected, atol=2e-5)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("source", ["none", "older", "newer", "saved"])
async def test_scores_follow_the_models_activation_and_cut_pairs_alike(
    tmp_path, family, source, kernels
):
    changes = {
        "older": {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        "newer": {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    }
    folder = save_encoder(tmp_path / "first", family, reranks=True, **changes.get(source, {}))
    if source == "saved":
        model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
        model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    oracle, documents = CrossEncoder(str(folder), device="cpu"), [*TEXTS[:4], LONG[:100], LONG]
    for query in "the race", LONG[:110], LONG[:100]:
        actual = await encode(folder, lambda writer, query=query: writer.pairs(query, documents))
        expected = oracle.predict([(query, document) for document in documents])
        np.testing.assert_allclose(actual[:, 0], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("files", "config", "problem"),
    [
        (modules("Pooling", "Dense"), {}, "sentence_transformers.models.Dense"),
        (modules("Pooling", pooling_mode="median"), {}, "median"),
        ({"modules.json": {}}, {}, "modules.json must be"),
        ({}, {"position_embedding_type": "relative_key"}, "relative_key"),
        ({}, {"model_type": "modernbert"}, "bert or xlm-roberta or roberta, not modernbert"),
        ({}, {"intermediate_size": 51}, r"\[50, 24\].*\[51, 24\]"),
        ({}, {"num_hidden_layers": 3}, "lack encoder.layer.2"),
        ({}, {"vocab_size": 2**29, "hidden_size": 3 << 20}, "GB in float32"),
        ({}, {"architectures": ["BertForSequenceClassification"], "id2label": None}, "2 labels"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, files, config, problem):
    own = json.loads((save_encoder(tmp_path) / "config.json").read_text())
    write_files(tmp_path, files | {"config.json": own | config})
    with pytest.raises(ModelError, match=problem):
        load(tmp_path)


def test_each_kind_of_worker_says_what_runs_the_other_kind_of_model(tmp_path, tiny_model):
    with pytest.raises(ModelError, match="baton embed-worker"):
        load_engine(KvWorkerSettings(model=str(save_encoder(tmp_path))), lambda _: None)
    with pytest.raises(ModelError, match="baton decode-worker"):
        load(tiny_model)
    with pytest.raises(SettingsError, match="takes 40"):
        load(tmp_path, max_model_len=41)


def inputs(*lengths):
    return [EncoderInput(np.full(length, 5, np.uint32), length) for length in lengths]


def test_requests_share_steps_within_the_budget_and_a_small_one_goes_at_once():
    batcher, large, small = (
        Batcher(step_tokens=30),
        PendingInputs(inputs(*[10] * 9, 99)),
        PendingInputs(inputs(5)),
    )
    batcher.add(large)
    steps = [batcher.take()]
    batcher.add(small)
    while batcher:
        steps.append(batcher.take())
    assert {pending for pending, _ in steps[1]} == {large, small}
    assert sorted(i for step in steps for pending, i in step if pending is large) == [*range(10)]
    assert steps[-1] == [(large, 9)]
    assert all(sum(len(t.inputs[i].tokens) for t, i in step) <= 30 for step in steps[:-1])


async def test_a_cancelled_request_is_dropped_and_the_others_are_unchanged(tmp_path):
    engine = load(save_encoder(tmp_path)).engine
    async with in_background(engine.run()):
        alone = await engine.encode(inputs(3, 7))
        large = asyncio.create_task(engine.encode(inputs(*[40] * 50_000)))
        await until(lambda: engine.load().running)
        np.testing.assert_allclose(await engine.encode(inputs(3, 7)), alone, atol=1e-5)
        large.cancel()
        await engine.encode(inputs(3))
        load_now = engine.load()
    assert load_now.running == load_now.waiting == 0
    assert load_now.steps < 1000  # The large one alone would take 2,000.
