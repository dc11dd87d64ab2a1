"""Tries everything that a manifest depends on, and says what to do about each failure.

The checks are independent and run side by side. None starts a pool or writes to the database.
"""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic_ai import ModelRequest, ToolDefinition
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.build.validation import has_unset_variable, import_paths, provider_models, sandboxes, startup_problems
from agentpool.environment.folders import server_files
from agentpool.environment.sandbox import sandbox_problem
from agentpool.errors import AgentPoolError, ManifestError, ManifestProblem
from agentpool.knowledge.embedders import build_embedder
from agentpool.knowledge.files import DocumentFolders
from agentpool.manifest import (
    AcpAgentConfig,
    AgentConfig,
    Manifest,
    McpServerConfig,
    ProviderModelConfig,
    StdioMcpServerConfig,
    redact,
)
from agentpool.manifest.imports import ImportFailed, import_object
from agentpool.manifest.knowledge import EmbedderConfig, KnowledgeBaseConfig
from agentpool.models import ModelSetupError, describe_failure
from agentpool.models.providers import provider_model
from agentpool.nodes.agent_folders import load_agent_folder
from agentpool.store import schema
from agentpool.store.location import database_for
from agentpool.tools.mcp_connection import McpConnection

TIMEOUT = 60
"""Seconds for each check."""
MAX_TOKENS = 16
FILES_SHOWN = 3

Status = Literal["ok", "warning", "failed"]
CheckKind = Literal[
    "manifest", "code", "model", "embedder", "mcp_server", "program", "database", "knowledge", "sandbox"
]

_MODEL_ADVICE = {
    "model_unavailable": "Check its `base_url`, that its server is running, and this machine's network and proxy.",
    "model_rate_limited": "Try again later, or raise the limit with its provider.",
    "model_refused": "Check its `identifier`, `base_url`, key and settings, and the account's credit.",
}
_ADVICE: dict[CheckKind, str] = {
    "manifest": "Correct the manifest, or set the variables.",
    "code": "Correct the code, or install what it imports into agentpool's environment.",
    "model": "Check its `identifier`, `base_url`, `api_type` and key.",
    "embedder": "Check its `identifier`, `base_url` and key. A local one must be able to download its model.",
    "mcp_server": "Check its `url` and `headers`, and that it is running.",
    "program": "Install it, or give its full path as `command`.",
    "database": "Check `--db`, AGENTPOOL_DB or `storage.url`, that the server is running, and this user's rights.",
    "knowledge": "Check its `paths`, which start in the manifest's folder.",
    "sandbox": "Until then, an admin must approve each command.",
}


class Finding(NamedTuple):
    status: Status
    detail: str
    advice: str | None = None
    """Without it, a warning or a failure gets the usual advice for its kind of check."""


@dataclass(frozen=True, slots=True)
class CheckResult:
    kind: CheckKind
    name: str
    status: Status
    detail: str
    advice: str | None


class _Check(NamedTuple):
    kind: CheckKind
    name: str
    run: Callable[[], Awaitable[Finding]]
    config: object = None
    """The check is not run if this holds a variable that is not set."""


async def diagnose(manifest: Manifest, db: str | None, unset: Sequence[ManifestProblem] = ()) -> list[CheckResult]:
    """Run every check. `unset` are the errors for the manifest's variables that are not set."""
    checks = [
        _Check("manifest", manifest.path.name if manifest.path else "", partial(_check_manifest, manifest, unset)),
        *_code_checks(manifest),
        *_model_checks(manifest),
        *_mcp_checks(manifest),
        *_program_checks(manifest),
        _Check("database", "storage", partial(_check_database, manifest, db), db or manifest.storage.url),
        *_knowledge_checks(manifest),
        _Check("sandbox", "shell", partial(_check_sandbox, manifest)),
    ]
    return await asyncio.gather(*(_result_of(check, manifest) for check in checks))


async def _result_of(check: _Check, manifest: Manifest) -> CheckResult:
    status, detail, advice = await _finding_of(check)
    if "extra; run: " in detail:
        advice = "Install the missing extra with that command."
    advice = None if status == "ok" else advice or _ADVICE[check.kind]
    hide = partial(redact, secrets=manifest.secrets)
    return CheckResult(check.kind, hide(check.name), status, hide(detail), advice)


