"""`agentpool init`"""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from agentpool.errors import Conflict, Unavailable
from agentpool_server.cli import console

MANIFEST = r"""agents:
  assistant:
    description: Answers questions and adds numbers.
    # For a real model, set AGENTPOOL_MODEL (say, to openai:gpt-5-mini) and the provider's key.
    # A .env file in this folder is read too.
    model: ${AGENTPOOL_MODEL:-rehearsal}
    system_prompt: You are a concise assistant. Use your tool to add numbers.
    tools:
      - tools.add

model_variants:
  # A scripted model follows these rules, and needs no key.
  rehearsal:
    type: scripted
    rules:
      - match: '(?P<a>-?\d+(\.\d+)?) *(\+|and|plus) *(?P<b>-?\d+(\.\d+)?)'
        call: [{tool: add, arguments: {a: "{a}", b: "{b}"}}]
        reply: That makes {result}.
      - reply: I am the scripted model. Try "add 2 and 3", or set AGENTPOOL_MODEL to use a real one.
"""

TOOLS = '''"""Any function can be a tool. The model sees its name, its parameters and its docstring."""


def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b
'''


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="Default: the current one.", show_default=False)
    ] = Path(),
) -> None:
    """Write a small manifest that works without a key."""
    manifest = folder / "agents.yml"
    files = {manifest: MANIFEST, folder / "tools.py": TOOLS}
    if taken := next((path for path in files if os.path.lexists(path)), None):
        raise Conflict(f"{taken} already exists, so nothing was written. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise Unavailable(f"Cannot write to {folder}: {error.strerror}.") from None
    config = shlex.quote(str(manifest))
    console.say(f"Wrote {' and '.join(map(str, files))}. Try:\n")
    console.say(f"  agentpool run {config} assistant 'add 2 and 3'")
    console.say(f"  agentpool chat {config}")
    console.say(f"  agentpool serve {config}")
