"""The read-only routes that a client loads on startup: agents, models, commands, skills, MCP servers and folders.

The routes under `/api/` are OpenCode's newer API, which wraps each list with the client's location.
"""

from __future__ import annotations

import asyncio
from typing import Any, Literal

from pydantic import Field

from agentpool_server.protocols.opencode.request import Handler, OpenCodeModel, OpenCodeRequest, OpenCodeRoutes
from agentpool_server.protocols.opencode.views import OWN_MODEL, PROJECT, PROVIDER, VERSION, Json, without_none

routes = OpenCodeRoutes()

# Clients request all of these. Apart from the health check, they are features that only OpenCode's own server has.
_CONSTANT_RESPONSES: dict[str, Any] = {
    "/global/health": {"healthy": True, "version": VERSION},
    "/experimental/capabilities": {"backgroundSubagents": False},
    "/experimental/console": {"consoleManagedProviders": [], "switchableOrgCount": 0},
    "/experimental/resource": {},
    "/experimental/workspace": [],
    "/experimental/workspace/status": [],
    "/provider/auth": {},
    "/formatter": [],
    "/lsp": [],
    "/vcs": {},
}
_PLAIN_REQUEST: Json = {"headers": {}, "body": {}}
_NATIVE_API: Json = {"type": "native", "settings": {}}
_CONNECTED: Json = {"status": "connected"}
_FAILED: Json = {"status": "failed", "error": "It cannot be reached. The server's log has the details."}


class FileSearchQuery(OpenCodeModel):
    query: str = ""
    type: Literal["file", "directory"] | None = None
    dirs: bool = True
    limit: int = Field(default=50, gt=0)


@routes.on("GET", "/agent")
async def agents(request: OpenCodeRequest) -> list[Json]:
    """The default node comes first, because a client starts with the first agent."""
    nodes = {node.name: node for node in (request.nodes.default, *request.nodes.values())}
    return [
        without_none(name=name, description=node.description, mode="primary", permission=[], options={})
        for name, node in nodes.items()
    ]


@routes.on("GET", "/config")
async def config(request: OpenCodeRequest) -> Json:
    return {"default_agent": request.nodes.default.name, "model": f"{PROVIDER}/{OWN_MODEL}", "share": "disabled"}


@routes.on("GET", "/config/providers")
async def configured_providers(request: OpenCodeRequest) -> Json:
    return {"providers": [_provider(request)], "default": {PROVIDER: OWN_MODEL}}


@routes.on("GET", "/provider")
async def providers(request: OpenCodeRequest) -> Json:
    return {"all": [_provider(request)], "default": {PROVIDER: OWN_MODEL}, "connected": [PROVIDER]}


@routes.on("GET", "/command")
async def commands(request: OpenCodeRequest) -> list[Json]:
    """Omits the built-in `/compact`, since clients have their own, and adds `/steer`."""
    listed = {c.name: c.description for c in request.runs.commands_for(request.caller) if c.takes_arguments}
    listed.setdefault("steer", "Send a message to the turn that is under way")
    return [
        {"name": name, "description": description, "template": f"/{name} $ARGUMENTS", "hints": ["$ARGUMENTS"]}
        for name, description in listed.items()
    ]


@routes.on("GET", "/path")
async def paths(request: OpenCodeRequest) -> Json:
    directory = await request.directory()
    return {"home": "", "state": "", "config": "", "worktree": directory, "directory": directory}


@routes.on("GET", "/project/current")
async def project(request: OpenCodeRequest) -> Json:
    return {"id": PROJECT, "worktree": await request.directory(), "time": {"created": 0, "updated": 0}, "sandboxes": []}


@routes.on("GET", "/project")
async def projects(request: OpenCodeRequest) -> list[Json]:
    return [await project(request)]


@routes.on("GET", f"/project/{PROJECT}/directories")
async def directories(request: OpenCodeRequest) -> list[Json]:
    return [{"directory": await request.directory()}]


@routes.on("GET", "/api/location")
async def location(request: OpenCodeRequest) -> Json:
    directory = await request.directory()
    return {"directory": directory, "project": {"id": PROJECT, "directory": directory}}


async def api_agents(request: OpenCodeRequest) -> list[Json]:
    common: Json = {"mode": "primary", "hidden": False, "permissions": [], "request": _PLAIN_REQUEST}
    return [without_none(id=a["name"], description=a.get("description"), **common) for a in await agents(request)]