async def _finding_of(check: _Check) -> Finding:
    if has_unset_variable(check.config):
        return Finding("failed", "It needs a variable that is not set.", "Export the variable, or put it in .env.")
    try:
        async with asyncio.timeout(TIMEOUT):
            return await check.run()
    except TimeoutError:
        return Finding("failed", f"It gave no answer in {TIMEOUT} s.")
    except ModelSetupError as error:
        return Finding("failed", f"It cannot be used: {error}.", "Make that change, in the manifest or in .env.")
    except Exception as error:  # whatever one check raises, the others are reported
        if failure := describe_failure(error):
            return Finding("failed", failure.message, _MODEL_ADVICE.get(failure.code))
        return Finding(
            "failed", str(error) if isinstance(error, AgentPoolError) else f"{type(error).__name__}: {error}"
        )


async def _check_manifest(manifest: Manifest, unset: Sequence[ManifestProblem]) -> Finding:
    problems = [*unset, *startup_problems(manifest)]
    problems += [] if unset else manifest.warnings  # otherwise those repeat `unset`
    if not problems:
        return Finding("ok", "It is valid.")
    status = "failed" if any(problem.severity == "error" for problem in problems) else "warning"
    return Finding(status, "\n".join(map(str, problems)))


def _code_checks(manifest: Manifest) -> Iterator[_Check]:
    if any(import_paths(manifest)) or manifest.discovered_agents:
        yield _Check("code", "imports", partial(_check_code, manifest))


async def _check_code(manifest: Manifest) -> Finding:
    """Import the user's code on the main thread, as a pool does. This ends before the later checks begin."""
    problems: list[ManifestProblem] = []
    for name in manifest.discovered_agents:
        try:
            load_agent_folder(manifest, name)
        except ManifestError as error:
            problems += error.problems
    for loc, path, _ in import_paths(manifest):
        agent = str(loc[1]) if loc[0] == "agents" else ""
        if agent in manifest.discovered_agents:
            path = path.removesuffix(":agent")  # the module's only agent class may stand in
        try:
            if not has_unset_variable(path):
                import_object(path, manifest.folder_of(agent))
        except ImportFailed as error:
            problems.append(manifest.problem(loc, str(error), error.position))
    if problems:
        return Finding("failed", "\n".join(dict.fromkeys(map(str, problems))))
    return Finding("ok", "Everything that the manifest names can be imported.")


def _model_checks(manifest: Manifest) -> Iterator[_Check]:
    """One for each distinct model of a provider, including each model of a fallback."""
    agents = {name: agent for name, agent in manifest.agents.items() if isinstance(agent, AgentConfig)}
    with_tools = [
        model
        for name, agent in agents.items()
        if agent.tools or agent.workers or agent.handoffs or manifest.mcp_servers_of(name)
        for _, model in provider_models(agent.model, ())
    ]
    used = [agent.model for agent in agents.values()]
    configs = filter(None, [*manifest.model_variants.values(), *used, manifest.builder.model])
    distinct = {model.model_dump_json(): model for config in configs for _, model in provider_models(config, ())}
    for model in distinct.values():
        variants = [name for name, variant in manifest.model_variants.items() if variant == model]
        name = f"{', '.join(variants)} ({model.identifier})" if variants else model.identifier
        yield _Check("model", name, partial(_check_model, model, needs_tools=model in with_tools), model)


async def _check_model(config: ProviderModelConfig, *, needs_tools: bool) -> Finding:
    """Stream one short reply, without retries. A model that thinks keeps its own limit, which covers the thinking."""
    settings = None if config.thinking or config.reasoning_effort else ModelSettings(max_tokens=MAX_TOKENS)
    prompt = [ModelRequest.user_text_prompt("Reply with the word OK.")]
    tools = [ToolDefinition(name="unused", description="Do not call this.")] if needs_tools else []
    offer = ModelRequestParameters(function_tools=tools)
    async with (
        provider_model(config) as model,
        model_request_stream(model, prompt, model_settings=settings, model_request_parameters=offer) as stream,
    ):
        async for _ in stream:
            pass
    return Finding("ok", f"It answers, at {urlsplit(model.base_url or '').hostname or 'its provider'}.")


