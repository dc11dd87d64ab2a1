"""`agentpool validate`"""

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config


def validate(config: Config) -> None:
    """Check a manifest, without a key.

    It imports none of your code and starts nothing.
    """
    manifest = loading.read_manifest(config, allow_unset=True)
    names = [*manifest.agents, *manifest.teams, *manifest.graphs]
    console.say(f"{config} is valid. It defines: {', '.join(names) or 'nothing'}.")