async def api_models(request: OpenCodeRequest) -> list[Json]:
    return [_api_model(model) for model in _provider(request)["models"].values()]


async def api_commands(request: OpenCodeRequest) -> list[Json]:
    fields = ("name", "description", "template")
    return [{field: command[field] for field in fields} for command in await commands(request)]


@routes.on("GET", "/skill")
async def skills(request: OpenCodeRequest) -> list[Json]:
    found = await request.service.skills(request.caller)
    return [
        {"name": name, "description": skill.description, "location": skill.uri, "content": skill.instructions}
        for name, skill in sorted(found.items())
    ]


@routes.on("GET", "/mcp")
async def mcp_servers(request: OpenCodeRequest) -> Json:
    states = await request.service.mcp_server_states(request.caller)
    return {name: _CONNECTED if is_up else _FAILED for name, is_up in states.items()}


@routes.on("GET", "/find/file")
async def find_files(request: OpenCodeRequest) -> list[str]:
    search, folder = request.query(FileSearchQuery), await request.folder()
    folders = search.type == "directory" or (search.dirs and search.type is None)
    found = await asyncio.to_thread(folder.find, search.query, limit=search.limit, folders=folders)
    return [name for name in found if search.type != "directory" or name.endswith("/")]


async def api_find_files(request: OpenCodeRequest) -> list[Json]:
    return [{"path": name, "type": "directory" if name.endswith("/") else "file"} for name in await find_files(request)]


def _with_location(list_items: Handler) -> Handler:
    async def handler(request: OpenCodeRequest) -> Json:
        return {"data": await list_items(request), "location": await location(request)}

    return handler


def _constant_handler(value: Any) -> Handler:
    async def handler(request: OpenCodeRequest) -> Any:
        return value

    return handler


_API_LISTS: dict[str, Handler] = {
    "agent": api_agents,
    "command": api_commands,
    "fs/find": api_find_files,
    "integration": _constant_handler([]),
    "model": api_models,
    "provider": _constant_handler([{"id": PROVIDER, "name": PROVIDER, "api": _NATIVE_API, "request": _PLAIN_REQUEST}]),
    "reference": _constant_handler([]),
    "skill": skills,
}
routes.update({("GET", f"/api/{path}"): _with_location(handler) for path, handler in _API_LISTS.items()})
routes.update({("GET", path): _constant_handler(value) for path, value in _CONSTANT_RESPONSES.items()})


def _provider(request: OpenCodeRequest) -> Json:
    variants = request.service.models_for(request.caller)
    names = {OWN_MODEL: "The agent's own model"} | {name: name for name in variants}
    models = {model_id: _model(model_id, name) for model_id, name in names.items()}
    return {"id": PROVIDER, "name": PROVIDER, "source": "config", "env": [], "options": {}, "models": models}


def _model(model_id: str, name: str) -> Json:
    """Prices and limits are reported as 0. For a limit of 0, a client hides its context usage."""
    text = {"text": True, "audio": False, "image": False, "video": False, "pdf": False}
    capabilities = {"temperature": False, "reasoning": True, "attachment": True, "toolcall": True, "interleaved": False}
    return {
        "id": model_id,
        "providerID": PROVIDER,
        "api": {"id": model_id, "url": "", "npm": ""},
        "name": name,
        "capabilities": {**capabilities, "input": {**text, "image": True, "pdf": True}, "output": text},
        "cost": {"input": 0, "output": 0, "cache": {"read": 0, "write": 0}},
        "limit": {"context": 0, "output": 0},
        "status": "active",
        "options": {},
        "headers": {},
        "release_date": "",
    }


def _api_model(model: Json) -> Json:
    capabilities = model["capabilities"]
    media = {
        direction: [kind for kind, supported in capabilities[direction].items() if supported]
        for direction in ("input", "output")
    }
    return {
        **{field: model[field] for field in ("id", "providerID", "name", "status", "limit")},
        "api": {"id": model["id"], **_NATIVE_API},
        "capabilities": {"tools": True, **media},
        "request": _PLAIN_REQUEST,
        "variants": [],
        "time": {"released": 0},
        "cost": [],
        "enabled": True,
    }
