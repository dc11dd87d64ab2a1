"""The manifest's shorthands and alternative spellings, and their rewriting to the form of the config models."""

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
from agentpool.manifest.document import MAX_DEPTH, DocumentItem, DocumentReader, read_text_file
from agentpool.manifest.knowledge import EmbedderConfig, KnowledgeBaseConfig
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
)
from agentpool.manifest.prompts import CommandConfig, NamedPromptConfig, PromptVersionConfig, StaticPromptConfig
from agentpool.manifest.responses import InlineSchemaConfig, ResponseConfig, ResponseFieldConfig
from agentpool.manifest.root import Manifest
from agentpool.manifest.settings import StorageConfig
from agentpool.manifest.tools import (
    FunctionToolConfig,
    KnowledgeToolConfig,
    SandboxConfig,
    SkillFoldersConfig,
    StdioMcpServerConfig,
    WorkerConfig,
    is_url,
)
from agentpool.manifest.values import Config, suggest

ANCHOR_PREFIXES = ("x-", "_", ".")
"""Top-level keys with these prefixes only hold YAML anchors, and are ignored."""

PROVIDER_TYPES = {"string": "", "openai": "openai:", "anthropic": "anthropic:", "gemini": "google:"}
WORKER_TYPES = ("agent", "team", "acp_agent")

# The key that a bare string is shorthand for.
SHORTHANDS: dict[type[Config], str] = {
    CapabilityConfig: "type",
    CelCondition: "expression",
    CommandConfig: "content",
    ConnectionConfig: "name",
    EmbedderConfig: "identifier",
    FunctionToolConfig: "import_path",
    MemberConfig: "name",
    MiddlewareConfig: "import_path",
    NamedPromptConfig: "content",
    PromptVersionConfig: "system_prompt",
    ResponseFieldConfig: "type",
    SandboxConfig: "mode",
    StaticPromptConfig: "content",
    WorkerConfig: "name",
}

# Keys that take a list, or its one element.
ONE_OR_MORE: dict[type[Config], tuple[str, ...]] = {
    AgentConfig: ("system_prompt",),
    EdgeConfig: ("from", "to"),
    KnowledgeBaseConfig: ("paths",),
    KnowledgeToolConfig: ("bases",),
    ListenersConfig: tuple(ListenersConfig.model_fields),
    PromptVersionConfig: ("system_prompt",),
    ScriptedRule: ("call",),
}

# For a map without `type`, the type that each key implies. The default is the first member of the union.
_IMPLIED_TYPES: dict[type[Config], dict[str, str]] = {
    InlineSchemaConfig: {"import_path": "import"},
    ProviderModelConfig: {"rules": "scripted", "models": "fallback"},
    StaticPromptConfig: {"path": "file", "reference": "library", "function": "function"},
    StdioMcpServerConfig: {"url": "streamable-http"},
}

_SHELLS = ("bash", "process_management", "execution")
_FILE_TOOLS = ("read", "grep", "list_directory")
_BUNDLES = ("file_access", "code", "search", "skills", "plan", "question", "resources")

# MCP servers as Claude Code, Claude Desktop, Cursor and VS Code write them in their JSON files.
WRAPPER_KEYS = ("mcpServers", "servers")
HTTP_TYPES = ("http", "streamableHttp", "streamable_http")
KEY_ALIASES = {"serverUrl": "url", "httpUrl": "url", "transport": "type"}
NOTE_KEYS = ("description", "gallery", "version")
"""Keys that only describe a server in an editor's UI, and are dropped."""
_EDITOR_VARIABLE = re.compile(
    r"(?<!\$)\$\{(?:(env|input):([\w.-]+)|(workspaceFolder(?:Basename)?|userHome|pathSeparator|/))\}"
)
_UNSUPPORTED_HANDLER = "this event handler is not supported, and is ignored; use simple, detailed or 'listeners'"


