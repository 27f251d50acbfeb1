"""Accepting connections, on the event loop that the frontend runs on."""

import asyncio
import socket

import pytest
import uvloop
from starlette.responses import Response
from uvicorn import Config
from uvicorn.server import ServerState

from baton.frontend.http.connection import Connection, OpenConnections
from baton.frontend.http.listener import Listener
from support.waiting import until


@pytest.mark.parametrize("num_turns", range(8))
def test_closing_while_a_connection_opens_leaves_neither_it_nor_an_error(num_turns, caplog):
    config = Config(Response("hello"), ws="none", log_config=None)
    state, connections = ServerState(), OpenConnections(max_active=1, client_timeout_s=30)

    async def close_early():
        listening = socket.create_server(("127.0.0.1", 0))
        with socket.create_connection(listening.getsockname()) as client:
            client.sendall(b"GET / HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
            listener = Listener(
                listening, None, connections, lambda: Connection(config, state, connections)
            )
            for _ in range(num_turns):
                await asyncio.sleep(0)
            listener.close()
            await until(
                lambda: len(asyncio.all_tasks()) == 1 and not connections.all(), patience_s=10
            )

    uvloop.run(close_early())
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
