"""Requests for runs, and their callers, independent of any protocol."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any
from urllib.parse import quote, unquote

from agentpool.budgets import KeyBudget
from agentpool.errors import Forbidden, InvalidRequest
from agentpool.messages import Message

ANONYMOUS = "anonymous"
"""The user of every request that says nothing of who sent it."""
END_USER_PREFIX = "end-user:"
"""Only the name of an end user starts with this."""
MAX_USER_NAME = 256


@dataclass(frozen=True, slots=True)
class Caller:
    """Who is asking. A session belongs to one user in one workspace; an admin sees the whole workspace."""

    user: str
    workspace: str = "default"
    roles: tuple[str, ...] = ()
    agents: tuple[str, ...] | None = None
    """The names of the nodes that the caller may use, or None for all."""
    can_approve: bool = True
    prompt_version: str | None = field(default=None, compare=False, repr=False)
    """The version that the connection asks for. Not part of the identity: the runner moves it into a run's options."""
    can_name_end_users: bool = False
    """Whether a request may name a user of the caller's own product, and then acts as `for_end_user`."""
    key_id: str | None = field(default=None, compare=False, repr=False)
    """The id of the API key that the caller used. It is no secret, and is unique within the workspace."""
    budget: str | None = None
    """What that key may spend, such as `5/day`."""
    participant_in: str | None = None
    """The id of a shared session, such as a chat's thread, in which the caller may read and write."""
    maker_budgets: tuple[KeyBudget, ...] = field(default=(), compare=False, repr=False)
    """The budgets of the keys that created the caller's key, directly or not. Its spending counts against them too."""
    roles_expire_at: datetime | None = field(default=None, compare=False, repr=False)
    """When the token that gave the caller its roles expires."""

    def __post_init__(self) -> None:
        # Users' code creates callers too, and with a string `"admin" in "not-admin"` would be true.
        if isinstance(self.roles, str) or isinstance(self.agents, str):
            raise TypeError("A caller's roles and agents are tuples of names, not one string.")

    @property
    def is_admin(self) -> bool:
        return "admin" in self.roles

    @property
    def is_one_person(self) -> bool:
        """False for a name that people share: the anonymous user, or a key that may name end users and named none."""
        return self.user != ANONYMOUS and not self.can_name_end_users

    @property
    def key_budgets(self) -> tuple[KeyBudget, ...]:
        """The budget of the caller's own key, if it has one, and the `maker_budgets`."""
        own = [KeyBudget(self.key_id, self.budget)] if self.key_id and self.budget else []
        return (*own, *self.maker_budgets)

    def may_see(self, workspace: str, user: str) -> bool:
        """Whether the caller may see what belongs to this user in this workspace."""
        return workspace == self.workspace and (self.is_admin or user == self.user)

    def has_rights_of(self, other: Caller) -> bool:
        """Whether the caller has the other's roles and agents. The role `basic` takes rights away."""
        has_agents = self.agents is None or (other.agents is not None and {*other.agents} <= {*self.agents})
        has_level = self.is_admin or "basic" not in self.roles or "basic" in other.roles
        return has_agents and has_level and {*other.roles} <= {*self.roles, "basic"}

    def for_end_user(self, name: str) -> Caller:
        """The end user of this name, who has this caller's limits and none of its roles.

        Raises:
            Forbidden: This caller may not name end users.
            InvalidRequest: The name is empty, too long or not printable.
        """
        if not self.can_name_end_users:
            raise Forbidden("This credential may not name an end user. That takes a key with `can_name_end_users`.")
        if not (name.strip() and len(name) <= MAX_USER_NAME and name.isprintable()):
            raise InvalidRequest(f"An end user's name must be 1 to {MAX_USER_NAME} printable characters.")
        roles = ("basic",) if "basic" in self.roles else ()  # this role only takes rights away
        holder = quote(self.user, safe="@", errors="surrogatepass")  # without a colon, so that no two names collide
        return replace(self, user=f"{END_USER_PREFIX}{holder}:{name}", roles=roles, can_name_end_users=False)

    @property
    def key_holder(self) -> str:
        """The user whose credential this caller came with. For an end user, that is the user who named them."""
        return unquote(self.user.split(":")[1]) if self.user.startswith(END_USER_PREFIX) else self.user


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A tool that the client runs itself. `parameters` is a JSON Schema."""

    name: str
    description: str | None
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    """What a client may add to one run. The options apply to the run's node, not to its members or subagents."""

    instructions: str | None = None
    """Follows the agent's own system prompt."""
    context: str | None = None
    """Shown to the model as the user's data, and not kept in the session."""
    client_tools: tuple[ClientTool, ...] = ()
    required_tools: tuple[str, ...] = ()
    """The model's first response must call one of these client tools."""
    output_schema: dict[str, Any] | None = None
    """The JSON Schema of an object that the answer must match, unless the agent has its own output type."""
    model: str | None = None
    """One of the manifest's `model_variants`, in place of the agent's own model."""
    prompt_version: str | None = None
    """One of the agent's prompt versions, in place of its default or its split."""
    settings: dict[str, Any] = field(default_factory=dict[str, Any])
    """Model settings by their manifest names. They fill in only what the manifest leaves unset."""
    state: Any = None
    """Replaces the session's shared state when the run starts, unless None."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRequest:
    node: str
    messages: tuple[Message, ...]
    """The input. It ends with a user's message, or with the results of the client's own tools."""
    data: Any = None
    """The input as JSON, where it has a structure. The last message then holds the same as text."""
    caller: Caller
    session: str | None = None
    """A session's id or alias. For None or an unknown alias, a new session is created."""
    resent: bool = False
    """`messages` may begin with earlier turns, which the session may already hold. A change in them is an edit."""
    replace_from: str | None = None
    """The id of a user's message in the session. The input replaces that message and all after it."""
    referable: bool = False
    """The client is given the ids of the run's messages, and may send them back without naming a session."""
    auxiliary: bool = False
    """The client asks on its own behalf, as for a title. A model answers, with no tools, members or delegates."""
    commands: bool = False
    """The last message may be a slash command."""
    shared: bool = False
    """Several people read the session, as in a thread of a group chat. From then on it gets no user's memories."""
    detached: bool = False
    """The run continues when its caller leaves, and resumes after a crash. A run that is not detached is "bound"."""
    catches_up: bool = False
    """The client cannot follow its session, so this run first repeats what runs said after others' approvals."""
    steerable: bool = True
    """False for a run that carries out a command, and would take a further message for another command."""
    options: RunOptions = RunOptions()
    origin: str = "python"
    """The protocol or command that the request came through."""
    metadata: dict[str, Any] = field(default_factory=dict[str, Any])
    """JSON that is kept with the run, for the protocol that made it."""
    idempotency_key: str | None = None
    """A second request from this caller with this key returns the first request's run."""
    breakpoints: tuple[str, ...] = ()
    """The steps to pause before: `step`, `graph/step` or `*`."""
    journal: dict[str, Any] = field(default_factory=dict[str, Any])
    """The journal entries that a re-run copies from its original. They are trusted, so no client may supply them."""
    traceparent: str | None = None
    """The W3C trace context that the run continues. With tracing on, the runner fills in the current one."""

    @property
    def latest(self) -> tuple[Message, ...]:
        """The messages after the assistant's last message: the new part of the request."""
        start = max((index + 1 for index, m in enumerate(self.messages) if m.role == "assistant"), default=0)
        return self.messages[start:]

    @property
    def prompt(self) -> str:
        """The text of the user's messages among `latest`."""
        return "\n\n".join(message.text for message in self.latest if message.role == "user")
