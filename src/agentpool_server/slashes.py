"""Serves a path with or without its trailing slash. A redirect would lose the scheme and prefix of a proxy."""

from __future__ import annotations

from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send


class TrailingSlashMiddleware:
    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._routes = routes
        # Few routes end in a slash, so the usual request is compared with few.
        self._slashed = [route for route in routes if getattr(route, "path", "/").endswith("/")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (other := self._other_form(scope)):
            scope.update(other)
        await self._app(scope, receive, send)

    def _other_form(self, scope: Scope) -> Scope | None:
        path, raw = scope["path"], scope.get("raw_path")
        if not path.endswith("/"):
            other = {**scope, "path": f"{path}/", "raw_path": raw and raw + b"/"}
            is_meant = _first_match(self._slashed, other) and not _first_match(self._routes, scope)
            return other if is_meant else None
        if _first_match(self._slashed, scope) or (raw and not raw.endswith(b"/")):  # or it is escaped, in a name
            return None
        other = {**scope, "path": path.rstrip("/"), "raw_path": raw and raw.rstrip(b"/")}
        route = _first_match(self._routes, other, scope)
        return other if route and not _first_match([route], scope) else None


def _first_match(routes: Sequence[BaseRoute], *scopes: Scope) -> BaseRoute | None:
    return next((route for route in routes if any(route.matches(scope)[0] is not Match.NONE for scope in scopes)), None)
