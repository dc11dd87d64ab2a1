"""Chooses a turn's prompt version, and fills in the parts of a system prompt that depend on the caller."""

from __future__ import annotations

import re
from collections.abc import Callable

from agentpool.errors import RunError
from agentpool.nodes.node import Turn
from agentpool.nodes.plan import UserFunction
from agentpool.nodes.settings import PROMPT_VERSION_KEY, PromptVersion, PromptVersions
from agentpool.requests import Caller


class CallerPrompts:
    """The parts of a system prompt that a user's function writes anew for each turn, because it takes the caller.

    The prompt holds a placeholder for each part, so that it is stored once for all callers.
    """

    def __init__(self) -> None:
        self._functions: dict[str, UserFunction] = {}

    def add(self, name: str, function: Callable[[Caller], object]) -> str:
        """Return the function's placeholder."""
        placeholder = f"{{{name}(caller)}}"
        if placeholder in self._functions:
            placeholder = f"{{{name}(caller) {len(self._functions) + 1}}}"
        self._functions[placeholder] = UserFunction(name, lambda: function)
        return placeholder

    async def fill(self, prompt: str, caller: Caller) -> str:
        """Replace the placeholders. Raises `RunError` if a function fails."""
        texts: dict[str, str] = {}
        for placeholder, function in self._functions.items():
            if placeholder in prompt:
                if not isinstance(text := await function(caller), str):
                    raise RunError(f"{function.name} must return text.", "misconfigured")
                texts[placeholder] = text.strip()
        return (
            re.sub("|".join(map(re.escape, texts)), lambda found: texts[found[0]], prompt).strip() if texts else prompt
        )


async def choose_prompt_version(versions: PromptVersions, turn: Turn) -> PromptVersion:
    """The run's prompt version, for the run's own node. A member or subagent chooses its own, and journals it."""
    run, node, storage = turn.run.log.run, turn.node.name, turn.run.host.storage
    if run.prompt_version and (turn.session_id, node) == (run.session_id, run.node):
        name = run.prompt_version
    elif len(versions.by_name) == 1:
        name = versions.default
    elif (name := turn.recall(PROMPT_VERSION_KEY)) is None:
        name = await storage.write(versions.choose, run.session_id, node) if versions.split else versions.default
        turn.remember(PROMPT_VERSION_KEY, name)
    if versions.is_stored:
        name = versions.default
    if name not in versions.by_name:
        raise RunError(f"The prompt version {name} of {node} is gone, so this run cannot go on.", "misconfigured")
    return versions.by_name[name]
