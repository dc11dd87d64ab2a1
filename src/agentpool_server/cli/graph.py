"""`agentpool graph`"""

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Name


def graph(config: Config, name: Name) -> None:
    """Print a team or graph as a Mermaid diagram."""
    manifest = loading.read_manifest(config, allow_unset=True)

    from agentpool.nodes.diagram import diagram_of

    console.say(diagram_of(manifest, name).rstrip("\n"))
