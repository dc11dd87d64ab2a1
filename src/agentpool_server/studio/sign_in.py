"""Turns a credential, which the guard has checked, into a browser's sign-in."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentpool.errors import InvalidRequest
from agentpool_server.security import cookies
from agentpool_server.security.credentials import credentials_in

LASTS = 7 * 24 * 3600
LONGEST_COOKIE = 4000


async def sign_in(request: Request) -> Response:
    if not (credentials := credentials_in(request)):
        raise InvalidRequest("Send the credential as `Authorization: Bearer CREDENTIAL`.")
    cookie, half = cookies.split(credentials[0])
    if len(cookie) > LONGEST_COOKIE:
        raise InvalidRequest("This credential is too long for a browser's cookie.")
    response = JSONResponse({"half": half}, headers={"cache-control": "no-store"})
    # Behind a proxy, only the page's origin tells that the browser speaks TLS.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    response.set_cookie(cookies.cookie_name(request), cookie, LASTS, secure=secure, httponly=True, samesite="strict")
    return response


async def sign_out(request: Request) -> Response:
    response = Response(status_code=204)
    response.delete_cookie(cookies.cookie_name(request), httponly=True, samesite="strict")
    return response
