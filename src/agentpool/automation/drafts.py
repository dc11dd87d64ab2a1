"""Drafts a stored agent from a description. The model retries until its draft passes the checks for saving."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import anyio
from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_ai.models import Model

from agentpool.agents.agent import Agent
from agentpool.automation.definitions import RETRIES, check_author, check_settings, resolve_model
from agentpool.build.registry import build_catalogue
from agentpool.errors import AgentPoolError, RunError, Unavailable
from agentpool.manifest.stored_agents import AgentDefinition, Alert, FieldName, PromptText, Schedule
from agentpool.manifest.triggers import Cron, Name, Operator, TimeZone
from agentpool.messages import Message
from agentpool.models import ModelSetupError
from agentpool.nodes.host import reply_to
from agentpool.nodes.node import AnyNode, HostContext
from agentpool.requests import Caller, RunRequest
from agentpool.runs.sessions import SessionService
from agentpool.tools.catalogue import CatalogueEntry

BUILDER_NAME = "agent-builder"
SUMMARY_LENGTH = 300

_INSTRUCTIONS = """\
You design an agent that will work unattended, from the user's description of it. Do not do its job yourself.

- Choose only the tools that the job needs, from the catalogue below. If none fits, choose none.
- Give a cron schedule if the job recurs or watches something. If no time is named, choose a moderate one.
- Give an alert only if the user wants to hear when a number passes a limit. The agent's answer gets a numeric field \
with the metric's name, so say in the system prompt how to work it out, and in which unit. Keep the user's unit: \
for "5%" the threshold is 5 and the metric is a percentage.

The catalogue, one tool on each line:
{catalogue}"""


@dataclass(frozen=True, slots=True)
class Draft:
    """A proposed agent, not yet saved. `missing` names the fields that `agent` needs before it can be active."""

    agent: AgentDefinition
    schedule_label: str | None
    suggested_query: str
    missing: list[str]


class ProposedAlert(BaseModel):
    metric: FieldName = Field(description="The number's name in snake_case, such as error_rate.")
    operator: Operator
    threshold: float = Field(allow_inf_nan=False)


class ProposedAgent(BaseModel):
    """The design of the agent."""

    name: Name = Field(description="Short, in lower case with hyphens.")
    description: str = Field(description="One sentence on what it does.")
    system_prompt: PromptText = Field(description="Its whole instructions, addressed to it.")
    tools: list[str] = Field(default=[], description="Names from the catalogue.")
    cron: Cron | None = Field(default=None, description="Five cron fields, or null if it runs only when asked.")
    timezone: TimeZone | None = Field(default=None, description="An IANA name, only if the user names a place or zone.")
    alert: ProposedAlert | None = None
    suggested_query: PromptText = Field(description="The message that starts one round of its work.")

    def definition(self, timezone: str) -> AgentDefinition:
        zone = self.timezone or timezone
        return AgentDefinition(
            name=self.name,
            status="draft",
            description=self.description,
            system_prompt=self.system_prompt,
            tools=tuple(dict.fromkeys(self.tools)),
            schedule=Schedule(cron=self.cron, timezone=zone, prompt=self.suggested_query) if self.cron else None,
            alert=self.alert and Alert(**self.alert.model_dump()),
        )


async def draft_agent(
    host: HostContext, sessions: SessionService, caller: Caller, description: str, timezone: str = "UTC"
) -> Draft:
    """Ask the builder's model, in a run that counts against the caller's limits and leaves no session.

    Raises:
        RunError: The model failed, or gave no valid draft.
        Forbidden, Unavailable: The caller may not make agents, or there is no model.
    """
    check_author(host.manifest, caller)
    catalogue = [entry for entry in await build_catalogue(host).entries(caller) if entry.allowed]

    def check(proposal: ProposedAgent) -> None:
        if proposal.alert and not proposal.cron:
            raise ValueError("cron: an alert is checked on a schedule, so give one")
        check_settings(host.manifest, proposal.definition(timezone), catalogue)

    builder = Agent(
        BUILDER_NAME,
        model=await _builder_model(host, caller),
        system_prompt=_INSTRUCTIONS.format(catalogue=_format_catalogue(catalogue)),
        output_type=_validated_by(check),
        retries={"output": RETRIES},
    )
    async with builder.lifespan():
        proposal = ProposedAgent.model_validate(await _run_builder(host, sessions, caller, builder, description))
    definition = proposal.definition(timezone).model_copy(update={"name": _unused_name(host, caller, proposal.name)})
    return Draft(definition, definition.schedule_label, proposal.suggested_query, definition.missing)


async def _builder_model(host: HostContext, caller: Caller) -> Model:
    config = host.manifest.builder.model
    try:
        return host.models.build(config) if config else await resolve_model(host, caller, None)
    except (ModelSetupError, RunError) as error:
        raise Unavailable(f"The builder has no model to ask; set `builder.model`. {host.redact(str(error))}") from None


def _format_catalogue(catalogue: Sequence[CatalogueEntry]) -> str:
    lines = (
        json.dumps({"name": tool.name, "category": tool.category, "does": (tool.description or "")[:SUMMARY_LENGTH]})
        for tool in catalogue
    )
    return "\n".join(lines) or "(It is empty.)"


def _validated_by(check: Callable[[ProposedAgent], None]) -> type[ProposedAgent]:
    """An output type that fails validation when `check` raises, so that the model sees the error and retries."""

    class AgentDesign(ProposedAgent):
        """The design of the agent."""

        @model_validator(mode="after")
        def _can_be_saved(self) -> Self:
            try:
                check(self)
            except (AgentPoolError, ValidationError) as error:
                raise ValueError(str(error)) from None
            return self

    return AgentDesign


async def _run_builder(
    host: HostContext, sessions: SessionService, caller: Caller, builder: AnyNode, description: str
) -> Any:
    request = RunRequest(node=BUILDER_NAME, messages=(Message.user(description),), caller=caller, origin="builder")
    run = await host.runner.submit(request, node=builder)
    try:
        return (await reply_to(host.runner, run)).content
    finally:
        with anyio.CancelScope(shield=True), suppress(AgentPoolError):
            await sessions.delete(caller, run.session_id)


def _unused_name(host: HostContext, caller: Caller, wanted: str) -> str:
    name, number = wanted, 1
    while host.node(caller.workspace, name):
        number += 1
        name = f"{wanted[:58]}-{number}"
    return name
