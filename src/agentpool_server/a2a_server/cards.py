"""The agent card: what a node is, and where and how it is reached."""

from __future__ import annotations

from importlib.metadata import version
from urllib.parse import quote

from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentpool.errors import NotFound
from agentpool.nodes.node import AnyNode
from agentpool.pool import AgentPool
from agentpool_server.web import public_url, visitor_of

PREFIX = "/a2a"

_VERSION = version("agentpool")


async def serve_card(pool: AgentPool, request: Request) -> Response:
    name, auth = request.path_params.get("name"), pool.manifest.server.auth
    if name is None or name in pool.get_context().registry:
        node, caching = pool.default_node if name is None else pool[name], "max-age=60"
    elif caller := await visitor_of(request):  # a stored agent is known only in its workspace
        node, caching = pool.nodes_for(caller)[name], "no-store"
    else:  # a stranger is not told what else there is
        raise NotFound(f"There is no agent or team {name!r}.")
    card = _card_of(node, f"{public_url(pool, request)}{PREFIX}/{quote(node.name, safe='')}")
    if auth:
        _demand_credential(card)
    return JSONResponse(agent_card_to_dict(card), headers={"cache-control": caching})


def _demand_credential(card: AgentCard) -> None:
    """Either way of sending it will do."""
    card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
    key = card.security_schemes["apiKey"].api_key_security_scheme
    key.location, key.name = "header", "X-API-Key"
    for name in ("bearer", "apiKey"):
        card.security_requirements.add().schemes[name].SetInParent()


def _card_of(node: AnyNode, url: str) -> AgentCard:
    description = node.description or f"The {node.kind} {node.display_name}."
    return AgentCard(
        name=node.display_name,
        description=description,
        version=_VERSION,
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0"),
            AgentInterface(url=f"{url}/rest", protocol_binding="HTTP+JSON", protocol_version="1.0"),
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="0.3"),
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=True),
        default_input_modes=["text/plain", "application/json", "image/*", "audio/*", "application/pdf"],
        default_output_modes=["application/json" if node.output_schema else "text/plain"],
        skills=[AgentSkill(id=node.name, name=node.display_name, description=description, tags=[node.kind])],
    )