class DialectRewriter:
    """Rewrites the items of one document. Anything unrecognised is left as it is, for validation to report."""

    def __init__(self, document: DocumentItem, problems: list[ManifestProblem]) -> None:
        self._problems = problems
        self._responses = _name_by_key(document.get("responses")).entries
        self._skills = _wrap_skill_paths(document.get("skills")).get("paths")
        self._variants = dict(document.get("model_variants").entries)
        references = {name: list(_model_names(variant)) for name, variant in self._variants.items()}
        for cycle, position in find_cycles(references):
            problems.append(position.problem(f"a model variant refers to itself: {' -> '.join(cycle)}; break the loop"))
            self._variants |= {name: self._variants[name].as_reported() for name in cycle}
        self._rewrites: dict[type[Config], Callable[[DocumentItem], DocumentItem]] = {
            AgentConfig: self._rewrite_agent,
            FunctionToolConfig: self._rewrite_tool,
            GraphConfig: _add_default_edges,
            Manifest: self._rewrite_manifest,
            ProviderModelConfig: self._rewrite_model,
            ResponseConfig: self._rewrite_response,
            ResponseFieldConfig: self._rewrite_response_field,
            SkillFoldersConfig: _wrap_skill_paths,
            StdioMcpServerConfig: self._rewrite_mcp_server,
            StorageConfig: self._rewrite_storage,
            WorkerConfig: _drop_worker_type,
        }

    def rewrite(self, item: DocumentItem, family: type[Config]) -> DocumentItem:
        """Rewrite an item whose expected type is `family`, or a union that starts with `family`."""
        if item.text is not None and family in SHORTHANDS:
            item = item.wrapped_in(SHORTHANDS[family])
        for key in ONE_OR_MORE.get(family, ()):
            if key in item.entries:
                item = item.with_entries({key: item.get(key).as_list()})
        if issubclass(family, NodeConfig) and "event_handlers" in item.entries:
            item = item.with_entries(
                {"event_handlers": _event_handler_names(item.get("event_handlers"), self._problems)}
            )
        if (servers := _servers_by_name(item.get("mcp_servers"))) is not None:
            named = [self._rewrite_mcp_server(server).with_default("name", name) for name, server in servers.items()]
            item = item.with_entries({"mcp_servers": item.get("mcp_servers").with_value(named)})
        if family in self._rewrites:
            item = self._rewrites[family](item)
        for key, kind in _IMPLIED_TYPES.get(family, {}).items():
            if key in item.entries:
                item = item.with_default("type", kind)
        return item

    def _report(self, item: DocumentItem, message: str) -> DocumentItem:
        if not item.reported:
            self._problems.append(item.position.problem(message))
        return item.as_reported()

    def _rewrite_manifest(self, item: DocumentItem) -> DocumentItem:
        graphs = item.get("graphs")
        for name, graph in graphs.entries.items():
            if graph.get("name").text not in (None, name):
                self._report(graph.get("name"), f"a graph is named by its key, '{name}'; remove its name")
        if (graph := item.get("graph")).value is not None and (graphs.is_map or graphs.value is None):
            name = graph.get("name").text or "graph"
            if name in graphs.entries:
                self._report(graph.get("name"), f"'{name}' already names a graph; rename one of them")
            graphs = graphs.with_entries({name: graph})
        return item.without("graph").with_entries(
            {
                "agents": self._resolve_inherits(item.get("agents")),
                "graphs": _name_by_key(graphs),
                "responses": _name_by_key(item.get("responses")),
            }
        )

    def _resolve_inherits(self, agents: DocumentItem) -> DocumentItem:
        """Resolve `inherits`: each agent gets its parent's keys, except those that it sets itself."""
        written = agents.entries
        parents = {name: agent.get("inherits") for name, agent in written.items() if "inherits" in agent.entries}
        for cycle, position in find_cycles({name: [parent] for name, parent in parents.items()}):
            self._problems.append(
                position.problem(f"an agent inherits from itself: {' -> '.join(cycle)}; break the loop")
            )
        resolved: dict[str, DocumentItem] = {}
        for name in parents:
            child, ancestry = written[name], [name]
            while (parent := child.get("inherits")).value is not None and not child.reported:
                if parent.text in ancestry:
                    child = child.as_reported()
                elif len(ancestry) > MAX_DEPTH:
                    self._report(parent, f"agents inherit more than {MAX_DEPTH} deep here; shorten the chain")
                    child = child.as_reported()
                elif parent.text in written:
                    ancestry.append(parent.text)
                    child = child.with_value(written[parent.text].entries | child.without("inherits").entries)
                else:
                    self._report(parent, f"no agent is named '{parent.text}'; {suggest(parent.text or '', written)}")
                    child = child.as_reported()
            resolved[name] = child.without("inherits")
        return agents.with_entries(resolved) if resolved else agents

    def _rewrite_agent(self, item: DocumentItem) -> DocumentItem:
        if item.get("type").text == "acp" and (provider := item.get("provider")).text == "registry":
            self._report(provider, "the provider 'registry' is not supported; name the program in 'command'")
            return item.as_reported()
        return _merge_agent_aliases(item)

    def _rewrite_tool(self, item: DocumentItem) -> DocumentItem:
        if item.get("type").text == "skills" and item.get("paths").value is None and self._skills.value is not None:
            return item.with_entries({"paths": self._skills})
        return item

    def _rewrite_model(self, item: DocumentItem) -> DocumentItem:
        while item.text in self._variants and not item.reported:
            item = self._variants[item.text]
        if item.text == "scripted":
            return item.wrapped_in("type")
        if item.text is not None:
            if ":" in item.text or item.unexpanded:
                return item.wrapped_in("identifier")
            advice = suggest(item.text, [*self._variants, "scripted"])
            return self._report(item, f"'{item.text}' is neither provider:model nor a model variant; {advice}")
        if (prefix := PROVIDER_TYPES.get(item.get("type").text or "")) is None:
            return item
        if (identifier := item.get("identifier")).text and not identifier.unexpanded:
            item = item.with_entries(
                {"identifier": identifier.with_value(prefix + identifier.text.removeprefix(prefix))}
            )
        return item.without("type")

    def _rewrite_response(self, item: DocumentItem) -> DocumentItem:
        if item.text is None:
            return item
        if item.unexpanded:
            return item.with_value(None)
        if item.text in self._responses:
            return self._responses[item.text]
        return self._report(item, f"no response is named '{item.text}'; {suggest(item.text, self._responses)}")

    def _rewrite_response_field(self, item: DocumentItem) -> DocumentItem:
        constraints = item.get("constraints")
        if not constraints.is_map:
            return item
        limits = {"values" if key == "enum" else key: limit for key, limit in constraints.entries.items()}
        for key in limits.keys() & item.entries.keys():
            self._report(limits[key], f"'{key}' is also set outside 'constraints'; keep one of them")
        return item.without("constraints").with_entries(limits)

    def _rewrite_mcp_server(self, item: DocumentItem) -> DocumentItem:
        item = _translate_server_keys(item)
        if item.text is not None and is_url(item.text):
            item = item.wrapped_in("url")
        elif item.text is not None:
            try:
                words = [item.with_value(word) for word in shlex.split(item.text.replace("\\", "\\\\"))]
            except ValueError:
                return self._report(item, "this command has an unclosed quote; close it, or write {command, args}")
            return item.with_value(
                {"command": words[0] if words else item.with_value(""), "args": item.with_value(words[1:])}
            )
        is_sse = (item.get("url").text or "").partition("?")[0].rstrip("/").endswith("/sse")
        return item.with_default("type", "sse") if is_sse else item

    def _rewrite_storage(self, item: DocumentItem) -> DocumentItem:
        providers = item.get("providers")
        if not providers.is_list:
            return item
        item = item.without("providers")
        for provider in providers.elements:
            kind = provider.get("type")
            if kind.text not in ("sql", "memory"):
                self._report(kind, f"the storage provider '{kind.text or ''}' is not supported; use sql or memory")
            elif "url" in item.entries:
                self._report(provider, "more than one database is not supported; keep one")
            else:
                # The provider's other keys move up too, so that validation reports them.
                item = item.with_entries(
                    {"url": kind if kind.text == "memory" else provider.get("url")} | provider.without("type").entries
                )
        return item


