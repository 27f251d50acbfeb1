"""What the launch lines of vLLM and Dynamo come to. Nothing is started here."""

import os
import re
import shlex
from collections import Counter
from operator import attrgetter

import pytest

from baton.cli.flags import parse_command, parse_service
from baton.cli.main import Parser
from baton.cli.run.command import _add_arguments
from baton.launch import dynamo, page
from baton.launch.table import DYNAMO, FLAGS, SHORT_FLAGS, VLLM
from baton.launch.translate import find_arity, translate_keywords
from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import RunSettings
from baton.runtime.settings.options import OPTIONS
from baton.runtime.settings.sources import settings_from_keywords
from support.pages import PAGES, ROOT

LINES = (ROOT / "tests/support/inputs/launch_lines.txt").read_text().splitlines()
PROGRAMS = {
    "dynamo.frontend": dynamo.frontend_line,
    "dynamo.vllm": dynamo.worker_line,
    "dynamo-run": dynamo.run_line,
}


@pytest.fixture(autouse=True)
def environ(monkeypatch, tmp_path):
    """Flags set variables, and `out=` looks for programs."""
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "HOME": str(tmp_path)})
    return os.environ


def launch(line):
    """Returns the command, its settings, and the notice of ignored flags."""
    program, *words = shlex.split(line)
    command, *words = PROGRAMS[program](words, os.environ) if program in PROGRAMS else words
    parser = Parser(f"baton {command}")
    if command != "run":
        return command, *parse_service(parser, words)
    _add_arguments(parser)
    settings, args = parse_command(parser, words, RunSettings)
    return command, settings, args.notice


def serve(flags):
    return launch(f"vllm serve {flags}")[1]


