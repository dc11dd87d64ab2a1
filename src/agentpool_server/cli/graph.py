"""`agentpool graph`"""

import os
import sys
from contextlib import redirect_stdout

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Name


def graph(config: Config, name: Name) -> None:
    """Print a team's or a graph's steps as a Mermaid diagram.

    It also draws a LangChain or LangGraph agent.
    """
    manifest = loading.read_manifest(config, allow_unset=True)
    os.environ.update(manifest.environment)  # a Python agent may read its key as it is imported

    from agentpool.nodes.diagram import diagram_of

    with redirect_stdout(sys.stderr):
        console.say(diagram_of(manifest, name).rstrip("\n"))
