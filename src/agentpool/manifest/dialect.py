"""Shorthands and older spellings, rewritten to the one form that the config models have.

An agent's `tools` and `toolsets`, as the one list that its config has.

MCP servers as Claude Code, Claude Desktop, Cursor and VS Code write them in their JSON files.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator
from io import StringIO
from itertools import pairwise
from pathlib import Path

from agentpool.errors import ManifestProblem
from agentpool.manifest.checks import find_cycles
from agentpool.manifest.document import MAX_DEPTH, DocumentItem, read_written
from agentpool.manifest.models import ProviderModelConfig, ScriptedRule
from agentpool.manifest.nodes import (
    END,
    START,
    AgentConfig,
    CapabilityConfig,
    CelCondition,
    ConnectionConfig,
    EdgeConfig,
    GraphConfig,
    ListenersConfig,
    MemberConfig,
    MiddlewareConfig,
    NodeConfig,
    handler_names,
)
from agentpool.manifest.prompts import CommandConfig, NamedPromptConfig, PromptVersionConfig, StaticPromptConfig
from agentpool.manifest.responses import InlineSchemaConfig, ResponseConfig, ResponseFieldConfig
from agentpool.manifest.root import Manifest
from agentpool.manifest.settings import StorageConfig
from agentpool.manifest.tools import FunctionToolConfig, SkillFoldersConfig, StdioMcpServerConfig, WorkerConfig
from agentpool.manifest.values import Config, suggest

_SHELLS = ("bash", "process_management", "execution")
_FILE_TOOLS = ("read", "grep", "list_directory")
_BUNDLES = ("file_access", "code", "search", "skills", "plan", "question", "resources")


def tool_list(agent: DocumentItem) -> DocumentItem:
    entries = [entry for key in ("tools", "toolsets") for entry in agent.get(key).as_list().elements]
    tools = [tool for entry in entries for tool in _functions(entry)]
    return agent.get("tools").holding([tool for index, tool in enumerate(tools) if not _is_covered(index, tools)])


def _functions(entry: DocumentItem) -> list[DocumentItem]:
    """The functions of an `import_tools` entry, each with the options that the entry sets for all."""
    if entry.get("type").text != "import_tools":
        return [entry]
    shared = entry.without("type", "tools").entries
    tools = [tool if tool.is_map else tool.under("import_path") for tool in entry.get("tools").as_list().elements]
    return [tool.holding(shared | tool.entries) for tool in tools or [entry.holding({})]]


def _is_covered(index: int, tools: list[DocumentItem]) -> bool:
    """Whether another toolset with the same options gives all that this one does."""
    kind = tools[index].get("type").text
    if kind in _SHELLS:
        wider = [tool for tool in tools[:index] if tool.get("type").text in _SHELLS]
    elif kind in _FILE_TOOLS:
        wider = [tool for tool in tools if tool.get("type").text == "file_access"]
    elif kind in _BUNDLES:
        wider = []
    else:
        return False
    wider += [tool for tool in tools[:index] if tool.get("type").text == kind]
    return tools[index].without("type").plain() in (tool.without("type").plain() for tool in wider)


WRAPPER_KEYS = ("mcpServers", "servers")
HTTP_TYPES = ("http", "streamableHttp", "streamable_http")
KEY_ALIASES = {"serverUrl": "url", "httpUrl": "url", "transport": "type"}
NOTE_KEYS = ("description", "gallery", "version")
"""These only describe a server to an editor's user."""

_EDITOR_VARIABLE = re.compile(
    r"(?<!\$)\$\{(?:(env|input):([\w.-]+)|(workspaceFolder(?:Basename)?|userHome|pathSeparator|/))\}"
)


def servers_by_name(servers: DocumentItem) -> dict[str, DocumentItem] | None:
    """The entries of a map of servers, or of a whole file that holds one. None for anything else."""
    for key in WRAPPER_KEYS:
        inner = servers.get(key)
        if inner.is_map and not _is_server(inner) and servers.entries.keys() <= {key, "inputs", "$schema"}:
            return inner.entries
    return servers.entries if servers.is_map and not _is_server(servers) else None


def joined(parent: DocumentItem, child: DocumentItem) -> DocumentItem | None:
    """The servers of an inherited file and of its heir, if one has a list and the other a map."""
    if not ((parent.is_list and child.is_map) or (parent.is_map and child.is_list)):
        return None
    return child.holding([*_as_list(parent), *_as_list(child)])


def _as_list(servers: DocumentItem) -> list[DocumentItem]:
    if (named := servers_by_name(servers)) is None:
        return servers.as_list().elements
    return [server.with_default("name", name) for name, server in named.items()]


def _is_server(item: DocumentItem) -> bool:
    return any(item.get(key).text is not None for key in ("command", "url", "type"))


