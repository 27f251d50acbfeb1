"""The manual's Python and curl examples, run as they stand against the real models."""

import json
import re
import subprocess

import pytest

from support.pages import PAGES, blocks, command_lines
from support.processes import serving, workers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ENCODERS = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
# Those two libraries would double the size of the tests' environment. The last is Baton's source.
NOT_RUN = "langchain", "litellm", "def qwen3"
PROGRAMS = [
    pytest.param(code, id=page)
    for page in PAGES
    for code in blocks(page, "python")
    if not any(word in code for word in NOT_RUN)
]
CALLS = [pytest.param(each, id=page) for page in PAGES for each in command_lines(page, "curl")]


@pytest.fixture(scope="module")
def localize():
    """Makes an example speak of the cluster under test."""
    with serving("--prefill=0", *(f"--embedding-model={name}" for name in ENCODERS)) as (_, http):
        decode = next(each["id"] for each in workers(http) if each["role"] == "decode")
        address = http.base_url.netloc.decode()
        yield lambda text: text.replace("127.0.0.1:8000", address).replace("WORKER_ID", decode)


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_prints_an_answer(localize, code, capsys):
    exec(localize(code), {"__name__": "example"})
    assert re.search(r"\w", capsys.readouterr().out)


@pytest.mark.parametrize("arguments", CALLS)
def test_a_call_succeeds(localize, arguments, tmp_path):
    output = subprocess.check_output(["curl", "-sSf", *map(localize, arguments)], cwd=tmp_path)
    assert json.loads(output or next(tmp_path.iterdir()).read_bytes())
