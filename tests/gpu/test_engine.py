"""The Triton back end under the real engine, chosen by the settings."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from baton.engine.models.architecture import read_architecture
from baton.kvtransfer.ucx import UcxTransport
from baton.runtime.errors import SettingsError, TransferError
from baton.runtime.model_files.locate import find_model
from baton.runtime.model_files.overrides import with_hf_overrides
from support.in_process import (
    generate,
    needs_ucx,
    random_prompt,
    request,
    running_engine,
    running_worker,
    send_request,
    undisturbed,
)
from support.models import save_model
from support.speculation import OFF

HAS_GPU = torch.cuda.is_available()
EXACT = {"engine": "builtin", "dtype": "float32", "kv_cache_tokens": 256}
TRITON, NATIVE = EXACT | {"kernels": "triton"}, EXACT | {"kernels": "native"}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    "transport", ["tcp", "auto"] if torch.version.cuda and HAS_GPU else ["tcp"]
)
async def test_it_generates_what_the_native_kernels_do_alone_and_disaggregated(
    tiny_model, tmp_path, transport
):
    sampled = request(random_prompt(40), 4, temperature=0.8, seed=3, repetition_penalty=1.2)
    biased = replace(request(random_prompt(40, seed=1), 4), logit_bias={7: 1.0}, num_logprobs=2)
    async with (
        running_worker(tiny_model, "decode", tmp_path, kv_transport=transport, **TRITON) as decode,
        running_worker(
            tiny_model, "prefill", tmp_path, kv_transport=transport, **TRITON
        ) as prefill,
    ):
        assert decode.card.kernels == "triton"
        alone, handed = (
            await generate(decode.engine, sampled),
            await send_request(decode.card, biased, prefill.card),
        )
    assert alone.tokens == await undisturbed(tiny_model, sampled, **NATIVE)
    assert handed.tokens == await undisturbed(tiny_model, biased, **NATIVE)
    assert handed.prompt.transferred_tokens == 32
    assert handed.prompt.transport == transport.replace("auto", "ucx")


@pytest.mark.usefixtures("device")
async def test_dummy_weights_are_the_same_as_on_a_cpu(tiny_model):
    wanted, dummy = request(random_prompt(10), 3), {"load_format": "dummy"}
    expected = await undisturbed(tiny_model, wanted, **NATIVE, **dummy)
    assert await undisturbed(tiny_model, wanted, **TRITON, **dummy) == expected


@pytest.mark.usefixtures("device")
async def test_forward_passes_take_their_tokens_from_the_device(tiny_model, monkeypatch):
    options = {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5}
    long, short = (request(random_prompt(14, n), 6, seed=n, **options) for n in range(2))
    expected = [await undisturbed(tiny_model, each, **NATIVE) for each in (long, short)]
    short, expected[1] = replace(short, stop_token_ids={expected[1][2]}), expected[1][:3]
    async with running_engine(tiny_model, **TRITON | OFF) as engine:
        model, num_fed = engine.step_thread.backend.model, []

        def begin(batch, real=model.begin):
            num_fed.append(len(batch.fed.rows) if batch.fed else 0)
            real(batch)

        monkeypatch.setattr(model, "begin", begin)
        answers = await asyncio.gather(generate(engine, long), generate(engine, short))
    assert [answer.tokens for answer in answers] == expected
    # Whether the prompts' step is followed depends on its time. The short reply wastes one row.
    assert num_fed[2:] == [2, 2, 1, 1]


@pytest.mark.parametrize("method", ["awq", "fp8"])
def test_quantized_dummy_weights_are_made_on_the_device_as_on_the_host(tiny_model, device, method):
    from baton.kernels.triton.loading import Loader

    config = {"quantization_config": {"quant_method": method}}
    files = with_hf_overrides(find_model(str(tiny_model), weights=False), config)
    matrix = read_architecture(files).dummy_program("bfloat16", keeps_fp8=True).matrices()[1]
    loader = Loader(device, torch.bfloat16)
    made, sent = (loader.matrix(each).planes for each in (matrix, replace(matrix, windows=None)))
    assert torch.equal(made.codes.view(torch.uint8), sent.codes.view(torch.uint8))
    assert torch.equal(made.scales, sent.scales)
    assert method == "fp8" or torch.equal(made.offsets, sent.offsets)


@needs_ucx
@pytest.mark.usefixtures("device")
async def test_a_failed_ucx_read_goes_over_tcp_with_a_warning(
    tiny_model, tmp_path, monkeypatch, caplog
):
    def refuse(*_):
        raise TransferError("the link is down")

    monkeypatch.setattr(UcxTransport, "_prepare", refuse)
    async with (
        running_worker(tiny_model, "decode", tmp_path, kv_transport="auto", **TRITON) as decode,
        running_worker(tiny_model, "prefill", tmp_path, kv_transport="auto", **TRITON) as prefill,
    ):
        handed = await send_request(decode.card, request(random_prompt(17), 1), prefill.card)
    assert (handed.prompt.transport, handed.prompt.transferred_tokens) == ("tcp", 16)
    assert [r.levelname for r in caplog.records if "the link is down" in r.message] == ["WARNING"]


@pytest.mark.slow
async def test_the_transformers_back_end_samples_on_the_device(tiny_model, device, monkeypatch):
    pytest.importorskip("transformers", minversion="5.27")
    from baton.engine.loading import on_transformers

    if device.type == "cpu":  # It then loads as on a GPU, but into the host's memory.
        cuda = Mock(mem_get_info=lambda _: (10**9, 10**9))
        cuda.memory_allocated = cuda.max_memory_allocated = lambda _: 0
        pretending = SimpleNamespace(**vars(torch) | {"cuda": cuda, "device": lambda *_: device})
        monkeypatch.setattr(on_transformers, "torch", pretending)
        monkeypatch.setattr(on_transformers, "gpus_for", lambda *_: range(1))
    wanted = request(random_prompt(40), 4, temperature=0.8, top_p=0.9, repetition_penalty=1.2)
    expected = await undisturbed(tiny_model, wanted, **NATIVE)
    assert await undisturbed(tiny_model, wanted, **EXACT, model_impl="transformers") == expected


@pytest.mark.slow
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_5", {"num_hidden_layers": 2, "linear_num_value_heads": 4}), ("gpt_oss", {})],
)
async def test_states_and_windows_are_handed_off(tiny_model, tmp_path, family, changes):
    save_model(model := tmp_path / "model", family, **changes)
    wanted, peers = request(random_prompt(36), 4), tmp_path / "peers"
    shared = EXACT | {"tokenizer": str(tiny_model)}
    async with (
        running_worker(model, "decode", peers, **shared, kernels="triton") as decode,
        running_worker(model, "prefill", peers, **shared, kernels="triton") as prefill,
    ):
        handed = await send_request(decode.card, wanted, prefill.card)
    assert handed.tokens == await undisturbed(model, wanted, **shared, kernels="native")
    assert handed.prompt.transferred_tokens == 32


@pytest.mark.slow
async def test_two_ranks_generate_what_one_does(tiny_model, device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("this needs two cards")
    wanted = request(random_prompt(20), 3)
    split = await undisturbed(tiny_model, wanted, pipeline_parallel_size=2, **TRITON)
    assert split == await undisturbed(tiny_model, wanted, **NATIVE)


@pytest.mark.usefixtures("device")
async def test_its_blocks_never_pass_for_those_of_the_native_kernels(tiny_model):
    """Their keys are in another order, so neither a peer nor a disk tier may supply them."""
    async with (
        running_engine(tiny_model, **TRITON) as ours,
        running_engine(tiny_model, **NATIVE) as native,
    ):
        assert ours.card.fingerprint.digest() != native.card.fingerprint.digest()
        assert ours.card.version("") == native.card.version("")


async def test_on_a_cpu_it_is_refused_outside_the_interpreter(tiny_model, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(SettingsError, match="--kernels triton needs a GPU"):
        async with running_engine(tiny_model, device="cpu", **TRITON):
            pass
