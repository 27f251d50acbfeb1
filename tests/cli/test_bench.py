import json
import signal
import subprocess

import pytest

from baton.cli.bench_flags import parse_bench
from baton.cli.main import Parser
from baton.runtime.errors import SettingsError
from support.processes import BATON, refusal, serving, started
from support.programs.servers import free_ports
from support.waiting import wait_for


@pytest.fixture(scope="module")
def http(tiny_model):
    flags = "--engine=mock", "--prefill=0", "--mock-speedup=20", "--served-model-name=tiny"
    with serving(tiny_model, *flags) as (_, http):
        yield http


def bench(http, *arguments):
    url = f"127.0.0.1:{http.base_url.port}/v1/"
    command = [BATON, "bench", "--url", url, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_batons_own_key_goes_before_openais(monkeypatch):
    for variable in "OPENAI_API_KEY", "BATON_API_KEY":
        monkeypatch.setenv(variable, variable.lower())
        assert parse_bench(Parser("baton bench"), []).api_key == variable.lower()


def test_shared_prefixes_are_exact_and_found_in_the_cache(http):
    flags = "--workload=shared-prefix --prefixes=2 --input-length=128 --prefix-length=64 --seed=1"
    pace = "--requests=8 --concurrency=1 --output-length=5 --json"
    figures = json.loads(bench(http, *flags.split(), *pace.split()))
    assert (figures["model"], figures["succeeded"], figures["failed"]) == ("tiny", 8, 0)
    assert set(figures["prompt_tokens"].values()) == {128}
    assert figures["output_tokens_per_s"] == pytest.approx(40 / figures["duration_s"])
    assert figures["hit_rate"] == 6 * 64 / (8 * 128)
    assert [idle["prompt_tokens"] for idle in figures["targets"]["idle"]] == [128]


def test_a_tokenizer_makes_text_of_an_exact_length(http, tiny_model):
    flags = "--input-length=50 --output-length=2 --requests=5 --rate=100 --seed=2 --json"
    figures = json.loads(bench(http, *flags.split(), "--tokenizer", tiny_model))
    assert set(figures["prompt_tokens"].values()) == {51}  # With the server's BOS.


def test_chats_grow_turn_by_turn_and_are_plotted(http, tmp_path):
    flags = "--chat --workload=multi-turn --turns=3 --requests=7 --input-length=8 --seed=3"
    output = bench(http, *flags.split(), "--output-length=4", "--plot", tmp_path / "a.svg")
    assert "7 succeeded, 0 failed" in output
    assert "0 of 7 failed" in (tmp_path / "a.svg").read_text()


def test_requests_of_a_trace_that_do_not_fit_are_counted(http, tmp_path):
    lines = [
        {"timestamp": n, "input_length": length, "output_length": 2, "hash_ids": [n] * blocks}
        for n, (length, blocks) in enumerate([(100, 0), (1500, 3), (600, 2), (2000, 4)])
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--ttft-ms=1e6 --itl-ms=1e6 --seed=4 --json"
    figures = json.loads(bench(http, "--trace", tmp_path / "t.jsonl", *flags.split()))
    assert (figures["requests"], figures["good"], figures["prompt_tokens"]["mean"]) == (4, 2, 350)
    assert [(f["cause"][:8], f["count"]) for f in figures["failures"]] == [("HTTP 400", 2)]


def test_ctrl_c_prints_what_was_measured(http):
    def has_begun():
        latest = http.get("/admin/requests", params={"limit": 10}).json()["requests"]
        return sum(record["tokens"]["prompt"] == 13 for record in latest) >= 3

    flags = "--input-length=13 --concurrency=1 --requests=9999 --ttft-ms=1 --itl-ms=1 --json"
    with started("bench", "--url", http.base_url, "--seed=5", *flags.split()) as process:
        wait_for(has_begun)
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(60) == 130
        figures = json.loads(process.log)
    assert figures["succeeded"] >= 2
    assert figures["succeeded"] + figures["unfinished"] == 9999


def test_a_wrong_url_model_or_file_is_one_line(http, tmp_path):
    (port,) = free_ports(1)
    line = refusal("bench", "--url", f"me:hunter2@127.0.0.1:{port}")
    assert f"no server answers at http://127.0.0.1:{port} (cannot connect" in line
    url = "--url", http.base_url
    assert "control character" in refusal("bench", *url, "--api-key=a\rb")
    assert refusal("bench", *url, "--model=huge").endswith("has no model huge; it serves tiny")
    (tmp_path / "t.jsonl").write_text('\n{"timestamp": 0}')
    assert "line 2: input_length" in refusal("bench", *url, "--trace", tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate=1 --concurrency=1", "not allowed with"),
        ("--rate=nan", "not a number"),
        ("--turns=2", "--turns is for --workload multi-turn"),
        ("--workload=trace", "needs --trace"),
        ("--trace=a --speedup=2 --rate=1", "--speedup is for"),
        ("--workload=shared-prefix --prefix-length=300", "--input-length is 256"),
        ("--extra-body=[]", "JSON object"),
        ("--plot=a.txt", "must end in"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(SettingsError, match=message):
        parse_bench(Parser("baton bench"), flags.split(" "))
