"""The templates that `agentpool init` writes, one for each kind of agent."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from agentpool.errors import Conflict, Unavailable


@dataclass(frozen=True, slots=True)
class Scaffold:
    """Files that define one agent, named `assistant`."""

    files: Mapping[str, str]
    prompt: str = "Hello"
    config: str = "agents.yml"
    prerequisite: str | None = None
    """A step that the user must take before the agent can run."""


def write_new(files: Mapping[Path, str], private: Collection[Path] = ()) -> None:
    """Write the files, or none if any exists. Those in `private` are readable only by their owner."""
    if taken := next((path for path in files if os.path.lexists(path)), None):
        raise Conflict(f"{taken} already exists, so nothing was written. Name another folder.")
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600 if path in private else 0o666, exist_ok=False)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise Unavailable(f"Cannot write to {path.parent}: {error.strerror}.") from None


_MANIFEST = r"""agents:
  assistant:
    description: Answers questions and adds numbers.
    # For a real model, set AGENTPOOL_MODEL (say, to openai:gpt-6-luna) and the provider's key.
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

_TOOLS = '''"""Any function can be a tool. The model sees its name, its parameters and its docstring."""


def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b
'''

_PYTHON_MANIFEST = """agents:
  assistant:
    type: python
    import_path: assistant.agent
"""

_FUNCTION = '''from agentpool import FunctionContext


async def agent(prompt: str, ctx: FunctionContext):
    """Repeats what it is told, and asks before it shouts."""
    yield f"Message {len(ctx.history) // 2 + 1}: "
    if prompt.endswith("!") and ctx.approve("shout", {"text": prompt}):
        yield prompt.upper()
    else:
        yield prompt
'''

_PYDANTIC_AI = '''import os

from pydantic_ai import Agent

# pydantic-ai's test model needs no key: it calls each tool once, with made-up arguments.
# For a real one, set AGENTPOOL_MODEL (say, to openai:gpt-6-luna) and the provider's key.
agent = Agent(os.environ.get("AGENTPOOL_MODEL", "test"), instructions="Use your tool to add numbers.")


@agent.tool_plain
def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b
'''

_LANGGRAPH = """from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph


def reply(state: MessagesState):
    # With a chat model, this becomes: return {"messages": [model.invoke(state["messages"])]}
    return {"messages": [AIMessage(f"You said: {state['messages'][-1].text}")]}


agent = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()
"""

_CLASS = '''from pydantic import BaseModel

from agentpool import GraphAgent, GraphBuilder


class State(BaseModel):
    text: str
    words: int = 0
    output: str = ""


class Assistant(GraphAgent[State]):
    """Counts words, and shortens long texts."""

    params = {"limit": 8}  # what `fit` tunes and `save` keeps

    def build_graph(self) -> GraphBuilder:
        graph = GraphBuilder(self.name)
        graph.add_node("count", self.count).add_node("shorten", self.shorten).add_node("reply", self.reply)
        graph.add_conditional_edges("count", self.is_long, {True: "shorten", False: "reply"})
        return graph.set_entry_point("count").add_edge("shorten", "reply").set_finish_point("reply")

    def count(self, state: State):
        return {"words": len(state.text.split())}

    def is_long(self, state: State) -> bool:
        return state.words > self.params["limit"]

    def shorten(self, state: State):
        # An async step that takes (state, ctx) can ask an agent with ctx.call, or a model with ctx.complete.
        return {"text": " ".join(state.text.split()[: self.params["limit"]]) + "..."}

    def reply(self, state: State):
        return {"output": f"{state.words} word(s): {state.text}"}
'''

_ACP = """agents:
  assistant:
    type: acp
    provider: opencode  # or claude, codex, gemini or goose; any other program takes `command` and `args`
"""

_A2A = """agents:
  assistant:
    type: a2a
    url: ${AGENT_URL}
    # headers: {Authorization: "Bearer ${AGENT_TOKEN}"}
"""

_AGUI = """agents:
  assistant:
    type: agui
    endpoint: ${AGENT_URL}
    # headers: {Authorization: "Bearer ${AGENT_TOKEN}"}
"""

_FOLDER = {
    "assistant/agent.py": '''from schemas import Request, Response

from agentpool import FunctionContext


def agent(request: Request, ctx: FunctionContext) -> Response:
    """Greets someone by name."""
    return Response(greeting=ctx.prompts["greeting"].format(name=request.name, place=ctx.config.PLACE))
''',
    "assistant/prompts.json": '{"greeting": "Welcome to {place}, {name}."}\n',
    "assistant/config.py": 'PLACE = "agentpool"\n',
    "assistant/schemas.py": """from pydantic import BaseModel


class Request(BaseModel):
    name: str


class Response(BaseModel):
    greeting: str
""",
    "assistant/api.py": """import config
from starlette.responses import JSONResponse
from starlette.routing import Route


async def place(request):
    return JSONResponse({"place": config.PLACE})


routes = [Route("/place", place)]  # served at /api/v1/agents/assistant/place
""",
}

SCAFFOLDS = {
    "yaml": Scaffold({"agents.yml": _MANIFEST, "tools.py": _TOOLS}, "add 2 and 3"),
    "python": Scaffold({"agents.yml": _PYTHON_MANIFEST, "assistant.py": _FUNCTION}),
    "pydantic-ai": Scaffold({"agents.yml": _PYTHON_MANIFEST, "assistant.py": _PYDANTIC_AI}, "add 2 and 3"),
    "langgraph": Scaffold(
        {"agents.yml": _PYTHON_MANIFEST, "assistant.py": _LANGGRAPH}, prerequisite="Install langgraph"
    ),
    "class": Scaffold({"assistant/agent.py": _CLASS}, config="."),
    "acp": Scaffold({"agents.yml": _ACP}, prerequisite="Install opencode, or name another program in the manifest"),
    "a2a": Scaffold({"agents.yml": _A2A}, prerequisite="Set AGENT_URL to the remote agent's address"),
    "agui": Scaffold({"agents.yml": _AGUI}, prerequisite="Set AGENT_URL to the remote agent's endpoint"),
    "folder": Scaffold(_FOLDER, "Ada", config="."),
}
