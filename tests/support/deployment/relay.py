"""A published port: `relay.py SOCKET_FILE HOST PORT` passes each connection on."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def serve(socket_file, host, port):
    async def relay(reader, writer):
        with closing(writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await (await asyncio.start_unix_server(relay, socket_file)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
