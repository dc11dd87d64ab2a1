"""`agentpool init`: writes a first agent, from one of the templates here or from a description."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agentpool.errors import Conflict, InvalidRequest, Unavailable
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Db

if TYPE_CHECKING:
    from agentpool.automation.drafts import Draft
    from agentpool.manifest.stored_agents import AgentDefinition
    from agentpool.pool import AgentPool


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

MODEL_VARIABLE = "AGENTPOOL_MODEL"
WEBHOOK_VARIABLE = "ALERT_URL"


def init(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="[FOLDER]", help="Default: the current one. With --describe, also a manifest.", show_default=False
        ),
    ] = Path(),
    template: Annotated[
        str | None, typer.Option("--template", metavar="KIND", help=f"One of {', '.join(SCAFFOLDS)}. Default: yaml.")
    ] = None,
    describe: Annotated[
        str | None, typer.Option("--describe", metavar="TEXT", help="Have a model draft the agent from this.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Drafts and runs a new manifest. Default: AGENTPOOL_MODEL."),
    ] = None,
    timezone: Annotated[
        str | None, typer.Option("--timezone", metavar="ZONE", help="That of the draft's schedule. Default: UTC.")
    ] = None,
    webhook: Annotated[str | None, typer.Option("--webhook", metavar="URL", help="Gets the draft's alerts.")] = None,
    format: Annotated[
        str | None, typer.Option("--format", metavar="KIND", help="The webhook's: discord, slack or json.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Save the draft without asking.")] = False,
    db: Db = None,
) -> None:
    """Write a small agent to start from. The default one works without a key."""
    if describe is None:
        given = {"model": model, "timezone": timezone, "webhook": webhook, "format": format, "yes": yes, "db": db}
        _reject_options(given, "it goes with --describe.")
        return _write_scaffold(folder, template or "yaml")
    _reject_options({"template": template}, "it does not go with --describe.")
    with process.starting_up():
        from agentpool.manifest.stored_agents import Channel, PromptText
        from agentpool.manifest.triggers import TimeZone

    dialog = DraftDialog(
        _validate_option("describe", PromptText, describe),
        timezone=_validate_option("timezone", TimeZone, timezone or "UTC"),
        webhook=_validate_option("webhook", Channel, {"webhook": webhook}).webhook,
        format=_validate_option("format", Channel, {"format": format or "json"}).format,
        agreed=yes,
    )
    config = folder if folder.is_file() else folder / "agents.yml"
    if config.exists():
        _reject_options({"model": model}, f"{config} exists, and its `builder.model` names the model.")
        return dialog.store_in(config, db)
    _reject_options({"db": db}, f"there is no {config}, so the agent is written to that file.")
    return dialog.write_to(config, model)


class DraftDialog:
    """Drafts an agent, shows it, and asks for confirmation unless `agreed` is set."""

    def __init__(self, description: str, *, timezone: str, webhook: str | None, format: str, agreed: bool) -> None:
        self._description = description
        self._timezone = timezone
        self._channel = {"webhook": webhook, "format": format}
        self._agreed = agreed

    def store_in(self, config: Path, db: str | None) -> None:
        """Draft with a manifest's builder and catalogue, and store the agent in its database."""

        async def store(pool: AgentPool) -> AgentDefinition:
            agent = await self._draft_and_confirm(pool, f"Store it in the database of {config}?")
            agent = agent if agent.missing else agent.model_copy(update={"status": "active"})
            await pool.service.stored_agents.create(pool.service.local_caller, agent)
            return agent

        agent = loading.in_pool(config, db, store)
        console.print_result(f"Stored {agent.name}, with the status {agent.status}.")
        if agent.missing:
            console.print_result(
                f"Its alert has no webhook. Give it one with PUT /api/v1/agents/{agent.name} to activate it."
            )
        _print_next_steps(config, agent)

    def write_to(self, config: Path, model: str | None) -> None:
        """Draft without a tool catalogue, and write the agent to a new manifest."""
        if not (model := model or os.environ.get(MODEL_VARIABLE)):
            raise InvalidRequest(f"Name the model that drafts: --model openai:gpt-6-luna, or set {MODEL_VARIABLE}.")
        dotenv = config.with_name(".env")
        if self._channel["webhook"] and os.path.lexists(dotenv):
            raise Conflict(f"{dotenv} already exists. Leave out --webhook, and set {WEBHOOK_VARIABLE} there.")

        with process.starting_up():
            from agentpool.pool import AgentPool

            pool = AgentPool({"agents": {"_model": {"model": model}}}, db="memory")

        async def draft() -> AgentDefinition:
            async with pool:
                return await self._draft_and_confirm(pool, f"Write it to {config}?")

        agent = process.run(draft())
        files = {config: _manifest_yaml(agent, model)}
        if agent.alert and agent.alert.webhook:
            quoted = agent.alert.webhook.replace("\\", "%5C").replace("'", "%27")
            files[dotenv] = f"{WEBHOOK_VARIABLE}='{quoted}'\n"
        write_new(files, private=[dotenv])
        console.print_result(f"Wrote {', '.join(map(str, files))}. Add its tools under `tools:`.")
        if agent.missing:
            console.print_result(f"Set {WEBHOOK_VARIABLE} to the webhook that gets its alerts.")
        _print_next_steps(config, agent)

    async def _draft_and_confirm(self, pool: AgentPool, question: str) -> AgentDefinition:
        draft = await pool.service.draft_agent(pool.service.local_caller, self._description, self._timezone)
        console.print_result(_describe_draft(draft))
        if self._channel["webhook"] and not draft.agent.alert:
            console.print_note("The draft has no alert, so nothing will be sent to --webhook.")
        if not (self._agreed or await _confirm(question)):
            console.print_note("Nothing was saved. With --yes, the draft is saved without a question.")
            raise typer.Exit(1)
        alert = draft.agent.alert
        return draft.agent.model_copy(update={"alert": alert and alert.model_copy(update=self._channel)})