def _mcp_checks(manifest: Manifest) -> Iterator[_Check]:
    own = (server for name in manifest.agents for server in manifest.mcp_servers_of(name).values())
    servers = {server.model_dump_json(): server for server in (*manifest.mcp_servers, *own) if server.enabled}
    for server in servers.values():
        connection = McpConnection(server, manifest.folder)
        yield _Check("mcp_server", connection.label, partial(_check_mcp_server, connection, server), server)


async def _check_mcp_server(connection: McpConnection, config: McpServerConfig) -> Finding:
    connection.open()
    try:
        await connection.connect(required=True)
        if connection.is_up:
            return Finding("ok", f"It answers. Tools: {len(connection.tools)}.")
    finally:
        await connection.close()
    advice = None
    if isinstance(config, StdioMcpServerConfig):
        advice = "Run its `command` by hand in the manifest's folder, and check its `env`."
    elif config.auth and connection.challenge is not None:
        return Finding("ok", "It answers, and asks each user to sign in.")
    return Finding("warning" if config.optional else "failed", f"It is down: {connection.problem}", advice)


def _program_checks(manifest: Manifest) -> Iterator[_Check]:
    for name, agent in manifest.agents.items():
        if isinstance(agent, AcpAgentConfig) and not agent.url:
            settings = AcpLaunchSettings(manifest, name, agent)
            yield _Check("program", name, partial(_check_program, settings), agent.command)


async def _check_program(settings: AcpLaunchSettings) -> Finding:
    program = settings.command[0]
    target = settings.start_folder / program if "/" in program else program
    if found := shutil.which(target, path=settings.config.env.get("PATH")):
        return Finding("ok", f"It runs {found}.")
    return Finding("failed", f"The program {program!r} is not installed, or not on the PATH.")


async def _check_database(manifest: Manifest, db: str | None) -> Finding:
    database = database_for(manifest, db)
    if database.location is None:
        return Finding("warning", "It is in memory, so a restart loses every session.", "Give `storage.url` a file.")
    revision = await asyncio.to_thread(database.inspect)
    if revision is None:
        return Finding("ok", f"{database.location} will be set up at the first start.")
    if revision != schema.REVISION:
        detail = f"{database.location} is from an earlier release, and will be migrated at the next start."
        return Finding("warning", detail, "Back it up first, since the earlier release cannot open it afterwards.")
    return Finding("ok", f"{database.location} is up to date, and can be written.")


def _knowledge_checks(manifest: Manifest) -> Iterator[_Check]:
    for name, base in manifest.knowledge.items():
        yield _Check("knowledge", name, partial(_check_documents, manifest, base), base.paths)
        if base.embedder:
            yield _Check("embedder", name, partial(_check_embedder, base.embedder), base.embedder)


async def _check_documents(manifest: Manifest, base: KnowledgeBaseConfig) -> Finding:
    found = await asyncio.to_thread(DocumentFolders(base, manifest.folder, server_files(manifest, None)).scan)
    problems = [f"{source}: {file.problem}" for source, file in found.items() if file.problem]
    readable = len(found) - len(problems)
    lines = [f"Documents to index: {readable}.", *problems[:FILES_SHOWN]]
    lines += [f"{len(problems) - FILES_SHOWN} more cannot be read."] if len(problems) > FILES_SHOWN else []
    if not readable:
        return Finding("failed", "\n".join(lines))
    return Finding("warning" if problems else "ok", "\n".join(lines), "Convert these files, or move them out.")


async def _check_embedder(config: EmbedderConfig) -> Finding:
    model, provider = build_embedder(config)
    async with provider or nullcontext():
        result = await model.embed("OK", input_type="query")
    return Finding("ok", f"{config.identifier} gives vectors of {len(result.embeddings[0])} numbers.")


async def _check_sandbox(manifest: Manifest) -> Finding:
    modes = {sandbox.mode for _, sandbox in sandboxes(manifest)}
    if not modes - {"off"}:
        return Finding("ok", "It is turned off." if modes else "No agent runs commands, so none is needed.")
    if (problem := await asyncio.to_thread(sandbox_problem)) is None:
        return Finding("ok", "Commands are confined.")
    detail = f"Commands cannot be confined: {problem}"
    if "required" in modes:
        return Finding("failed", detail, "Until then, the server does not start with `sandbox.mode: required`.")
    return Finding("warning", detail)
