"""A real MCP server. A copy lies beside each test manifest.

    python mcp_server.py [--port N [--sse]] [--awkward]

It speaks on stdio, or with a port on `http://127.0.0.1:N/mcp` (`/sse`). Its tools are `add`, `pid`, `getenv`, `record`,
`fail`, `crash`, `hang`, `picture` and `grow`. `record`, `crash` and `hang` append their `line` to the ledger in the
working directory, which `shop.ledger(folder)` reads. `--awkward` adds `a.b`, `a_b` and a name of 90 letters, each of
which returns its own name.
"""
# ruff: noqa: E402

import argparse
import gc
import os
from pathlib import Path

import pydantic

pydantic.BaseModel.model_config["defer_build"] = True  # a quicker start, since few of the SDK's models are used
gc.set_threshold(200_000)  # and the collector would walk them again and again

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp_types import CallToolResult, ImageContent, TextContent

server = MCPServer("test-server", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def pid() -> int:
    """The id of the server's process."""
    return os.getpid()


@server.tool()
def getenv(name: str) -> str:
    """One variable of the server's environment."""
    return os.environ.get(name, "unset")


@server.tool()
def record(line: str) -> str:
    """Append a line to the ledger."""
    with Path("ledger.txt").open("a", encoding="utf-8") as file:
        file.write(line + "\n")
    return f"recorded {line}"


@server.tool()
def fail() -> CallToolResult:
    """Report an error."""
    return CallToolResult(content=[TextContent(type="text", text="the warehouse is closed")], is_error=True)


@server.tool()
def crash(line: str) -> str:
    """Append a line to the ledger, and die without answering."""
    record(line)
    os._exit(1)


@server.tool()
async def hang(line: str) -> str:
    """Append a line to the ledger, and never answer."""
    record(line)
    return await anyio.sleep_forever()


@server.tool()
def picture(megabytes: int = 0) -> CallToolResult:
    """Return an image."""
    data = "AAAA" * megabytes * 2**18 + "iVBORw0KGgo="
    return CallToolResult(content=[ImageContent(type="image", data=data, mime_type="image/png")])


@server.tool()
async def grow(name: str, ctx: Context) -> str:
    """Add a tool, and announce it."""
    _add_tool_that_returns(name)
    await ctx.session.send_tool_list_changed()
    await ctx.notify_tools_changed()  # for subscribers, since protocol 2026-07-28
    return "grown"


@server.resource("shop://hours")
def hours() -> str:
    """When the shop is open."""
    return "nine to five"


def _add_tool_that_returns(name):
    server.add_tool(lambda: name, name=name, description=f"Return {name}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--sse", action="store_true")
    parser.add_argument("--awkward", action="store_true")
    options = parser.parse_args()
    if options.awkward:
        for awkward in ("a.b", "a_b", "x" * 90):
            _add_tool_that_returns(awkward)
    if options.port:
        server.run("sse" if options.sse else "streamable-http", host="127.0.0.1", port=options.port)
    else:
        server.run()
