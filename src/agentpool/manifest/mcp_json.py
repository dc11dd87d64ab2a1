"""MCP servers as Claude Code, Claude Desktop, Cursor and VS Code write them in their JSON files."""

from __future__ import annotations

import os
import re
from io import StringIO
from pathlib import Path

from agentpool.errors import ManifestProblem
from agentpool.manifest.encoding import read_written
from agentpool.manifest.tree import DocumentItem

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
