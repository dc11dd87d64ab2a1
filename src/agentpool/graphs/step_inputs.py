"""Makes a step's input from what its edge carried and the graph's state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from agentpool.messages import as_json, as_text
from agentpool.store.journal import StepPrompt


def render_input(prompt: StepPrompt, state: Mapping[str, Any]) -> Any:
    """Apply the step's template, the team's shared prompt and any context. Raises `RunError` for a failed template."""
    content, preamble = prompt.output, prompt.contexts
    if prompt.template is not None:
        from agentpool.graphs import templates  # Jinja2 is slow to import

        variables = as_json({"input": prompt.graph_input, "output": content, "steps": state})
        variables |= {"prompt": variables["output"], "shared_prompt": prompt.shared_prompt or ""}
        content = templates.render(prompt.template, variables)
    elif prompt.shared_prompt:
        preamble = (prompt.shared_prompt, *preamble)
    return "\n\n".join([*preamble, as_text(content)]) if preamble else content


def with_changes(prompt: StepPrompt, changes: Mapping[str, Any]) -> StepPrompt:
    """The prompt once the outputs of these steps have been replaced."""
    if prompt.source and prompt.source in changes:
        return replace(prompt, output=changes[prompt.source])
    joined = {step_id: changes[step_id] for step_id in prompt.joined if step_id in changes}
    return replace(prompt, output=prompt.output | joined) if joined else prompt
