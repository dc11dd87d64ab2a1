"""An HTTP API whose OpenAPI document becomes tools."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, ValidationInfo

from agentpool.manifest.permissions import LEVEL_DESCRIPTION, PermissionLevel
from agentpool.manifest.values import Config, Size, Text, Timeout, Url, ValidationScope, checked


def is_url(spec: str) -> bool:
    return spec.lower().startswith(("http://", "https://"))


def _find_spec(spec: str, info: ValidationInfo) -> str:
    scope = info.context
    if not isinstance(scope, ValidationScope) or spec in scope.unexpanded or is_url(spec):
        return spec
    path = scope.folder / spec
    try:
        if path.is_file():
            return str(path)
    except OSError:  # a name that is too long
        pass
    raise ValueError(f"there is no file {path}; give a URL, or a path from the manifest's folder")


def _check_header(text: str) -> None:
    if not (text.isascii() and text.isprintable() and text == text.strip()):
        raise ValueError("must be one line of ASCII, with no space at either end")


HeaderText = Annotated[str, checked(_check_header)]
Credential = Annotated[HeaderText, Field(min_length=1)]


def _check_namespace(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", text):
        raise ValueError("must be up to 32 letters, digits, '_' and '-'")


class BearerAuthConfig(Config):
    """A token in the Authorization header."""

    type: Literal["bearer"] = Field(default="bearer", description="The kind of credential.")
    token: Credential = Field(repr=False, description="The token.")


class BasicAuthConfig(Config):
    """HTTP basic authentication."""

    type: Literal["basic"] = Field(default="basic", description="The kind of credential.")
    username: Text = Field(description="The user.")
    password: str = Field(repr=False, description="The user's password.")


class KeyAuthConfig(Config):
    """A key in a header or in the query."""

    type: Literal["api_key"] = Field(default="api_key", description="The kind of credential.")
    key: Credential = Field(repr=False, description="The key.")
    name: Credential = Field(default="X-API-Key", description="The header or the query parameter.")
    location: Literal["header", "query"] = Field(default="header", description="Where the key goes.")


class OAuthConfig(Config):
    """Tokens from OAuth 2's client credentials grant."""

    type: Literal["oauth2"] = Field(default="oauth2", description="The kind of credential.")
    token_url: Url = Field(description="Where tokens are issued.")
    client_id: Text = Field(description="The client.")
    client_secret: Text = Field(repr=False, description="The client's secret.")
    scopes: tuple[Text, ...] = Field(default=(), description="The scopes to ask for.")


ApiAuthConfig = Annotated[BearerAuthConfig | BasicAuthConfig | KeyAuthConfig | OAuthConfig, Field(discriminator="type")]


class OpenApiConfig(Config):
    """A tool for each operation of an OpenAPI document."""

    type: Literal["openapi"] = Field(default="openapi", description="The kind of tool.")
    enabled: bool = Field(default=True, description="Whether the agent gets these tools.")
    permission_level: PermissionLevel | None = Field(default=None, description=LEVEL_DESCRIPTION)
    spec: Annotated[Text, AfterValidator(_find_spec)] = Field(description="The document: a file or a URL.")
    base_url: Url | None = Field(default=None, description="Where the API is. Default: the document's first server.")
    auth: ApiAuthConfig | None = Field(default=None, description="The credential that is sent with every call.")
    headers: dict[str, HeaderText] = Field(default={}, repr=False, description="Sent with every call.")
    include: tuple[Text, ...] | None = Field(
        default=None, description="Only these operations, each given as an id, 'GET /path' or 'tag:name', with *."
    )
    exclude: tuple[Text, ...] = Field(default=(), description="Never these operations.")
    read_only: tuple[Text, ...] = Field(default=(), description="Operations that change nothing, though not GET.")
    requires_confirmation: bool = Field(default=True, description="Ask for approval before each change.")
    approver_role: Text | None = Field(default=None, description="Ask before each change; only this role can approve.")
    namespace: Annotated[str, checked(_check_namespace)] | None = Field(
        default=None, description="Goes in front of each tool's name."
    )
    timeout: Timeout = Field(default=30, description="How long a call may take.")
    max_response: Size = Field(default=ByteSize(100_000), description="How much of a response is read.")
