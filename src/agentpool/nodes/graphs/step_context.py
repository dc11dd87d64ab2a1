"""What a class agent's step gets beside the state."""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import Any

from pydantic_ai.models import Model

from agentpool.errors import RunError
from agentpool.messages import ChatMessage, as_text
from agentpool.nodes.agent import Agent
from agentpool.nodes.homes import AgentFolder
from agentpool.nodes.node import AnyNode
from agentpool.nodes.turn import Suspended, Turn


class StepContext:
    """If a call needs an approval, the step is stopped. It later runs again, without repeating finished calls."""

    def __init__(self, turn: Turn, agent_folder: AgentFolder) -> None:
        self.caller = turn.run.caller
        self.session_id = turn.run.session.id
        self.run_id = turn.run_id
        self.shared_deps: Any = turn.run.host.shared_deps
        self.files = (turn.parent or turn).input.files
        self.history = tuple(turn.conversation())
        """What was said before this run's input, oldest first. Each message has a `role` and a `text`."""
        self.prompts = agent_folder.prompts
        self.config: Any = agent_folder.config
        self.is_waiting = False
        self._turn = turn
        self._asked: Counter[str] = Counter()

    async def call(self, name: str, prompt: Any, *, with_history: bool = False) -> Any:
        """The answer of one of the pool's nodes. Raises `RunError`."""
        registry = self._turn.run.host.registry
        if name not in registry:
            raise RunError(f"There is no agent {name!r}. Available: {', '.join(registry) or 'none'}.", "misconfigured")
        depth, above, limit = 0, self._turn.parent, self._turn.run.host.manifest.delegation.max_depth
        while above:
            depth, above = depth + (above.node.kind == "class"), above.parent
        if depth > limit:
            raise RunError(f"Class agents may call each other only {limit} deep.", "limit_exceeded")
        return await self._ask(registry[name], prompt, with_history)

    async def complete(
        self,
        prompt: Any,
        *,
        model: str | Model,
        instructions: str = "",
        output_type: type[Any] = str,
        with_history: bool = False,
    ) -> Any:
        """A model's answer. A name is that of one of the manifest's `model_variants`. Raises `RunError`."""
        chosen = await self._turn.run.host.models.get(model) if isinstance(model, str) else model
        agent = Agent(self._turn.node.name, model=chosen, system_prompt=instructions, output_type=output_type)
        return await self._ask(agent, prompt, with_history)

    async def _ask(self, node: AnyNode, prompt: Any, with_history: bool) -> Any:
        # The key holds what is asked, so that it does not depend on timing, and no other question gets this answer.
        asked = [node.name, prompt, getattr(node, "system_prompt", "") if not node.is_registered else ""]
        digest = hashlib.sha256(ascii(as_text(asked)).encode()).hexdigest()[:16]
        self._asked[digest] += 1
        key = f"{digest}.{self._asked[digest]}"
        try:
            return (await self._turn.call(node, ChatMessage(prompt), key, with_history=with_history)).content
        except Suspended:
            self.is_waiting = True
            raise
