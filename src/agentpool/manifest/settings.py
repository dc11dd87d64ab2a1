"""Config models for pool-wide settings: authentication, limits, storage, tracing, the server and chat apps."""

from __future__ import annotations

import re
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator, model_validator

from agentpool.json_limits import JsonMeter
from agentpool.manifest.tools import FolderPath
from agentpool.manifest.triggers import ChannelConfig
from agentpool.manifest.values import (
    BudgetText,
    Config,
    Duration,
    ImportPath,
    NodeRef,
    Size,
    Text,
    Timeout,
    Url,
    must_match,
    validated_by,
)
from agentpool.requests import END_USER_PREFIX, Caller
from agentpool.threads import DEFAULT_THREAD_LIMIT

Algorithm = Literal[
    "HS256", "HS384", "HS512", "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]


def _check_user(name: str) -> None:
    if name.startswith(END_USER_PREFIX):
        raise ValueError(f"may not start with '{END_USER_PREFIX}', which marks the end users that a key names")


Secret = Annotated[
    str, must_match(r"[!-~]+", "must be ASCII letters, digits and punctuation, without spaces, and not empty")
]
WebOrigin = Annotated[
    str,
    must_match(
        r"[a-zA-Z][\w+.-]*://[^/?#*@\s]+/?",
        "must be one origin, without a path or a wildcard, such as https://app.example.com",
    ),
]
UserName = Annotated[Text, validated_by(_check_user)]


class ApiKeyConfig(Config):
    """An API key and the user that it identifies."""

    key: Secret = Field(repr=False, description="The secret. Make it long and random.")
    user: UserName = Field(description="The user's name.")
    workspace: Text = Field(default="default", description="The user's workspace.")
    roles: tuple[Text, ...] = Field(default=(), description="admin, or a tool's approver_role.")
    agents: tuple[NodeRef, ...] | None = Field(default=None, description="The nodes that it may use. Default: all.")
    can_approve: bool = Field(default=True, description="Whether it may answer approvals.")
    can_name_end_users: bool = Field(default=False, description="Whether a request may name the end user it is for.")
    budget: BudgetText | None = Field(default=None, description="What the key may spend in US dollars, such as 5/day.")


class ClaimsConfig(Config):
    """The names of a token's claims. A dot selects a nested claim."""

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
        """Also compare which fields were set: setting a claim makes it required, even to its default name."""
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
    def _check_algorithms(cls, algorithms: tuple[Algorithm, ...], info: ValidationInfo) -> tuple[Algorithm, ...]:
        shared = info.data.get("secret") is not None
        if any(name.startswith("HS") != shared for name in algorithms):
            raise ValueError("HS256, HS384 and HS512 go with `secret`, and the others with `jwks_url`")
        return algorithms or (("HS256",) if shared else ("RS256", "ES256"))

    @model_validator(mode="after")
    def _check_key_source(self) -> Self:
        if (self.secret is None) == (self.jwks_url is None):
            raise ValueError("give either `secret` or `jwks_url`")
        return self


class AuthConfig(Config):
    """How callers authenticate. The methods are tried in this order."""

    api_keys: tuple[ApiKeyConfig, ...] = Field(default=(), description="Keys, each for one user.")
    stored_keys: bool = Field(default=True, description="Accept the keys that `agentpool keys` and the REST API make.")
    jwt: JwtConfig | None = Field(default=None, description="Signed tokens.")
    custom: ImportPath | None = Field(
        default=None, description="A function of a credential and its request, which gives a Caller or None."
    )

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        if not (
            self.api_keys or self.jwt or self.custom or (self.stored_keys and "stored_keys" in self.model_fields_set)
        ):
            raise ValueError("give `api_keys`, `jwt` or `custom`, or `stored_keys: true`")
        if len({entry.key for entry in self.api_keys}) < len(self.api_keys):
            raise ValueError("two of the `api_keys` are the same; give each its own key")
        return self

    @property
    def key_callers(self) -> dict[str, Caller]:
        """The caller of each of `api_keys`, by its secret. A key's id comes from its user, so it survives rotation."""
        callers, counts = dict[str, Caller](), Counter[tuple[str, str]]()
        for entry in self.api_keys:
            counts[owner := (entry.workspace, entry.user)] += 1
            scheme = "manifest" if counts[owner] == 1 else f"manifest-{counts[owner]}"
            rights = {name: value for name, value in entry if name != "key"}
            callers[entry.key] = Caller(**rights, key_id=f"{scheme}:{entry.user}")
        return callers


def _check_counter_store(url: str) -> None:
    if url != "memory" and not url.startswith(("redis://", "rediss://")):
        raise ValueError("must be memory or a Redis URL, such as redis://localhost:6379")


Rate = Annotated[
    str,
    must_match(
        r"[1-9]\d{0,8} ?(/|per) ?([1-9]\d{0,3} ?)?(second|minute|hour|day)s?",
        "must be a rate such as 60/minute, 1000/day or 5/10 seconds",
    ),
]


class RateLimitsConfig(Config):
    """Rate limits for runs and for failed authentication."""

    per_user: Rate | None = Field(default=None, description="Runs that one user may start, such as 60/minute.")
    per_agent: Rate | None = Field(default=None, description="Runs of one node that all callers together may start.")
    failed_auth: Rate = Field(default="30/minute", description="Wrong credentials from one address.")
    storage: Annotated[str, validated_by(_check_counter_store)] = Field(
        default="memory", repr=False, description="Where runs are counted: memory, or a Redis URL to share the count."
    )


class BudgetsConfig(Config):
    """What callers may spend on models, in US dollars for each calendar day, week or month in UTC."""

    per_user: BudgetText | None = Field(default=None, description="For each user, such as 5/day.")
    per_workspace: BudgetText | None = Field(default=None, description="For each workspace, such as 500/month.")
    notify: tuple[ChannelConfig, ...] = Field(
        default=(), description="Webhooks that are told when a budget reaches 80% and 100%, a key's budget too."
    )


class RunLimitsConfig(Config):
    """The most that one run may spend, with its members and subagents."""

    input_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens sent to models.")
    output_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens that models write.")
    total_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens in both directions.")
    cost_limit: Decimal | None = Field(default=None, gt=0, description="US dollars.")


class LimitsConfig(RunLimitsConfig):
    """Limits that apply to every run."""

    budgets: BudgetsConfig = Field(default_factory=BudgetsConfig, description="What callers may spend over time.")
    concurrent_runs: PositiveInt = Field(default=2000, description="Active runs in one process. More are queued.")
    concurrent_runs_per_user: PositiveInt | None = Field(default=None, description="One user's active runs.")
    queued_runs: NonNegativeInt = Field(default=2000, description="Runs queued in one process. More are refused.")
    queued_runs_per_user: NonNegativeInt | None = Field(default=None, description="One user's queued runs.")
    queued_runs_per_session: NonNegativeInt = Field(default=100, description="One session's queued runs.")
    run_timeout: Timeout = Field(default=12 * 3600, description="How long a run may work. Waits do not count.")
    tool_timeout: Timeout = Field(default=3600, description="How long a tool call may take. Delegation is exempt.")
    max_tool_output: Size = Field(default=ByteSize(2**20), description="How much of a tool's text is kept.")
    max_file_size: Size = Field(default=ByteSize(20_000_000), description="Each file that a tool or an agent gives.")
    max_response_size: Size = Field(
        default=ByteSize(16 * 2**20), description="The text, reasoning and tool arguments of one response."
    )
    threads_per_function: PositiveInt = Field(
        default=DEFAULT_THREAD_LIMIT, description="Calls at a time of one synchronous tool, agent, step or hook."
    )


def _check_database(url: str) -> None:
    if url != "memory" and "://" not in url:
        raise ValueError("must be memory or a database URL, such as sqlite:///agents.db")


class StorageConfig(Config):
    """Where sessions and runs are kept."""

    url: Annotated[str, validated_by(_check_database)] | None = Field(
        default=None, repr=False, description="A database URL or memory. Default: a SQLite file beside the manifest."
    )
    retention: Timeout | None = Field(default=None, description="Delete sessions unused for this long. Default: never.")
    audit_retention: Timeout | None = Field(default=None, description="Delete older audit entries. Default: never.")
    encryption_key: Annotated[str, Field(min_length=32)] | None = Field(
        default=None,
        repr=False,
        description="Encrypts OAuth tokens and A2A webhooks. PostgreSQL needs it. Default: a key in your home folder.",
    )


class TracingConfig(Config):
    """Where OpenTelemetry traces are sent."""

    endpoint: Url = Field(repr=False, description="An OTLP/HTTP receiver, such as http://127.0.0.1:4318.")
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent with each export.")
    service_name: Text = Field(default="agentpool", description="The service that the spans belong to.")
    sample_ratio: float = Field(default=1, ge=0, le=1, description="The share of new traces that is kept.")
    include_content: bool = Field(default=False, description="Record prompts, answers, and tools' inputs and results.")


class DelegationConfig(Config):
    """How agents hand work to each other."""

    max_depth: PositiveInt = Field(default=5, description="How deeply subagents and workers may nest.")


class LocalUserConfig(Config):
    """The identity of callers on this machine."""

    user: UserName = Field(default="local", description="The user's name.")
    workspace: Text = Field(default="default", description="The user's workspace.")
    roles: tuple[Text, ...] = Field(default=(), description="Roles besides admin, such as a tool's approver_role.")


class ServerConfig(Config):
    """The daemon's network settings."""

    public_url: Url | None = Field(default=None, description="The address that clients use, as behind a proxy.")
    allowed_hosts: tuple[Text, ...] = Field(default=(), description="Further names accepted in the Host header.")
    cors_origins: tuple[WebOrigin, ...] = Field(default=(), description="Web pages that may call the daemon.")
    auth: AuthConfig | None = Field(default=None, description="With it, every caller needs a credential.")
    rate_limits: RateLimitsConfig = Field(default_factory=RateLimitsConfig, description="How often callers may ask.")
    allow_private_urls: bool = Field(default=False, description="Let callers name URLs on private networks.")
    local_user: LocalUserConfig = Field(default_factory=LocalUserConfig, description="Who local callers are.")
    roots: tuple[FolderPath, ...] = Field(
        default=(Path(),), description="Where callers who are not admins may work. Default: the manifest's folder."
    )
    drain_timeout: Duration = Field(default=30, description="How long runs get to finish at shutdown.")
    max_body_size: Size = Field(default=ByteSize(32 * 2**20), description="The largest request body.")
    max_json_depth: PositiveInt = Field(default=128, description="How deeply a request's JSON may be nested.")
    max_json_values: PositiveInt = Field(default=250_000, description="How many values a request's JSON may hold.")
    max_messages: PositiveInt = Field(default=10_000, description="How many messages one request may hold.")
    request_timeout: Timeout = Field(default=60, description="How long a client may take to send a request.")
    max_connections: PositiveInt = Field(default=50_000, description="Open connections of clients, in one process.")

    def json_meter(self) -> JsonMeter:
        return JsonMeter(self.max_json_depth, self.max_json_values, self.max_messages)

    def for_reload(self, running: ServerConfig) -> ServerConfig:
        """The running settings, with the new credentials and rate limits. A reload never removes `auth`."""
        auth = running.auth if self.auth in (None, running.auth) else self.auth
        rates = self.rate_limits.model_copy(update={"storage": running.rate_limits.storage})
        return running.model_copy(update={"auth": auth, "rate_limits": rates})


SlackToken = Annotated[str, must_match(r"[!-~]+", "must be the token as Slack shows it, without spaces")]
SlackId = Annotated[
    str,
    must_match(
        r"[A-Z][\w-]*",
        "'{}' is not a Slack id, such as C0123 or U0456; copy it from the details or the profile",
        re.ASCII,
    ),
]


class SlackUserConfig(Config):
    """Who a member of Slack is in this pool."""

    user: UserName | None = Field(default=None, description="The user's name. Default: slack:ID.")
    roles: tuple[Text, ...] = Field(default=(), description="admin, or a role that an approval needs.")


class SlackConfig(Config):
    """A Slack app that answers mentions and direct messages."""

    agent: NodeRef = Field(description="The node that answers.")
    agents: tuple[NodeRef, ...] = Field(default=(), description="Further nodes that a message may name.")
    bot_token: SlackToken = Field(repr=False, description="The app's bot token, which starts with xoxb-.")
    signing_secret: Text | None = Field(default=None, repr=False, description="Receive events over HTTP.")
    app_token: SlackToken | None = Field(
        default=None, repr=False, description="Receive events in Socket Mode. It starts with xapp-."
    )
    api_url: Url = Field(default="https://slack.com/api/", description="Where Slack's Web API is.")
    approvals_channel: SlackId | None = Field(
        default=None, description="The id of the channel where the workspace's approvals are posted."
    )
    workspace: Text = Field(default="default", description="The pool's workspace that Slack's members belong to.")
    users: dict[SlackId, SlackUserConfig] = Field(
        default={}, description="Members by their Slack id. Anyone else is slack:ID, with no role."
    )

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if not (self.signing_secret or self.app_token):
            raise ValueError("give `signing_secret` for the Events API, or `app_token` for Socket Mode")
        return self


class ChatChannelsConfig(Config):
    """The chat apps that the daemon serves."""

    slack: SlackConfig | None = Field(default=None, description="A Slack app.")
