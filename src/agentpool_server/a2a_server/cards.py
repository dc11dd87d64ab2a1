"""The agent card: what a node is, and where and how it is reached."""

from __future__ import annotations

import hashlib
import json
from datetime import datetime
from email.utils import format_datetime
from importlib.metadata import version
from urllib.parse import quote

from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentpool.errors import NotFound
from agentpool.messages import now
from agentpool.nodes.node import AnyNode
from agentpool.pool import AgentPool
from agentpool_server.web import public_url, visitor_of

PREFIX = "/a2a"

_VERSION = version("agentpool")
_OFFICE = "application/vnd.openxmlformats-officedocument"
_MODEL_INPUT_MODES = (
    "text/plain",
    "application/json",
    "text/*",
    "image/*",
    "audio/*",
    "application/pdf",
    "application/xml",
    "application/yaml",
    "application/x-yaml",
    "application/msword",
    "application/vnd.ms-excel",
    f"{_OFFICE}.wordprocessingml.document",
    f"{_OFFICE}.spreadsheetml.sheet",
)
_EXTERNAL_KINDS = ("python", "acp", "a2a", "agui")
_CARDS_REMEMBERED = 4096


def input_modes_of(node: AnyNode) -> tuple[str, ...]:
    """An external agent decides for itself which files it takes."""
    return ("text/plain", "application/json", "*/*") if node.kind in _EXTERNAL_KINDS else _MODEL_INPUT_MODES


class AgentCardEndpoint:
    def __init__(self, pool: AgentPool) -> None:
        self._pool = pool
        self._first_served: dict[str, datetime] = {}
        """By ETag."""

    async def serve(self, request: Request) -> Response:
        pool, name = self._pool, request.path_params.get("name")
        if name is None or name in pool.get_context().registry:
            node, caching = pool.default_node if name is None else pool[name], "max-age=60"
        elif caller := await visitor_of(request):  # a stored agent is known only in its workspace
            node, caching = pool.nodes_for(caller)[name], "no-store"
        else:  # a stranger is not told what else there is
            raise NotFound(f"There is no agent or team {name!r}.")
        card = _card_of(node, f"{public_url(pool, request)}{PREFIX}/{quote(node.name, safe='')}")
        if pool.manifest.server.auth:
            _demand_credential(card)
        # A client that names no version counts as 0.3, and gets the fields of both.
        asked = request.headers.get("a2a-version") or request.query_params.get("A2A-Version") or "0.3"
        fields = agent_card_to_dict(card) if asked.startswith("0.") else MessageToDict(card)
        etag = f'"{hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]}"'
        modified = format_datetime(self._modified(etag), usegmt=True)
        headers = {"cache-control": caching, "vary": "A2A-Version", "etag": etag, "last-modified": modified}
        if tags := request.headers.get("if-none-match"):
            unchanged = not {etag, "*"}.isdisjoint(tag.strip().removeprefix("W/") for tag in tags.split(","))
        else:  # only the very date, since a card may go back to an earlier text
            unchanged = request.headers.get("if-modified-since") == modified
        return Response(status_code=304, headers=headers) if unchanged else JSONResponse(fields, headers=headers)

    def _modified(self, etag: str) -> datetime:
        if etag not in self._first_served and len(self._first_served) >= _CARDS_REMEMBERED:
            self._first_served.clear()
        return self._first_served.setdefault(etag, now())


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
        default_input_modes=input_modes_of(node),
        default_output_modes=["application/json" if node.output_schema else "text/plain"],
        skills=[AgentSkill(id=node.name, name=node.display_name, description=description, tags=[node.kind])],
    )
