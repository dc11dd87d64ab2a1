"""The pool's nodes, as models."""

from __future__ import annotations

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentpool.errors import NotFound
from agentpool.requests import Caller
from agentpool.service import AnyNode, PoolService
from agentpool_server.protocols.openai.errors import UnknownModel
from agentpool_server.shared.web import caller_of


def node_for(service: PoolService, caller: Caller, model: str) -> AnyNode:
    try:
        return service.nodes_for(caller)[model]
    except NotFound as error:
        raise UnknownModel(str(error)) from None


class ModelEndpoints:
    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._created = int(time.time())

    async def list(self, request: Request) -> Response:
        nodes = self._service.nodes_for(caller_of(request)).values()
        return JSONResponse({"object": "list", "data": [self._entry(node) for node in nodes]})

    async def retrieve(self, request: Request) -> Response:
        return JSONResponse(self._entry(node_for(self._service, caller_of(request), request.path_params["name"])))

    def _entry(self, node: AnyNode) -> dict[str, Any]:
        name = node.name
        shown = {"name": node.display_name or name, "description": node.description}  # chat UIs read these
        return {"id": name, "object": "model", "created": self._created, "owned_by": "agentpool", **shown}
