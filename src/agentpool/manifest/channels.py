"""Config models for the chat apps in which people talk to agents."""

from __future__ import annotations

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from agentpool.manifest.settings import UserName
from agentpool.manifest.values import Config, NodeRef, Text, Url, must_match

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
