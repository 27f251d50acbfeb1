import asyncio
import json

import pytest

from support.in_process import complete, running_cluster

HEAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\n"
    b"Upgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\nContent-Type: application/json\r\n"
)
BODY = b'{"prompt": "a", "max_tokens": 8, "temperature": 0, "ignore_eos": true}'


@pytest.mark.parametrize("is_split", [False, True])
async def test_an_offer_of_http2_is_ignored_and_its_body_is_read(tiny_model, tmp_path, is_split):
    async with running_cluster(tiny_model, tmp_path, "decode") as (http, _):
        right = (await complete(http, "a"))[0]["choices"]
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        for _ in range(2):
            writer.write(HEAD + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY * (not is_split))
            if is_split:
                await http.get("/live")  # By its answer, the head has been read.
                writer.write(BODY)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200")
            length = int(head.partition(b"content-length: ")[2].split()[0])
            assert json.loads(await reader.readexactly(length))["choices"] == right
        writer.close()
