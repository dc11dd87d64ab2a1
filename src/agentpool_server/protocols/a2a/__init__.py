"""A2A 1.0 and 0.3, under `/a2a/{name}`. A task is a view of a run, and a context is a session."""

from __future__ import annotations

from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from starlette.routing import Route

from agentpool.service import PoolService
from agentpool_server.protocols.a2a.handler import A2aHandler
from agentpool_server.protocols.a2a.push import PushNotifications
from agentpool_server.protocols.a2a.routes import PREFIX, A2aRefusal, AgentCardEndpoint, quieten_sdk, routes_of
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes, example_node


def create_routes(service: PoolService) -> ProtocolRoutes:
    def addresses(url: str) -> list[ClientAddress]:
        card = f"{url}{PREFIX}/{example_node(service)}{AGENT_CARD_WELL_KNOWN_PATH}"
        return [ClientAddress("A2A", f"{url}{PREFIX}/NAME/", f"curl {card}")]

    quieten_sdk()
    webhooks = PushNotifications(service)
    serve_card = AgentCardEndpoint(service).serve
    cards = [
        Route(AGENT_CARD_WELL_KNOWN_PATH, serve_card),
        Route(f"{PREFIX}/{{name}}{AGENT_CARD_WELL_KNOWN_PATH}", serve_card),
    ]
    routes = routes_of(service, A2aHandler(service, webhooks))
    return ProtocolRoutes(
        prefixes=(PREFIX,),
        routes=routes,
        open_routes=cards,
        error=A2aRefusal,
        addresses=addresses,
        lifespan=webhooks.delivering,
    )