def translate_editor_settings(item: DocumentItem, folder: Path, reader: DocumentReader) -> DocumentItem:
    """Under every `mcp_servers` key, translate editors' variables such as `${env:NAME}`, and read each `envFile`."""

    def substitute(match: re.Match[str]) -> str:
        match match[1] or match[3]:
            case "env":
                return f"${{{match[2]}}}"
            case "input":  # an editor would prompt for this; here it comes from the environment
                return "${" + re.sub(r"\W", "_", match[2]).upper() + "}"
            case "workspaceFolder":
                return str(folder)
            case "workspaceFolderBasename":
                return folder.name
            case "userHome":
                return str(Path.home())
            case _:
                return os.sep

    def translate(key: str, entry: DocumentItem) -> DocumentItem:
        if key != "mcp_servers":
            return translate_editor_settings(entry, folder, reader)
        return _read_env_files(entry.map_strings(lambda text: _EDITOR_VARIABLE.sub(substitute, text)), folder, reader)

    return item.with_value({key: translate(key, entry) for key, entry in item.entries.items()}) if item.is_map else item


def join_mcp_servers(parent: DocumentItem, child: DocumentItem) -> DocumentItem | None:
    """Concatenate an inherited file's MCP servers and the child's, if one has a list and the other a map."""
    if not ((parent.is_list and child.is_map) or (parent.is_map and child.is_list)):
        return None
    return child.with_value([*_server_list(parent), *_server_list(child)])


