"""A browser, and real processes on the mock engine."""

import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from support import models
from support.console import ALONE, PAIRED, frontend
from support.processes import started, workers
from support.programs.browser import chromium, opened
from support.waiting import PATIENCE_S, wait_for

expect.set_options(timeout=30_000)

# As some real templates do, this one quotes what it refuses.
REFUSING = (
    "{% if messages[-1].content[0] == '!' %}{{ raise_exception(messages[-1].content) }}{% endif %}"
)
REASONING = "{% if messages[-1].content[0] == '?' %}<think>\n{% endif %}"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def cluster(browser, tiny_model, tmp_path_factory):  # No browser, no need to start it.
    folder = tmp_path_factory.mktemp("discovery")
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(REFUSING + models.TEMPLATE + REASONING)
    with ExitStack() as stack:
        collector = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        traces = f"http://127.0.0.1:{collector.getsockname()[1]}"

        def worker(role, name, *more):
            flags = "--model", tiny_model, "--served-model-name", name, "--discovery-dir", folder
            mock = "--engine", "mock", "--kv-transport", "tcp", "--kv-cache-tokens", 4096
            return stack.enter_context(started(f"{role}-worker", *flags, *mock, *more))

        pair = worker("prefill", PAIRED), worker("decode", PAIRED)
        worker("decode", ALONE, "--mock-speedup", 0.2)  # Slow enough to be interrupted.
        flags = "--disaggregation", "always", "--chat-template", template
        linked = "--trace-url", traces + "/trace/{trace_id}"
        traced = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": traces}
        process, url = stack.enter_context(frontend(folder, *flags, *linked, env=traced))
        http = stack.enter_context(httpx.Client(base_url=url, timeout=PATIENCE_S))
        wait_for(lambda: [each["state"] for each in workers(http)] == ["ready"] * 3)
        prefill, decode = (each.card(folder).id for each in pair)
        yield SimpleNamespace(
            url=url, http=http, pid=process.pid, traces=traces, prefill=prefill, decode=decode
        )


@pytest.fixture
def tab(browser, cluster):
    with opened(browser, cluster.url) as tab:
        tab.page.get_by_label("Model").select_option(PAIRED)
        yield tab
