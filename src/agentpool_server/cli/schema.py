"""`agentpool schema`"""

from agentpool_server.cli import console


def schema() -> None:
    """Print the manifest's JSON Schema, for editors."""
    from agentpool.manifest import manifest_schema

    console.say_json(manifest_schema())