def _merge_tool_lists(agent: DocumentItem) -> DocumentItem:
    """An agent's `tools` and `toolsets` as one list, without redundant toolsets."""
    entries = [entry for key in ("tools", "toolsets") for entry in agent.get(key).as_list().elements]
    tools = [tool for entry in entries for tool in _expand_import_tools(entry)]
    return agent.get("tools").with_value([tool for index, tool in enumerate(tools) if not _is_redundant(index, tools)])


def _expand_import_tools(entry: DocumentItem) -> list[DocumentItem]:
    """Expand an `import_tools` entry into its functions, each with the entry's shared options."""
    if entry.get("type").text != "import_tools":
        return [entry]
    shared = entry.without("type", "tools").entries
    tools = [tool if tool.is_map else tool.wrapped_in("import_path") for tool in entry.get("tools").as_list().elements]
    return [tool.with_value(shared | tool.entries) for tool in tools or [entry.with_value({})]]


def _is_redundant(index: int, tools: list[DocumentItem]) -> bool:
    """Whether another toolset with the same options already provides all of this toolset's tools."""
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
    return tools[index].without("type").to_python() in (tool.without("type").to_python() for tool in wider)


def _servers_by_name(servers: DocumentItem) -> dict[str, DocumentItem] | None:
    """The entries of a map of MCP servers, or of an editor's JSON file that wraps one. Otherwise None."""
    for key in WRAPPER_KEYS:
        inner = servers.get(key)
        if inner.is_map and not _is_server(inner) and servers.entries.keys() <= {key, "inputs", "$schema"}:
            return inner.entries
    return servers.entries if servers.is_map and not _is_server(servers) else None


def _server_list(servers: DocumentItem) -> list[DocumentItem]:
    if (named := _servers_by_name(servers)) is None:
        return servers.as_list().elements
    return [server.with_default("name", name) for name, server in named.items()]


def _is_server(item: DocumentItem) -> bool:
    return any(item.get(key).text is not None for key in ("command", "url", "type"))


def _translate_server_keys(server: DocumentItem) -> DocumentItem:
    """Translate an editor's keys for one MCP server to the manifest's."""
    if not server.is_map:
        return server
    for alias, key in KEY_ALIASES.items():
        if alias in server.entries and key not in server.entries:
            server = server.without(alias).with_entries({key: server.get(alias)})
    if (kind := server.get("type")).text in HTTP_TYPES:
        server = server.with_entries({"type": kind.with_value("streamable-http")})
    if isinstance((disabled := server.get("disabled")).value, bool) and "enabled" not in server.entries:
        server = server.without("disabled").with_entries({"enabled": disabled.with_value(not disabled.value)})
    return server.without(*NOTE_KEYS)