@pytest.mark.parametrize("line", [each for each in LINES if each[0] != "#"], ids=lambda x: x[:60])
def test_a_line_from_the_field_is_taken_or_told_why_not(line):
    line, _, problem = line.partition(" => ")
    if problem:
        with pytest.raises(SettingsError, match=re.escape(problem)):
            launch(line)
    elif line.startswith("vllm"):
        assert launch(line)[1].model == line.split()[2]
    else:
        command, settings, _ = launch(line)
        assert (settings.model is None) == (command == "frontend")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "m -tp 3 -pp=2",
            {"tensor_parallel_size": 3, "pipeline_parallel_size": 2, "num_prefill": 0},
        ),
        ("m --tensor-parallel 2 --worker-use-ray", {"tensor_parallel_size": 2, "num_prefill": 0}),
        ("m --quantization moe_wna16", {"quantization": "none"}),
        ("m --quantization None", {"quantization": "none"}),
        ("m -tp 2 --prefill 1", {"num_prefill": 1}),
        ("m -dp 4", {"decode": 4, "prefill": 0}),
        ("m -dp 1 --nnodes 1", {"decode": 1, "prefill": 1}),
        ("m --max_model_len 32k", {"max_model_len": 32_000}),
        ("m --max-model-len=32K", {"max_model_len": 32_768}),
        ("m --max-num-batched-tokens 8.2k", {"max_num_batched_tokens": 8200}),
        ("m --max-model-len -1", {"max_model_len": None}),
        ("m --max-model-len auto", {"max_model_len": None}),
        ("m --dtype half -q awq_marlin", {"dtype": "float16", "quantization": "awq"}),
        ("m --served-model-name a b_c", {"served_model_name": ("a", "b_c"), "model": "m"}),
        ("--served-model-name a b m", {"served_model_name": ("a", "b"), "model": "m"}),
        ("--api-key a b --model m", {"api_key": ("a", "b"), "model": "m"}),
        ("--trust-remote-code m", {"model": "m"}),
        ("--cudagraph-capture-sizes 1 2 -O3 m", {"model": "m"}),
        ("m --no-enable-lora --cpu-offload-gb 0 --seed 7", {"seed": 7}),
        ("m --num-gpu-blocks-override 10 --block-size 32", {"kv_cache_tokens": 320}),
        ("m --kv-offloading-size 0.5", {"host_cache_size": 2**29}),
        ("m --task embed --log-level INFO", {"runner": "pooling", "log_level": "info"}),
        ("m --revision v2 --tokenizer-revision v2", {"revision": "v2"}),
        (
            """m --hf-overrides.a.b_c 1 --hf-overrides.a.d+ x,y --rope-theta 5""",
            {"hf_overrides": {"a": {"b_c": 1, "d": ["x", "y"]}, "rope_theta": 5}},
        ),
        (
            """m -sc '{"method": "ngram", "prompt_lookup_max": 4}' --spec-tokens 5""",
            {"speculative_config.method": "ngram", "speculative_config.num_speculative_tokens": 5},
        ),
    ],
)
def test_vllms_spellings_have_vllms_meanings(flags, expected):
    settings = serve(flags)
    assert {key: attrgetter(key)(settings) for key in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "vllm serve m --ssl-cert-reqs 2",
            "--ssl-cert-reqs 2 is not supported. Do this in a proxy",
        ),
        ("vllm serve m --uds /a", "--uds is not supported"),
        ("vllm serve m --config-format x", "--config-format x is not supported"),
        ("vllm serve m --tokenizer-revision v2", "give its folder as --tokenizer"),
        ("vllm serve m --max-model-len 1.5K", "--max-model-len is '1.5K'"),
        ("vllm serve m --port", "--port needs a value"),
        ("vllm serve m --tool-call-parser", "--tool-call-parser needs a value"),
        ("vllm serve m --enable-prefix-cashing", "unrecognized arguments"),
        ("vllm serve m --task classify", "does nothing else"),
        ("vllm serve m --rope-scaling yarn", "--rope-scaling cannot be yarn"),
        ("vllm serve m --kv-transfer-config.kv_connector LMCacheConnectorV1", "--host-cache-size"),
        ("vllm serve m --structured-outputs-config.disable_any_whitespace true", "has no disable"),
        ("vllm serve m --override-generation-config.num_beams 4", "num_beams"),
        ("vllm serve m --nnodes 2", "is for `baton prefill-worker` or `baton decode-worker`"),
        ("vllm serve m --engine vllm --decode 2", "say which in --engine-command"),
        ("vllm serve m --engine vllm --engine-url http://a -O3", "set it on the server"),
        ("vllm serve m --engine vllm --enable-lora", "--enable-lora is not supported"),
        ("baton decode-worker --model m --api-key a", "--api-key is for `baton serve` or"),
        ("baton decode-worker --model m --disaggregation-mode prefill", "`baton prefill-worker`"),
        ("dynamo.vllm --model m --disaggregation-mode encode", "give agg, pd, decode, prefill"),
        ("dynamo.vllm --model m --headless", "--node-rank above 0"),
        ("dynamo.frontend --namespace mine", "its own discovery"),
        ("dynamo.frontend --tls-client-ca-cert-path ca.pem", "is not supported"),
        ("dynamo-run in=grpc m", "give text, http"),
    ],
)
def test_what_baton_would_not_honour_is_refused(line, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        launch(line)


def test_only_flags_without_effect_are_named():
    notice = launch("vllm serve m --swap-space 4 --trust-remote-code -ep")[2]
    assert notice == "these have no effect in Baton: --swap-space, --enable-expert-parallel"


def test_some_flags_set_variables(environ):
    serve("m --download-dir /models --hf-token t --otlp-traces-endpoint grpc://localhost:4317")
    assert environ.items() >= {
        ("HF_HUB_CACHE", "/models"),
        ("HF_TOKEN", "t"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://localhost:4317"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc"),
    }


def test_the_command_line_replaces_what_a_yaml_file_says(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text(
        "model: other\nport: 9\napi_key: [old, older]\ntrust-remote-code: true\n"
        "enable-prefix-caching: false\nspeculative-config:\n  method: mtp\n"
    )
    settings = serve(f"m --config {file} --api-key new")
    assert (settings.model, settings.http_port, settings.api_key) == ("m", 9, ("new",))
    assert (settings.enable_prefix_caching, settings.speculative_config.method) == (False, "mtp")
    assert serve(f"--config {file}").api_key == ("old", "older")


def test_a_key_is_not_taken_for_the_model_nor_a_model_for_a_key(tmp_path, environ):
    environ["BATON_MODEL"] = "m"
    (file := tmp_path / "vllm.yaml").write_text("api-key: [old, older]")
    for command in "serve", "frontend":
        settings = launch(f"baton {command} --config {file}")[1]
        assert (settings.model, settings.api_key) == ("m", ("old", "older"))
    with pytest.raises(SettingsError, match="unrecognized arguments: org/model"):
        launch("baton frontend --api-key secret org/model")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot: 1", "unknown flag prot"),
        ("api-key:", "a key must not be empty"),
        ("api-key: []", "a key must not be empty"),
        ("port: false", "--http-port is 'False'"),
        ("- port", "must hold flags"),
        ("a: 1\napi-key: 'hunter2", "line 2, is not valid YAML"),
    ],
)
def test_a_wrong_yaml_file_is_refused(tmp_path, text, message):
    (file := tmp_path / "vllm.yml").write_text(text)
    with pytest.raises(SettingsError, match=message) as error:
        serve(f"m --config {file}")
    assert "hunter2" not in str(error.value)


def test_a_vllm_that_baton_starts_gets_the_engines_flags_and_none_of_the_apis(environ):
    environ["BATON_ENGINE"] = "vllm"
    settings = serve(
        "m -tp 2 --kv-cache-dtype fp8 --max-num-seqs 9 --cpu-offload-gb 4 --trust-remote-code "
        "--api-key secret --port 9 --reasoning-parser qwen3 -cc.mode 3"
    )
    assert settings.engine_command == (
        "vllm serve {model} --tensor-parallel-size 2 --kv-cache-dtype fp8 --max-num-seqs 9 "
        """--cpu-offload-gb 4 --trust-remote-code --compilation-config '{"mode": 3}'"""
    )
    assert (settings.tensor_parallel_size, settings.max_num_seqs, settings.http_port) == (1, 9, 9)


def test_dynamos_frontend_flags_and_variables_are_mapped(environ):
    environ |= {"DYN_HTTP_PORT": "9", "DYN_TLS_CERT_PATH": "/c.pem", "ETCD_ENDPOINTS": "a:1"}
    environ |= {"DYN_MIGRATION_LIMIT": "7", "DYN_HTTP_HOST": "::1", "DYN_ENABLE_RL": "false"}
    _, settings, _ = launch(
        "dynamo.frontend --migration-limit 1 --no-router-kv-events --tokenizer fastokens "
        "--router-kv-overlap-score-weight 3 --router-mode power-of-two"
    )
    assert (settings.host, settings.http_port, str(settings.ssl_certfile)) == ("::1", 9, "/c.pem")
    assert (settings.max_attempts, settings.tokenizer, settings.chosen_backend) == (2, None, "etcd")
    assert (settings.router.mode, settings.router.kv_overlap_score_weight) == ("least-loaded", 3)
    assert not settings.kv_events_config.enable_kv_cache_events
    assert launch("dynamo.vllm --model m")[1].host == "127.0.0.1"  # It skips the frontend's.
    environ["DYN_TCP_TLS_CERT_PATH"] = "/c.pem"
    with pytest.raises(SettingsError, match="which a DYN_ variable sets, is not supported"):
        launch("dynamo.frontend")


@pytest.mark.parametrize(
    ("line", "command", "engine"),
    [
        ("dynamo.vllm --model m", "decode-worker", "builtin"),
        ("dynamo.vllm --model m --disaggregation_mode=prefill", "prefill-worker", "builtin"),
        ("dynamo.vllm --model m --is-prefill-worker --engine vllm", "prefill-worker", "vllm"),
        ("dynamo.vllm --model m --embedding-worker --runner pooling", "embed-worker", None),
        ("dynamo-run in=http out=dyn", "frontend", None),
        ("dynamo-run in=http out=mocker m", "serve", "mock"),
        ("dynamo-run in=dyn://a.b.c m", "decode-worker", "builtin"),
        ("dynamo-run out=vllm m", "run", "builtin"),
        ("dynamo-run out=llamacpp m", "run", "llamacpp"),
        ("dynamo-run m -p out=mocker", "run", "builtin"),
    ],
)
def test_dynamos_programs_choose_a_command_and_an_engine(tmp_path, line, command, engine):
    (tmp_path / "llama-server").touch(0o700)
    chosen, settings, _ = launch(line)
    assert (chosen, getattr(settings, "engine", None)) == (command, engine)


def test_llm_takes_vllms_keywords_with_their_defaults():
    keywords = {"model": "m", "runner": "auto", "convert": "auto", "tokenizer_mode": "auto"}
    keywords |= {"skip_tokenizer_init": False, "trust_remote_code": True, "cpu_offload_gb": 0}
    keywords |= {"allowed_local_media_path": "", "hf_token": None, "enable_lora": False}
    keywords |= {
        "dtype": "half",
        "spec_model": "d",
        "spec_tokens": 2,
        "compilation_config": {"a": 1},
    }
    own, translation = translate_keywords(keywords)
    settings = settings_from_keywords(own)
    assert (settings.dtype, settings.speculative_config.model) == ("float16", "d")
    assert translation.ignored == ["compilation_config"]
    with pytest.raises(SettingsError, match="enable_lora is not supported"):
        translate_keywords({"enable_lora": True})


def test_no_flag_has_two_meanings():
    names = Counter(entry.name for rule in (*VLLM, *DYNAMO) for entry in rule.entries())
    assert [name for name, count in names.items() if count > 1] == []
    own = [flag[2:] for option in OPTIONS.values() for flag in option.flags]
    assert list(filter(FLAGS.find, own)) == []
    assert all(map(find_arity, SHORT_FLAGS.values()))


def test_the_page_is_current():
    assert PAGES[page.PAGE] == page.render(PAGES[page.PAGE]), "run `make settings-page`"
