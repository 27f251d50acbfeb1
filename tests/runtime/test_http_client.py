"""The commands' HTTP client: keys, proxies, redirects and other servers' error bodies."""

import asyncio
import os
from contextlib import asynccontextmanager

import aiohttp
import pytest
from yarl import URL

from baton.runtime.errors import SettingsError
from baton.runtime.http_client import HttpClient, describe_failure, error_message, public_url

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"


@pytest.fixture(autouse=True)
def without_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@asynccontextmanager
async def recording(reply=OK):
    """A server on loopback. Yields its address, and the head of each request that it gets."""
    heads = []

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def get(url, api_key=None, path="/a"):
    async with HttpClient(URL(url), api_key) as http:
        return await http.fetch("GET", path)


async def test_a_password_in_the_url_is_sent_in_place_of_the_key():
    async with recording() as (address, heads):
        await get(f"http://{address}", "clé")
        await get(f"http://Aladdin:open%20sesame@{address}", "clé")
    assert "Authorization: Bearer clé\r\n" in heads[0]
    assert "Authorization: Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==\r\n" in heads[1]  # RFC 7617's.


def test_a_key_with_a_line_break_is_refused_without_being_shown():
    with pytest.raises(SettingsError, match="control character") as raised:
        HttpClient(URL("http://127.0.0.1"), "hunter2\n")
    assert "hunter2" not in str(raised.value)


async def test_a_path_is_sent_as_given_and_a_redirect_is_not_followed():
    async with recording(b"HTTP/1.1 307 Moved\r\nlocation: /b\r\n\r\n") as (address, heads):
        response = await get(f"http://{address}/base", path="/%2E%2E%2Fa")
    assert (response.status, [head.split()[1] for head in heads]) == (307, ["/base/%2E%2E%2Fa"])


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
async def test_a_proxy_is_used_except_for_loopback(monkeypatch, variable):
    async with recording() as (proxy, proxied), recording() as (address, _):
        monkeypatch.setenv(variable, proxy)
        await get("http://llm.invalid")
        await get(f"http://{address}")
    assert [head.split()[1] for head in proxied] == ["http://llm.invalid/a"]


async def test_a_tunnel_keeps_the_key_from_the_proxy_and_its_password_from_the_error(monkeypatch):
    async with recording(b"HTTP/1.1 403 Forbidden\r\n\r\n") as (proxy, heads):
        monkeypatch.setenv("https_proxy", f"http://me:hunter2@{proxy}")
        with pytest.raises(aiohttp.ClientError) as raised:
            await get("https://llm.invalid", "secret-key")
    assert "Proxy-Authorization: Basic bWU6aHVudGVyMg==" in heads[0]
    assert "secret-key" not in heads[0]
    assert describe_failure(raised.value) == "Forbidden"


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("http://me:hunter2@127.0.0.1:8000", "http://127.0.0.1:8000"),
        ("https://LLM.example:443/base", "https://llm.example/base"),
        ("http://[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_a_public_url_has_the_form_that_batch_results_store(url, stored):
    assert public_url(URL(url)) == stored


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"error": {"message": "too\\n long", "code": 400}}', "too long"),
        (b'{"error": "too long"}', "too long"),
        (b'{"object": "error", "message": "too long"}', "too long"),
        (b'{"detail": "Not Found"}', "Not Found"),
        (b"<html>Bad Gateway</html>", ""),
        (b"\xff", ""),
    ],
)
def test_the_message_is_found_in_each_servers_error_body(body, message):
    assert error_message(body) == message
