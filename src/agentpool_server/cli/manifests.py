"""The commands that only read a manifest: `validate`, `schema` and `graph`."""

import os
import sys
from contextlib import redirect_stdout

from agentpool.errors import ManifestError
from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Name


def validate(config: Config) -> None:
    """Check a manifest, without a key.

    It imports none of your code and starts nothing.
    """
    manifest = loading.read_manifest(config, allow_unset=True)
    from agentpool.build.validation import startup_problems  # slow to import, so YAML errors come first

    problems = startup_problems(manifest)
    if any(problem.severity == "error" for problem in problems):
        raise ManifestError(problems)
    for warning in problems:
        console.print_note(str(warning))
    names = [*manifest.agents, *manifest.teams, *manifest.graphs]
    console.print_result(f"{config} is valid. It defines: {', '.join(names) or 'nothing'}.")


def schema() -> None:
    """Print the manifest's JSON Schema, for editors."""
    from agentpool.manifest import manifest_schema

    console.print_json(manifest_schema())


def graph(config: Config, name: Name) -> None:
    """Print a team's or a graph's steps as a Mermaid diagram.

    It also draws a LangChain or LangGraph agent.
    """
    manifest = loading.read_manifest(config, allow_unset=True)
    os.environ.update(manifest.environment)  # a Python agent may read its key as it is imported

    from agentpool.build.registry import draw_diagram

    with redirect_stdout(sys.stderr):
        console.print_result(draw_diagram(manifest, name).rstrip("\n"))
