"""`agentpool validate`"""

from agentpool.errors import ManifestError
from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config


def validate(config: Config) -> None:
    """Check a manifest, without a key.

    It imports none of your code and starts nothing.
    """
    manifest = loading.read_manifest(config, allow_unset=True)
    from agentpool.nodes.validation import startup_problems  # slow to import, so not before the YAML is right

    problems = startup_problems(manifest)
    if any(problem.severity == "error" for problem in problems):
        raise ManifestError(problems)
    for warning in problems:
        console.note(str(warning))
    names = [*manifest.agents, *manifest.teams, *manifest.graphs]
    console.say(f"{config} is valid. It defines: {', '.join(names) or 'nothing'}.")
