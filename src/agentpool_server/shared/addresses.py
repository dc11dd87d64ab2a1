"""How to connect a client: the addresses and examples that `agentpool serve` prints and Studio shows."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from agentpool.service import PoolService


class ClientAddress(NamedTuple):
    """Connection instructions that `agentpool serve` prints for one kind of client."""

    client: str
    where: str
    example: str
    """One line to paste into that client."""


def example_node(service: PoolService) -> str:
    """Return a node name to use in printed examples."""
    return service.manifest.default_agent or next(iter(service.nodes_for(service.local_caller)), "NAME")


def curl_command(url: str, body: object) -> str:
    return f"curl {shlex.quote(url)} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"


def use_chat_call(url: str, *, needs_key: bool = False) -> str:
    """The JavaScript that connects the Vercel AI SDK to an agent."""
    headers = ", headers: { Authorization: `Bearer ${token}` }" * needs_key
    return f"useChat({{ transport: new DefaultChatTransport({{ api: {json.dumps(url)}{headers} }}) }})"


def program_path() -> str:
    """Where the `agentpool` command is, for the settings of editors, which may not have the shell's PATH."""
    return shutil.which("agentpool", path=sysconfig.get_path("scripts")) or str(Path(sys.argv[0]).absolute())
