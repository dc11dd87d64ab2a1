"""A provider and a proxy on loopback that write exactly the bytes that a test names, in the test's own event loop."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from tests.support.daemon import DEADLINE

STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
HANG_UP = object()


def framed(piece):
    return b"%x\r\n%b\r\n" % (len(piece), piece)


def streamed(pieces):
    return [STREAM, *map(framed, pieces), END]


@dataclass
class Server:
    port: int = 0
    connections: int = 0
    heads: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    replies: list = field(default_factory=list)
    """One list for each request: bytes to write, a number of loop turns to let pass, an event to await, or HANG_UP."""
    left: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a connection has ended."""
    latest: asyncio.StreamWriter | None = None

    def hang_up(self):
        """End the latest connection at once, before the event loop can notice."""
        with self.latest.get_extra_info("socket").dup() as sock:
            sock.shutdown(socket.SHUT_RDWR)


@asynccontextmanager
async def _serving(serve, tls):
    server, tasks = Server(), []

    async def handle(reader, writer):
        server.connections += 1
        server.latest = writer
        tasks.append(asyncio.current_task())
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await serve(server, reader, writer)
        finally:
            writer.transport.abort()
            server.left.set()

    async with asyncio.timeout(DEADLINE * 4), await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls) as listener:
        server.port = listener.sockets[0].getsockname()[1]
        try:
            yield server
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks)


def provider(tls=None):
    async def serve(server, reader, writer):
        while True:
            server.heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
            length = int(head.lower().partition("content-length:")[2].split()[0])
            server.bodies.append(json.loads(await reader.readexactly(length)))
            for step in server.replies.pop(0):
                if step is HANG_UP:
                    return
                if isinstance(step, bytes):
                    writer.write(step)
                    await writer.drain()
                elif isinstance(step, int):
                    for _ in range(step):
                        await asyncio.sleep(0)
                else:
                    await step.wait()

    return _serving(serve, tls)


def proxy(to, tls=None, refuse=False):
    """Whatever it is asked for, it connects to the provider `to`."""

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.transport.abort()

    async def serve(server, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        server.heads.append(head.decode())
        if refuse:
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            await reader.read()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", to.port)
        try:
            if head.startswith(b"CONNECT"):
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                far_writer.write(head)
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
        finally:
            far_writer.transport.abort()

    return _serving(serve, tls)
