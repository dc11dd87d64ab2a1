"""A LangChain runnable as an agent."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.prompts import BasePromptTemplate, ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import AddableDict, Runnable, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase

from agentpool.errors import RunError
from agentpool.messages import Text, since_summary
from agentpool.nodes.external.backlog import without_unanswered_files
from agentpool.nodes.external.python import runnables
from agentpool.nodes.external.python.failures import users_code
from agentpool.nodes.graphs.plan import Plan
from agentpool.nodes.homes import AgentFolder
from agentpool.nodes.node import MessageNode
from agentpool.nodes.turn import Turn


class ChainAgent(MessageNode[Any, Any]):
    kind = "python"

    def __init__(self, name: str, chain: Runnable[Any, Any], agent_folder: AgentFolder) -> None:
        super().__init__(name)
        self._chain = chain
        self._agent_folder = agent_folder

    @property
    def topology(self) -> Plan:
        return runnables.plan_of(self._chain.get_graph())

    async def process(self, turn: Turn) -> Any:
        whole: Any = None
        async with users_code(turn):
            async for chunk in self._chain.astream(self._input(turn), runnables.config_of(turn, self._agent_folder)):
                adds_up = isinstance(chunk, str | AIMessageChunk | AddableDict)  # parsers give ever fuller values
                whole = whole + chunk if adds_up and whole is not None else chunk
                if isinstance(chunk, AIMessage):
                    turn.transcript.add_reasoning(runnables.reasoning_in(chunk))
                if isinstance(chunk, str | BaseMessage) and self.contract.response is None:
                    turn.transcript.add_text(str(chunk if isinstance(chunk, str) else chunk.text))
        if isinstance(whole, AIMessage) and (usage := runnables.usage_of(whole)):
            turn.add_usage(usage)
        if isinstance(whole, AIMessage):
            runnables.check_whole(whole)
        if isinstance(whole, BaseMessage):
            return str(whole.text)
        return "" if whole is None else whole

    def _input(self, turn: Turn) -> Any:
        """What the chain's first step takes: the conversation, a template's variables, or the input as it is."""
        first: Any = self._chain
        while isinstance(first, RunnableSequence | RunnableBindingBase):
            first = first.first if isinstance(first, RunnableSequence) else first.bound  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
        messages = without_unanswered_files(turn, since_summary(turn.transcript.messages))
        conversation = list(runnables.to_langchain(messages))
        if isinstance(first, BaseLanguageModel):
            return conversation
        if not isinstance(first, BasePromptTemplate):
            return turn.input.content
        parts = first.messages if isinstance(first, ChatPromptTemplate) else []
        placeholders = [part.variable_name for part in parts if isinstance(part, MessagesPlaceholder)]
        variables = [name for name in first.input_variables if name not in placeholders]
        given = runnables.as_object(turn.input.content) or {}
        if len(variables) == 1 and variables[0] not in given:
            given = {variables[0]: turn.input.text}
        if missing := [name for name in variables if name not in given]:
            raise RunError(f"{self.name} takes a JSON object, and this lacks {', '.join(missing)}.", "invalid_input")
        kept = {file for message in messages for file in message.files}
        earlier = [replace(m, parts=(Text(m.text), *(f for f in m.files if f in kept))) for m in turn.conversation()]
        history = list(runnables.to_langchain(earlier)) if variables else conversation
        return {name: history if name == placeholders[0] else [] for name in placeholders} | given
