"""The parts of a system prompt that a user's function writes anew for each turn, because it takes the caller."""

from __future__ import annotations

import re
from collections.abc import Callable

from agentpool.errors import RunError
from agentpool.nodes.plan import UserFunction
from agentpool.requests import Caller


class CallerPrompts:
    """A stored prompt holds a placeholder for each such part, so it is the same for all callers."""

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
