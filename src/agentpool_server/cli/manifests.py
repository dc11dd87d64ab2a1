"""The commands that check or describe a manifest without serving it: `validate`, `doctor`, `schema` and `graph`."""

from __future__ import annotations

import logging
import os
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import asdict

import typer

from agentpool.errors import ManifestError
from agentpool.observability.logs import register_secrets
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Db, Json, Name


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
    names = list(manifest.node_configs)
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


def doctor(config: Config, db: Db = None, as_json: Json = False) -> None:
    """Check your code, models, MCP servers, database, knowledge bases and sandbox.

    It imports your code, sends each model one short request, and starts each MCP server. It neither creates nor
    migrates the database.
    """
    from agentpool.build.doctor import diagnose
    from agentpool.manifest import load_manifest
    from agentpool.pool import export_variables

    try:
        manifest, unset = load_manifest(config), ()
    except ManifestError as error:  # if only variables are missing, the rest can be checked
        manifest = load_manifest(config, allow_unset=True)
        unset = error.problems
    register_secrets(manifest.secrets)
    export_variables(manifest.environment)
    logging.getLogger("agentpool").setLevel(logging.ERROR)  # the results say what the warnings would
    with redirect_stdout(sys.stderr):
        results = process.run(diagnose(manifest, db, unset))
    failures = sum(result.status == "failed" for result in results)
    if as_json:
        console.print_json({"ok": not failures, "checks": [*map(asdict, results)]})
    else:
        for result in results:
            console.print_result(f"{result.status:8} {result.kind.replace('mcp_', 'MCP ')} {result.name}")
            console.print_result(textwrap.indent("\n".join(filter(None, [result.detail, result.advice])), " " * 9))
        console.print_result(f"\n{failures} of {len(results)} checks failed." if failures else "\nNo check failed.")
    if failures:
        raise typer.Exit(1)