def _write_scaffold(folder: Path, template: str) -> None:
    if (scaffold := SCAFFOLDS.get(template)) is None:
        raise typer.BadParameter(f"choose from {', '.join(SCAFFOLDS)}.", param_hint="--template")
    files = {folder / name: text for name, text in scaffold.files.items()}
    write_new(files)
    config = shlex.quote(str(folder / scaffold.config))
    advice = f"{scaffold.prerequisite}, then try" if scaffold.prerequisite else "Try"
    console.print_result(f"Wrote {', '.join(map(str, files))}. {advice}:\n")
    console.print_result(f"  agentpool run {config} assistant {shlex.quote(scaffold.prompt)}")
    console.print_result(f"  agentpool chat {config}")
    console.print_result(f"  agentpool serve {config}")


def _reject_options(options: Mapping[str, object], reason: str) -> None:
    if name := next((name for name, value in options.items() if value), None):
        raise typer.BadParameter(reason, param_hint=f"--{name}")


def _validate_option(option: str, kind: Any, value: object) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter[Any](kind).validate_python(value)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise typer.BadParameter(message, param_hint=f"--{option}") from None


async def _confirm(question: str) -> bool:
    from agentpool_server.cli.terminal import LineReader

    try:
        return (await LineReader().ask(f"{question} [y/N] ")).lower() in ("y", "yes")
    except EOFError:
        return False


def _describe_draft(draft: Draft) -> str:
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
    return _to_yaml({key: value or "none" for key, value in shown.items()})


def _manifest_yaml(agent: AgentDefinition, model: str) -> str:
    from agentpool.manifest.document import DocumentReader
    from agentpool.manifest.variables import escape_variables

    entry: dict[str, Any] = {"description": agent.description, "model": model, "system_prompt": agent.system_prompt}
    if response := agent.response:
        entry["output_type"] = response.model_dump(mode="json", exclude_defaults=True)
    if schedule := agent.schedule:
        trigger = {"type": "time", "schedule": schedule.cron, "timezone": schedule.timezone, "prompt": schedule.prompt}
        entry["triggers"] = [trigger]
    # Text that a model wrote must not read the environment when the manifest is loaded.
    entry = escape_variables(DocumentReader([]).read_data(entry)).to_python()
    if alert := agent.alert:
        condition = alert.model_dump(include={"metric", "operator", "threshold", "format"})
        entry["alerts"] = [{**condition, "webhook": f"${{{WEBHOOK_VARIABLE}}}"}]
    return _to_yaml({"agents": {agent.name: entry}})


def _to_yaml(data: object) -> str:
    import yaml

    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=110)


def _print_next_steps(config: Path, agent: AgentDefinition) -> None:
    path, prompt = shlex.quote(str(config)), agent.schedule.prompt if agent.schedule else "Hello"
    console.print_result(f"Try:\n\n  agentpool run {path} {agent.name} {shlex.quote(prompt)}\n  agentpool serve {path}")
