"""`agentpool init --describe`: a model drafts an agent, and nothing is kept until the person has agreed."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any, cast

import typer
import yaml

from agentpool.automation.drafts import Draft, draft_agent
from agentpool.errors import Conflict, InvalidRequest
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.pool import AgentPool
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.prompts import LineReader
from agentpool_server.cli.scaffolds import write_new

MODEL_VARIABLE = "AGENTPOOL_MODEL"
WEBHOOK_VARIABLE = "ALERT_URL"


class DraftDialog:
    def __init__(self, description: str, *, timezone: str, webhook: str | None, format: str, agreed: bool) -> None:
        self._description = description
        self._timezone = timezone
        self._channel = {"webhook": webhook, "format": format}
        self._agreed = agreed

    def store_in(self, config: Path, db: str | None) -> None:
        """With a manifest's builder and catalogue. A daemon that runs on its database serves the agent at once."""

        async def store(pool: AgentPool) -> AgentDefinition:
            agent = await self._confirmed(pool, f"Store it in the database of {config}?")
            agent = agent if agent.missing else agent.model_copy(update={"status": "active"})
            await pool.service.stored_agents.create(pool.get_context().local_caller, agent)
            return agent

        agent = loading.in_pool(config, db, store)
        console.say(f"Stored {agent.name}, with the status {agent.status}.")
        if agent.missing:
            console.say(f"Its alert has no webhook. Give it one with PUT /api/v1/agents/{agent.name} to activate it.")
        _say_next(config, agent)

    def write_to(self, config: Path, model: str | None) -> None:
        """As a new manifest, which has no tools to choose from."""
        if not (model := model or os.environ.get(MODEL_VARIABLE)):
            raise InvalidRequest(f"Name the model that drafts: --model openai:gpt-6-luna, or set {MODEL_VARIABLE}.")
        dotenv = config.with_name(".env")
        if self._channel["webhook"] and os.path.lexists(dotenv):
            raise Conflict(f"{dotenv} already exists. Leave out --webhook, and set {WEBHOOK_VARIABLE} there.")

        async def draft() -> AgentDefinition:
            async with pool:
                return await self._confirmed(pool, f"Write it to {config}?")

        pool = AgentPool({"agents": {"_model": {"model": model}}}, db="memory")
        agent = process.run(draft())
        files = {config: _manifest_of(agent, model)}
        if agent.alert and agent.alert.webhook:
            quoted = agent.alert.webhook.replace("\\", "%5C").replace("'", "%27")
            files[dotenv] = f"{WEBHOOK_VARIABLE}='{quoted}'\n"
        write_new(files, private=[dotenv])
        console.say(f"Wrote {', '.join(map(str, files))}. Add its tools under `tools:`.")
        if agent.missing:
            console.say(f"Set {WEBHOOK_VARIABLE} to the webhook that gets its alerts.")
        _say_next(config, agent)

    async def _confirmed(self, pool: AgentPool, question: str) -> AgentDefinition:
        host = pool.get_context()
        draft = await draft_agent(host, pool.service.sessions, host.local_caller, self._description, self._timezone)
        console.say(_described(draft))
        if self._channel["webhook"] and not draft.agent.alert:
            console.note("The draft has no alert, so nothing will be sent to --webhook.")
        if not (self._agreed or await _agrees(question)):
            console.note("Nothing was saved. With --yes, the draft is saved without a question.")
            raise typer.Exit(1)
        alert = draft.agent.alert
        return draft.agent.model_copy(update={"alert": alert and alert.model_copy(update=self._channel)})


async def _agrees(question: str) -> bool:
    try:
        return (await LineReader().ask(f"{question} [y/N] ")).lower() in ("y", "yes")
    except EOFError:
        return False


def _described(draft: Draft) -> str:
    agent, alert = draft.agent, draft.agent.alert
    shown = {
        "name": agent.name,
        "description": agent.description,
        "system prompt": agent.system_prompt,
        "tools": list(agent.tools),
        "schedule": agent.schedule and f"{draft.schedule_label}, as cron {agent.schedule.cron}",
        "alert": alert and f"{alert.metric} {alert.operator} {alert.threshold:.15g}",
        "suggested query": draft.suggested_query,
    }
    return _yaml({key: value or "none" for key, value in shown.items()})


def _manifest_of(agent: AgentDefinition, model: str) -> str:
    entry: dict[str, Any] = {"description": agent.description, "model": model, "system_prompt": agent.system_prompt}
    if response := agent.response:
        entry["output_type"] = response.model_dump(mode="json", exclude_defaults=True)
    if schedule := agent.schedule:
        trigger = {"type": "time", "schedule": schedule.cron, "timezone": schedule.timezone, "prompt": schedule.prompt}
        entry["triggers"] = [trigger]
    entry = _literal(entry)
    if alert := agent.alert:
        condition = alert.model_dump(include={"metric", "operator", "threshold", "format"})
        entry["alerts"] = [{**condition, "webhook": f"${{{WEBHOOK_VARIABLE}}}"}]
    return _yaml({"agents": {agent.name: entry}})


def _literal(value: Any) -> Any:
    """What a model wrote must not read the environment when the manifest is loaded."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in cast("dict[str, Any]", value).items()}
    if isinstance(value, list):
        return [_literal(item) for item in cast("list[Any]", value)]
    return value.replace("${", "$${") if isinstance(value, str) else value


def _yaml(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=110)


def _say_next(config: Path, agent: AgentDefinition) -> None:
    path, prompt = shlex.quote(str(config)), agent.schedule.prompt if agent.schedule else "Hello"
    console.say(f"Try:\n\n  agentpool run {path} {agent.name} {shlex.quote(prompt)}\n  agentpool serve {path}")