def with_own_keys(server: DocumentItem) -> DocumentItem:
    """One server, with the manifest's spelling of each key."""
    if not server.is_map:
        return server
    for alias, key in KEY_ALIASES.items():
        if alias in server.entries and key not in server.entries:
            server = server.without(alias).with_entries({key: server.get(alias)})
    if (kind := server.get("type")).text in HTTP_TYPES:
        server = server.with_entries({"type": kind.holding("streamable-http")})
    if isinstance((disabled := server.get("disabled")).value, bool) and "enabled" not in server.entries:
        server = server.without("disabled").with_entries({"enabled": disabled.holding(not disabled.value)})
    return server.without(*NOTE_KEYS)


def with_own_variables(
    item: DocumentItem, folder: Path, problems: list[ManifestProblem], *, in_servers: bool = False
) -> DocumentItem:
    """The document, with editors' variables such as `${env:NAME}` under `mcp_servers` in the manifest's syntax."""
    if item.is_map:
        item = item.holding(
            {
                key: with_own_variables(entry, folder, problems, in_servers=in_servers or key == "mcp_servers")
                for key, entry in item.entries.items()
            }
        )
        return _with_env_file(item, folder, problems) if in_servers and _is_server(item) else item
    if not in_servers:
        return item
    if item.is_list:
        return item.holding(
            [with_own_variables(element, folder, problems, in_servers=True) for element in item.elements]
        )
    if not isinstance(item.value, str):
        return item

    def substitute(match: re.Match[str]) -> str:
        match match[1] or match[3]:
            case "env":
                return f"${{{match[2]}}}"
            case "input":  # the editor would ask its user
                return "${" + re.sub(r"\W", "_", match[2]).upper() + "}"
            case "workspaceFolder":
                return str(folder)
            case "workspaceFolderBasename":
                return folder.name
            case "userHome":
                return str(Path.home())
            case _:
                return os.sep

    return item.holding(_EDITOR_VARIABLE.sub(substitute, item.value))


def _with_env_file(server: DocumentItem, folder: Path, problems: list[ManifestProblem]) -> DocumentItem:
    """The variables of the server's `envFile` join its `env`, which goes first."""
    if (file := server.get("envFile")).text is None:
        return server
    from dotenv import dotenv_values

    try:
        values = dotenv_values(stream=StringIO(read_written(folder / file.text)))
    except (OSError, ValueError):
        problems.append(file.place.problem(f"cannot read {folder / file.text}; paths start at the manifest's folder"))
        values = {}
    added = {name: file.holding(value.replace("${", "$${")) for name, value in values.items() if value is not None}
    env = server.get("env")
    if env.is_map or env.value is None:
        env = env.holding(added | env.entries)
    return server.without("envFile").with_entries({"env": env})


PROVIDER_TYPES = {"string": "", "openai": "openai:", "anthropic": "anthropic:", "gemini": "google:"}
WORKER_TYPES = ("agent", "team", "acp_agent")

# The key that a bare string stands for.
SHORTHANDS: dict[type[Config], str] = {
    CapabilityConfig: "type",
    CelCondition: "expression",
    CommandConfig: "content",
    ConnectionConfig: "name",
    FunctionToolConfig: "import_path",
    MemberConfig: "name",
    MiddlewareConfig: "import_path",
    NamedPromptConfig: "content",
    PromptVersionConfig: "system_prompt",
    ResponseFieldConfig: "type",
    StaticPromptConfig: "content",
    WorkerConfig: "name",
}

# Keys that take a list, or its one element.
ONE_OR_MORE: dict[type[Config], tuple[str, ...]] = {
    AgentConfig: ("system_prompt",),
    EdgeConfig: ("from", "to"),
    ListenersConfig: tuple(ListenersConfig.model_fields),
    PromptVersionConfig: ("system_prompt",),
    ScriptedRule: ("call",),
}

# The type of a map that names none, by a key that it has. Failing that, it is the first of its union.
_IMPLIED_TYPES: dict[type[Config], dict[str, str]] = {
    InlineSchemaConfig: {"import_path": "import"},
    ProviderModelConfig: {"rules": "scripted", "models": "fallback"},
    StaticPromptConfig: {"path": "file", "reference": "library", "function": "function"},
    StdioMcpServerConfig: {"url": "streamable-http"},
}


