"""Settings of the pool as a whole."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field, PositiveInt

from agentpool.manifest.access import AuthConfig, WebOrigin
from agentpool.manifest.builtins import FolderPath
from agentpool.manifest.limits import RateLimitsConfig
from agentpool.manifest.values import Config, Duration, Size, Text, Timeout, Url, checked


def _check_database(url: str) -> None:
    if url != "memory" and "://" not in url:
        raise ValueError("must be memory or a database URL, such as sqlite:///agents.db")


class StorageConfig(Config):
    """Where sessions and runs are kept."""

    url: Annotated[str, checked(_check_database)] | None = Field(
        default=None, repr=False, description="A database URL or memory. Default: a SQLite file beside the manifest."
    )
    retention: Timeout | None = Field(default=None, description="Delete sessions unused for this long. Default: never.")


class TracingConfig(Config):
    """Where OpenTelemetry traces are sent."""

    endpoint: Url = Field(repr=False, description="An OTLP/HTTP receiver, such as http://127.0.0.1:4318.")
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent with each export.")
    service_name: Text = Field(default="agentpool", description="The service that the spans belong to.")
    sample_ratio: float = Field(default=1, ge=0, le=1, description="The share of new traces that is kept.")
    include_content: bool = Field(default=False, description="Record prompts, answers, and tools' inputs and results.")


class ApprovalsConfig(Config):
    """How approvals behave."""

    expire_after: Timeout = Field(default=7 * 86400, description="How long an approval waits for its answer.")


class DelegationConfig(Config):
    """How agents hand work to each other."""

    max_depth: PositiveInt = Field(default=5, description="How deeply subagents and workers may nest.")


class LocalUserConfig(Config):
    """Who a caller on this machine is."""

    user: Text = Field(default="local", description="The user's name.")
    workspace: Text = Field(default="default", description="The user's workspace.")
    roles: tuple[Text, ...] = Field(default=(), description="Roles besides admin, such as a tool's approver_role.")


class ServerConfig(Config):
    """How the daemon meets the network."""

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

    def succeeding(self, running: ServerConfig) -> ServerConfig:
        """The running one with this one's credentials and rates. A reload never takes `auth` away."""
        auth = running.auth if self.auth in (None, running.auth) else self.auth
        rates = self.rate_limits.model_copy(update={"storage": running.rate_limits.storage})
        return running.model_copy(update={"auth": auth, "rate_limits": rates})
