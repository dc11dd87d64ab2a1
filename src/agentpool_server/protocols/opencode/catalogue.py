"""What a client asks for as it starts: the agents, the models, the commands, and where it is.

The skills and MCP servers of the agents that a caller may use.
"""

from __future__ import annotations

import asyncio
from typing import Any, Literal

from pydantic import Field

from agentpool.service import MAIN_FILE
from agentpool_server.protocols.opencode.request import Handler, OpenCodeBody, OpenCodeRequest, OpenCodeRoutes
from agentpool_server.protocols.opencode.views import OWN_MODEL, PROJECT, PROVIDER, VERSION, Json, present

routes = OpenCodeRoutes()

# A client asks for all of these. They are features of OpenCode's own server, of which this one has none.
_FIXED: dict[str, Any] = {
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
_NOTHING_AT = ("/api/integration", "/api/reference")
_PLAIN_REQUEST: Json = {"headers": {}, "body": {}}
_NATIVE_API: Json = {"type": "native", "settings": {}}


class FileSearchQuery(OpenCodeBody):
    query: str = ""
    type: Literal["file", "directory"] | None = None
    dirs: bool = True
    limit: int = Field(default=50, gt=0)


@routes.on("GET", "/agent")
async def agents(visit: OpenCodeRequest) -> list[Json]:
    """The default comes first, and a client starts with that."""
    nodes = {node.name: node for node in (visit.nodes.default, *visit.nodes.values())}
    return [
        present(name=name, description=node.description, mode="primary", permission=[], options={})
        for name, node in nodes.items()
    ]


@routes.on("GET", "/config")
async def config(visit: OpenCodeRequest) -> Json:
    return {"default_agent": visit.nodes.default.name, "model": f"{PROVIDER}/{OWN_MODEL}", "share": "disabled"}


@routes.on("GET", "/config/providers")
async def configured_providers(visit: OpenCodeRequest) -> Json:
    return {"providers": [_provider(visit)], "default": {PROVIDER: OWN_MODEL}}


@routes.on("GET", "/provider")
async def providers(visit: OpenCodeRequest) -> Json:
    return {"all": [_provider(visit)], "default": {PROVIDER: OWN_MODEL}, "connected": [PROVIDER]}


@routes.on("GET", "/command")
async def commands(visit: OpenCodeRequest) -> list[Json]:
    """Without the built-in `/compact`, which a client has of its own."""
    return [
        {"name": name, "description": description, "template": f"/{name} $ARGUMENTS", "hints": ["$ARGUMENTS"]}
        for name, description, takes_arguments in visit.service.runs.commands_for(visit.caller)
        if takes_arguments
    ]


@routes.on("GET", "/path")
async def paths(visit: OpenCodeRequest) -> Json:
    directory = await visit.directory()
    return {"home": "", "state": "", "config": "", "worktree": directory, "directory": directory}


@routes.on("GET", "/project/current")
async def project(visit: OpenCodeRequest) -> Json:
    return {"id": PROJECT, "worktree": await visit.directory(), "time": {"created": 0, "updated": 0}, "sandboxes": []}


@routes.on("GET", "/project")
async def projects(visit: OpenCodeRequest) -> list[Json]:
    return [await project(visit)]


@routes.on("GET", f"/project/{PROJECT}/directories")
async def directories(visit: OpenCodeRequest) -> list[Json]:
    return [{"directory": await visit.directory()}]


@routes.on("GET", "/api/location")
async def location(visit: OpenCodeRequest) -> Json:
    directory = await visit.directory()
    return {"directory": directory, "project": {"id": PROJECT, "directory": directory}}


@routes.on("GET", "/api/agent")
async def agents_here(visit: OpenCodeRequest) -> Json:
    common: Json = {"mode": "primary", "hidden": False, "permissions": [], "request": _PLAIN_REQUEST}
    found = [present(id=agent["name"], description=agent.get("description"), **common) for agent in await agents(visit)]
    return await located(visit, found)


@routes.on("GET", "/api/provider")
async def providers_here(visit: OpenCodeRequest) -> Json:
    return await located(visit, [{"id": PROVIDER, "name": PROVIDER, "api": _NATIVE_API, "request": _PLAIN_REQUEST}])


@routes.on("GET", "/api/model")
async def models_here(visit: OpenCodeRequest) -> Json:
    return await located(visit, [_newer_model(model) for model in _provider(visit)["models"].values()])


@routes.on("GET", "/api/command")
async def commands_here(visit: OpenCodeRequest) -> Json:
    fields = ("name", "description", "template")
    return await located(visit, [{field: command[field] for field in fields} for command in await commands(visit)])


@routes.on("GET", "/find/file")
async def find_files(visit: OpenCodeRequest) -> list[str]:
    search, folder = visit.query(FileSearchQuery), await visit.folder()
    folders = search.type == "directory" or (search.dirs and search.type is None)
    found = await asyncio.to_thread(folder.find, search.query, limit=search.limit, folders=folders)
    return [name for name in found if search.type != "directory" or name.endswith("/")]


@routes.on("GET", "/api/fs/find")
async def find_entries(visit: OpenCodeRequest) -> Json:
    entries = [
        {"path": name, "type": "directory" if name.endswith("/") else "file"} for name in await find_files(visit)
    ]
    return await located(visit, entries)


async def _nothing_here(visit: OpenCodeRequest) -> Json:
    return await located(visit, [])


async def located(visit: OpenCodeRequest, data: list[Json]) -> Json:
    """A list as the newer routes, those under `/api/`, give it."""
    return {"location": await location(visit), "data": data}


def _always(value: Any) -> Handler:
    async def answer(visit: OpenCodeRequest) -> Any:
        return value

    return answer


routes.update({("GET", path): _always(value) for path, value in _FIXED.items()})
routes.update({("GET", path): _nothing_here for path in _NOTHING_AT})


def _provider(visit: OpenCodeRequest) -> Json:
    variants = visit.service.models_for(visit.caller)
    names = {OWN_MODEL: "The agent's own model"} | {name: name for name in variants}
    models = {model_id: _model(model_id, name) for model_id, name in names.items()}
    return {"id": PROVIDER, "name": PROVIDER, "source": "config", "env": [], "options": {}, "models": models}


def _model(model_id: str, name: str) -> Json:
    """Prices and limits are not known here. A client shows no share of the context for a limit of 0."""
    text = {"text": True, "audio": False, "image": False, "video": False, "pdf": False}
    abilities = {"temperature": False, "reasoning": True, "attachment": True, "toolcall": True, "interleaved": False}
    return {
        "id": model_id,
        "providerID": PROVIDER,
        "api": {"id": model_id, "url": "", "npm": ""},
        "name": name,
        "capabilities": {**abilities, "input": {**text, "image": True, "pdf": True}, "output": text},
        "cost": {"input": 0, "output": 0, "cache": {"read": 0, "write": 0}},
        "limit": {"context": 0, "output": 0},
        "status": "active",
        "options": {},
        "headers": {},
        "release_date": "",
    }


def _newer_model(model: Json) -> Json:
    abilities = model["capabilities"]
    media = {way: [kind for kind, able in abilities[way].items() if able] for way in ("input", "output")}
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


_CONNECTED: Json = {"status": "connected"}
_FAILED: Json = {"status": "failed", "error": "It cannot be reached. The server's log has the details."}


@routes.on("GET", "/skill")
async def skills(visit: OpenCodeRequest) -> list[Json]:
    found = await visit.service.skills(visit.caller)
    return [
        {
            "name": name,
            "description": skill.description,
            "location": skill.uri_of(MAIN_FILE),
            "content": skill.instructions,
        }
        for name, skill in sorted(found.items())
    ]


@routes.on("GET", "/api/skill")
async def skills_here(visit: OpenCodeRequest) -> Json:
    return await located(visit, await skills(visit))


@routes.on("GET", "/mcp")
async def mcp_servers(visit: OpenCodeRequest) -> Json:
    states = await visit.service.mcp_server_states(visit.caller)
    return {name: _CONNECTED if is_up else _FAILED for name, is_up in states.items()}