def _read_env_files(server: DocumentItem, folder: Path, reader: DocumentReader) -> DocumentItem:
    """Merge the `envFile` of a server, or of each server in a list or map, into its `env`. `env` takes precedence."""
    if server.is_list:
        return server.with_value([_read_env_files(element, folder, reader) for element in server.elements])
    if server.is_map and not _is_server(server):
        return server.with_value({key: _read_env_files(entry, folder, reader) for key, entry in server.entries.items()})
    if (file := server.get("envFile")).text is None:
        return server
    from dotenv import dotenv_values

    reader.files.append(path := folder / file.text)
    try:
        values = dotenv_values(stream=StringIO(read_text_file(path)))
    except (OSError, ValueError):
        reader.problems.append(file.position.problem(f"cannot read {path}; paths start at the manifest's folder"))
        values = {}
    added = {name: file.with_value(value.replace("${", "$${")) for name, value in values.items() if value is not None}
    env = server.get("env")
    if env.is_map or env.value is None:
        env = env.with_value(added | env.entries)
    return server.without("envFile").with_entries({"env": env})


def _name_by_key(collection: DocumentItem) -> DocumentItem:
    if not collection.is_map:
        return collection
    return collection.with_value({name: item.with_default("name", name) for name, item in collection.entries.items()})


def _model_names(item: DocumentItem) -> Iterator[DocumentItem]:
    if item.text is not None:
        yield item
    for model in item.get("models").elements:
        yield from _model_names(model)


def _merge_agent_aliases(item: DocumentItem) -> DocumentItem:
    if item.get("type").text == "acp" and "env_vars" in item.entries:
        alias, env = item.get("env_vars"), item.get("env")
        if alias.is_map and env.is_map:
            return item.without("env_vars").with_entries({"env": alias.with_entries(env.entries)})
        if env.value is None:
            return item.without("env_vars").with_entries({"env": alias})
    if not item.is_map or item.get("type").text not in (None, "native"):
        return item
    prompts = [part for key in ("system_prompt", "system_prompts") for part in item.get(key).as_list().elements]
    return item.without("system_prompts", "toolsets").with_entries(
        {"system_prompt": item.get("system_prompt").with_value(prompts), "tools": _merge_tool_lists(item)}
    )


def _event_handler_names(handlers: DocumentItem, problems: list[ManifestProblem]) -> DocumentItem:
    """The names of the built-in event handlers. Others only observe, so they are dropped with a warning."""
    names: list[DocumentItem] = []
    for entry in handlers.as_list().elements:
        named = entry.with_default("handler", "simple")
        if entry.text is not None and entry.text.isidentifier():
            names.append(entry)
        elif entry.get("type").text in (None, "builtin") and named.without("type").entries.keys() == {"handler"}:
            names.append(named.get("handler"))
        else:
            problems.append(entry.position.problem(_UNSUPPORTED_HANDLER, "warning"))
    return handlers.with_value(names)


def _wrap_skill_paths(item: DocumentItem) -> DocumentItem:
    return item.wrapped_in("paths") if item.is_list else item


def _drop_worker_type(item: DocumentItem) -> DocumentItem:
    return item.without("type") if item.get("type").text in WORKER_TYPES else item


def _add_default_edges(item: DocumentItem) -> DocumentItem:
    if not item.is_map or item.get("edges").value not in (None, []):
        return item
    ids = [step.get("id") for step in item.get("steps").elements if step.get("id").text]
    position = item.start
    stops = [DocumentItem(START, position), *ids, DocumentItem(END, position)]
    edges = [DocumentItem({"from": source, "to": target}, target.position) for source, target in pairwise(stops)]
    return item.with_entries({"edges": DocumentItem(edges, position)})