class DialectRewriter:
    """The rewrites for one document. Each leaves alone what it does not recognise, for validation to report."""

    def __init__(self, document: DocumentItem, problems: list[ManifestProblem]) -> None:
        self._problems = problems
        self._responses = _named(document.get("responses")).entries
        self._skills = _skill_folders(document.get("skills")).get("paths")
        self._variants = dict(document.get("model_variants").entries)
        references = {name: list(_model_names(variant)) for name, variant in self._variants.items()}
        for cycle, place in find_cycles(references):
            problems.append(place.problem(f"a model variant refers to itself: {' -> '.join(cycle)}; break the loop"))
            self._variants |= {name: self._variants[name].silenced() for name in cycle}
        self._rewrites: dict[type[Config], Callable[[DocumentItem], DocumentItem]] = {
            AgentConfig: self._agent,
            FunctionToolConfig: self._tool,
            GraphConfig: _graph,
            Manifest: self._manifest,
            ProviderModelConfig: self._model,
            ResponseConfig: self._response,
            ResponseFieldConfig: self._response_field,
            SkillFoldersConfig: _skill_folders,
            StdioMcpServerConfig: self._mcp_server,
            StorageConfig: self._storage,
            WorkerConfig: _worker,
        }

    def rewrite(self, item: DocumentItem, family: type[Config]) -> DocumentItem:
        """Rewrite an item that stands where `family`, or a union that starts with it, is expected."""
        if item.text is not None and family in SHORTHANDS:
            item = item.under(SHORTHANDS[family])
        for key in ONE_OR_MORE.get(family, ()):
            if key in item.entries:
                item = item.with_entries({key: item.get(key).as_list()})
        if issubclass(family, NodeConfig) and "event_handlers" in item.entries:
            item = item.with_entries({"event_handlers": handler_names(item.get("event_handlers"), self._problems)})
        if (servers := servers_by_name(item.get("mcp_servers"))) is not None:
            named = [self._mcp_server(server).with_default("name", name) for name, server in servers.items()]
            item = item.with_entries({"mcp_servers": item.get("mcp_servers").holding(named)})
        if family in self._rewrites:
            item = self._rewrites[family](item)
        for key, kind in _IMPLIED_TYPES.get(family, {}).items():
            if key in item.entries:
                item = item.with_default("type", kind)
        return item

    def _refuse(self, item: DocumentItem, message: str) -> DocumentItem:
        if not item.reported:
            self._problems.append(item.place.problem(message))
        return item.silenced()

    def _manifest(self, item: DocumentItem) -> DocumentItem:
        graphs = item.get("graphs")
        for name, graph in graphs.entries.items():
            if graph.get("name").text not in (None, name):
                self._refuse(graph.get("name"), f"a graph is named by its key, '{name}'; remove its name")
        if (graph := item.get("graph")).value is not None and (graphs.is_map or graphs.value is None):
            name = graph.get("name").text or "graph"
            if name in graphs.entries:
                self._refuse(graph.get("name"), f"'{name}' already names a graph; rename one of them")
            graphs = graphs.with_entries({name: graph})
        return item.without("graph").with_entries(
            {
                "agents": self._heirs(item.get("agents")),
                "graphs": _named(graphs),
                "responses": _named(item.get("responses")),
            }
        )

    def _heirs(self, agents: DocumentItem) -> DocumentItem:
        """The agents, each with the keys that it `inherits` from another and does not set itself."""
        written = agents.entries
        parents = {name: agent.get("inherits") for name, agent in written.items() if "inherits" in agent.entries}
        for cycle, place in find_cycles({name: [parent] for name, parent in parents.items()}):
            self._problems.append(place.problem(f"an agent inherits from itself: {' -> '.join(cycle)}; break the loop"))
        heirs: dict[str, DocumentItem] = {}
        for name in parents:
            heir, lineage = written[name], [name]
            while (parent := heir.get("inherits")).value is not None and not heir.reported:
                if parent.text in lineage:
                    heir = heir.silenced()
                elif len(lineage) > MAX_DEPTH:
                    self._refuse(parent, f"agents inherit more than {MAX_DEPTH} deep here; shorten the chain")
                    heir = heir.silenced()
                elif parent.text in written:
                    lineage.append(parent.text)
                    heir = heir.holding(written[parent.text].entries | heir.without("inherits").entries)
                else:
                    self._refuse(parent, f"no agent is named '{parent.text}'; {suggest(parent.text or '', written)}")
                    heir = heir.silenced()
            heirs[name] = heir.without("inherits")
        return agents.with_entries(heirs) if heirs else agents

    def _agent(self, item: DocumentItem) -> DocumentItem:
        if item.get("type").text == "acp" and (provider := item.get("provider")).text == "registry":
            self._refuse(provider, "the provider 'registry' is not supported; name the program in 'command'")
            return item.silenced()
        return _agent(item)

    def _tool(self, item: DocumentItem) -> DocumentItem:
        if item.get("type").text == "skills" and item.get("paths").value is None and self._skills.value is not None:
            return item.with_entries({"paths": self._skills})
        return item

    def _model(self, item: DocumentItem) -> DocumentItem:
        while item.text in self._variants and not item.reported:
            item = self._variants[item.text]
        if item.text == "scripted":
            return item.under("type")
        if item.text is not None:
            if ":" in item.text or item.unexpanded:
                return item.under("identifier")
            advice = suggest(item.text, [*self._variants, "scripted"])
            return self._refuse(item, f"'{item.text}' is neither provider:model nor a model variant; {advice}")
        if (prefix := PROVIDER_TYPES.get(item.get("type").text or "")) is None:
            return item
        if (identifier := item.get("identifier")).text and not identifier.unexpanded:
            item = item.with_entries({"identifier": identifier.holding(prefix + identifier.text.removeprefix(prefix))})
        return item.without("type")

    def _response(self, item: DocumentItem) -> DocumentItem:
        if item.text is None:
            return item
        if item.unexpanded:
            return item.holding(None)
        if item.text in self._responses:
            return self._responses[item.text]
        return self._refuse(item, f"no response is named '{item.text}'; {suggest(item.text, self._responses)}")

    def _response_field(self, item: DocumentItem) -> DocumentItem:
        constraints = item.get("constraints")
        if not constraints.is_map:
            return item
        limits = {"values" if key == "enum" else key: limit for key, limit in constraints.entries.items()}
        for key in limits.keys() & item.entries.keys():
            self._refuse(limits[key], f"'{key}' is also set outside 'constraints'; keep one of them")
        return item.without("constraints").with_entries(limits)

    def _mcp_server(self, item: DocumentItem) -> DocumentItem:
        item = with_own_keys(item)
        if item.text is not None and item.text.startswith(("http://", "https://")):
            item = item.under("url")
        elif item.text is not None:
            try:
                words = [item.holding(word) for word in shlex.split(item.text.replace("\\", "\\\\"))]
            except ValueError:
                return self._refuse(item, "this command has an unclosed quote; close it, or write {command, args}")
            return item.holding({"command": words[0] if words else item.holding(""), "args": item.holding(words[1:])})
        is_sse = (item.get("url").text or "").partition("?")[0].rstrip("/").endswith("/sse")
        return item.with_default("type", "sse") if is_sse else item

    def _storage(self, item: DocumentItem) -> DocumentItem:
        providers = item.get("providers")
        if not providers.is_list:
            return item
        item = item.without("providers")
        for provider in providers.elements:
            kind = provider.get("type")
            if kind.text not in ("sql", "memory"):
                self._refuse(kind, f"the storage provider '{kind.text or ''}' is not supported; use sql or memory")
            elif "url" in item.entries:
                self._refuse(provider, "more than one database is not supported; keep one")
            else:
                # Any other key of the provider moves up too, to be reported there.
                item = item.with_entries(
                    {"url": kind if kind.text == "memory" else provider.get("url")} | provider.without("type").entries
                )
        return item


