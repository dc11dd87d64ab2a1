"""Who may call the daemon."""

from __future__ import annotations

import re
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from agentpool.manifest.values import Config, Duration, ImportPath, NodeRef, Text, Url, checked

Algorithm = Literal[
    "HS256", "HS384", "HS512", "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]


def _check_key(text: str) -> None:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("must be ASCII letters, digits and punctuation, without spaces, and not empty")


def _check_origin(text: str) -> None:
    if not re.fullmatch(r"[a-zA-Z][\w+.-]*://[^/?#*@\s]+/?", text):
        raise ValueError("must be one origin, without a path or a wildcard, such as https://app.example.com")


WebOrigin = Annotated[str, checked(_check_origin)]


class ApiKeyConfig(Config):
    """A key, and who its bearer is."""

    key: Annotated[str, checked(_check_key)] = Field(repr=False, description="The secret. Make it long and random.")
    user: Text = Field(description="The user's name.")
    workspace: Text = Field(default="default", description="The user's workspace.")
    roles: tuple[Text, ...] = Field(default=(), description="admin, or a tool's approver_role.")
    agents: tuple[NodeRef, ...] | None = Field(default=None, description="The nodes that it may use. Default: all.")
    can_approve: bool = Field(default=True, description="Whether it may answer approvals.")


class ClaimsConfig(Config):
    """Which claim of a token says what. A dot leads into a nested claim."""

    user: Text = Field(default="sub", description="The claim with the user's name.")
    workspace: Text = Field(
        default="workspace", description="The claim with the workspace. If set, a token must have it."
    )
    roles: Text = Field(default="roles", description="The claim with the roles.")
    agents: Text = Field(default="agents", description="The claim with its nodes. If set, a token must have it.")
    can_approve: Text = Field(
        default="can_approve",
        description="The claim that says whether it may approve. If set, a token without it may not.",
    )

    def __eq__(self, other: object) -> bool:
        """Naming a claim makes it required, even under its default name."""
        return (
            isinstance(other, ClaimsConfig)
            and self.model_fields_set == other.model_fields_set
            and super().__eq__(other)
        )

    def __hash__(self) -> int:
        return hash(tuple(self))


class JwtConfig(Config):
    """Tokens from an identity provider."""

    secret: Text | None = Field(default=None, repr=False, description="The shared secret that signs tokens.")
    jwks_url: Url | None = Field(default=None, description="Where the provider publishes its public keys.")
    issuer: Text = Field(description="What a token's iss must be.")
    audience: Text = Field(description="What a token's aud must hold.")
    algorithms: tuple[Algorithm, ...] = Field(
        default=(), validate_default=True, description="Default: HS256 with a secret, RS256 and ES256 with jwks_url."
    )
    leeway: Duration = Field(default=0, description="How far the provider's clock may differ from this machine's.")
    claims: ClaimsConfig = Field(default_factory=ClaimsConfig, description="The names of the claims.")

    @field_validator("algorithms")
    @classmethod
    def _suit_the_key(cls, algorithms: tuple[Algorithm, ...], info: ValidationInfo) -> tuple[Algorithm, ...]:
        shared = info.data.get("secret") is not None
        if any(name.startswith("HS") != shared for name in algorithms):
            raise ValueError("HS256, HS384 and HS512 go with `secret`, and the others with `jwks_url`")
        return algorithms or (("HS256",) if shared else ("RS256", "ES256"))

    @model_validator(mode="after")
    def _has_one_source_of_keys(self) -> Self:
        if (self.secret is None) == (self.jwks_url is None):
            raise ValueError("give either `secret` or `jwks_url`")
        return self


class AuthConfig(Config):
    """How callers say who they are. The ways are tried in this order."""

    api_keys: tuple[ApiKeyConfig, ...] = Field(default=(), description="Keys, each for one user.")
    jwt: JwtConfig | None = Field(default=None, description="Signed tokens.")
    custom: ImportPath | None = Field(
        default=None, description="A function of a credential and its request, which gives a Caller or None."
    )

    @model_validator(mode="after")
    def _lets_someone_in(self) -> Self:
        if not (self.api_keys or self.jwt or self.custom):
            raise ValueError("give `api_keys`, `jwt` or `custom`")
        if len({entry.key for entry in self.api_keys}) < len(self.api_keys):
            raise ValueError("two of the `api_keys` are the same; give each its own key")
        return self
