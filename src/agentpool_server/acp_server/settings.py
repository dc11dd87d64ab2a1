"""What an editor's user chooses for a session, and is told about it: node, model, commands and usage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from acp import schema

from agentpool.errors import InvalidRequest, RunError
from agentpool.nodes.agent import Agent
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool.runs.histories import read_history
from agentpool.store import Session
from agentpool_server.acp_server.editor import Update

OWN_MODEL = "(default)"

_NOTE = "acp"

Option = schema.SessionConfigOptionSelect | schema.SessionConfigOptionBoolean


@dataclass(frozen=True, slots=True)
class AcpSessionSettings:
    pool: AgentPool
    caller: Caller
    node: str
    model: str | None
    """A model variant in place of the agent's own model."""

    @classmethod
    async def of(cls, pool: AgentPool, caller: Caller, session: Session) -> Self:
        """What was last chosen, as far as the manifest still has it."""
        nodes = pool.nodes_for(caller)
        node = session.node if session.node and session.node in nodes else nodes.default.name
        models = _models_for(pool, caller, node)
        notes = await pool.notes.find(caller, _NOTE, key="model", session_id=session.id) if models else ()
        model = next((note.value for note in notes if note.value in models), None)
        return cls(pool, caller, node, model)

    def state(self) -> dict[str, Any]:
        """The fields of a response that opens a session."""
        modes = [schema.SessionMode(id=n.value, name=n.name, description=n.description) for n in self._nodes()]
        state = schema.SessionModeState(current_mode_id=self.node, available_modes=modes)
        return {"modes": state, "config_options": self.options()}

    def options(self) -> list[Option]:
        select, choice = schema.SessionConfigOptionSelect, schema.SessionConfigSelectOption
        agent = select(id="agent", name="Agent", category="mode", current_value=self.node, options=self._nodes())
        if not (names := _models_for(self.pool, self.caller, self.node)):
            return [agent]
        models = [choice(value=OWN_MODEL, name="The agent's own"), *(choice(value=name, name=name) for name in names)]
        chosen = self.model or OWN_MODEL
        return [agent, select(id="model", name="Model", category="model", current_value=chosen, options=models)]

    def updates(self) -> list[Update]:
        mode = schema.CurrentModeUpdate(current_mode_id=self.node)
        return [mode, schema.ConfigOptionUpdate(config_options=self.options())]

    async def choose(self, session_id: str, option: str, value: str) -> None:
        """Store a choice. Raises `InvalidRequest` unless it is on offer."""
        models = _models_for(self.pool, self.caller, self.node)
        offered = {"agent": list(self.pool.nodes_for(self.caller))} | (
            {"model": [OWN_MODEL, *models]} if models else {}
        )
        if option not in offered:
            raise InvalidRequest(f"There is no option {option!r}. Available: {', '.join(offered)}.")
        if value not in offered[option]:
            raise InvalidRequest(f"There is no {option} {value!r}. Available: {', '.join(offered[option])}.")
        if option == "agent":
            await self.pool.sessions.update(self.caller, session_id, node=value)
        else:
            await self.pool.notes.put(session_id, _NOTE, "model", None if value == OWN_MODEL else value)

    async def usage(self, session_id: str) -> list[Update]:
        """How full the model's context is, or nothing unless both its size and the tokens in it are known."""
        if not (size := await self._context_size()):
            return []
        history = await read_history(self.pool.get_context().storage, self.caller, session_id)
        answers = [message for message in history.messages if message.role == "assistant"]
        if not (answers and (last := answers[-1].usage) and last.total_tokens):
            return []
        used = last.output_tokens if answers[-1].summarizes else last.total_tokens
        spent = (await self.pool.sessions.summary(self.caller, session_id)).usage.cost
        cost = None if spent is None else schema.Cost(amount=spent, currency="USD")
        return [schema.UsageUpdate(used=used, size=size, cost=cost)]

    async def _context_size(self) -> int | None:
        if not isinstance(node := self.pool.nodes_for(self.caller).get(self.node), Agent):
            return None
        try:
            model = await self.pool.get_context().models.get(self.model) if self.model else node.model
        except RunError:  # a turn on this model says why
            return None
        return model.context_window

    def _nodes(self) -> list[schema.SessionConfigSelectOption]:
        return [
            schema.SessionConfigSelectOption(value=n.name, name=n.display_name or n.name, description=n.description)
            for n in self.pool.nodes_for(self.caller).values()
        ]


def commands_of(pool: AgentPool, caller: Caller) -> Update:
    hint = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint="more to say, if any"))
    commands = [
        schema.AvailableCommand(name=c.name, description=c.description, input=hint if c.takes_arguments else None)
        for c in pool.runner.commands_for(caller)
    ]
    return schema.AvailableCommandsUpdate(available_commands=commands)


def _models_for(pool: AgentPool, caller: Caller, node: str) -> tuple[str, ...]:
    """A choice of model reaches neither a team's members nor an external agent."""
    return pool.get_context().models_for(caller) if isinstance(pool.nodes_for(caller).get(node), Agent) else ()