def _named(collection: DocumentItem) -> DocumentItem:
    if not collection.is_map:
        return collection
    return collection.holding({name: item.with_default("name", name) for name, item in collection.entries.items()})


def _model_names(item: DocumentItem) -> Iterator[DocumentItem]:
    if item.text is not None:
        yield item
    for model in item.get("models").elements:
        yield from _model_names(model)


def _agent(item: DocumentItem) -> DocumentItem:
    if item.get("type").text == "acp" and "env_vars" in item.entries:
        older, env = item.get("env_vars"), item.get("env")
        if older.is_map and env.is_map:
            return item.without("env_vars").with_entries({"env": older.with_entries(env.entries)})
        if env.value is None:
            return item.without("env_vars").with_entries({"env": older})
    if not item.is_map or item.get("type").text not in (None, "native"):
        return item
    prompts = [part for key in ("system_prompt", "system_prompts") for part in item.get(key).as_list().elements]
    return item.without("system_prompts", "toolsets").with_entries(
        {"system_prompt": item.get("system_prompt").holding(prompts), "tools": tool_list(item)}
    )


def _skill_folders(item: DocumentItem) -> DocumentItem:
    return item.under("paths") if item.is_list else item


def _worker(item: DocumentItem) -> DocumentItem:
    return item.without("type") if item.get("type").text in WORKER_TYPES else item


def _graph(item: DocumentItem) -> DocumentItem:
    if not item.is_map or item.get("edges").value not in (None, []):
        return item
    ids = [step.get("id") for step in item.get("steps").elements if step.get("id").text]
    place = item.start
    stops = [DocumentItem(START, place), *ids, DocumentItem(END, place)]
    edges = [DocumentItem({"from": source, "to": target}, target.place) for source, target in pairwise(stops)]
    return item.with_entries({"edges": DocumentItem(edges, place)})
