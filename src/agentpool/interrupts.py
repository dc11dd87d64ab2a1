"""Interrupts (approvals, questions, sign-ins and breakpoints that pause a run), and their answers."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from agentpool.errors import AgentPoolError
from agentpool.ids import stable_id
from agentpool.messages import FileChange, now
from agentpool.requests import Caller

InterruptKind = Literal["approval", "question", "sign_in", "breakpoint"]
InterruptStatus = Literal["open", "approved", "rejected", "expired", "cancelled"]
StatusFilter = Literal[InterruptStatus, "closed", "all"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    approved: bool
    arguments: dict[str, Any] | None = None
    """Run the tool with these instead of the model's."""
    note: str | None = None
    """Kept with the answer. For a rejection it is the reason, which the model sees."""
    for_session: bool = False
    """Do not ask again in this session about this node's calls of this tool, as far as the same rule asks."""
    value: Any = None
    """The reply to a question: a label or the user's own words, or a list. `approved=False` dismisses it."""

    @property
    def refusal(self) -> str:
        """The tool result that the model gets for a call that this answer rejected."""
        return "The call was rejected and did not run." + (f" Reason: {self.note}" if self.note else "")


@dataclass(frozen=True, slots=True, kw_only=True)
class Interrupt:
    """An approval, question, sign-in or breakpoint that a run waits for. Only a stored answer resumes the run."""

    id: str
    kind: InterruptKind
    run_id: str
    session_id: str
    """The session that the client knows, even if a member or subagent asks."""
    asking_session_id: str
    """The session of the node that asks."""
    node: str
    key: str
    """The journal key under which a resumed run finds the answer."""
    message: str
    """The question as one sentence, followed by its `reason`."""
    tool: str | None = None
    call_id: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict[str, Any])
    """The tool call's arguments. For a question: `{question: str, options: [{label, description}], multiple: bool}`.

    A sign-in has those of a question, the `url` to open, and the `server` that it is for.
    """
    parameters: dict[str, Any] | None = None
    """The JSON Schema that edited arguments must match. None if the tool has none that is known here."""
    preview: tuple[FileChange, ...] = ()
    """What the call would do to files, if it were approved now."""
    approver_role: str | None = None
    """Only a caller with this role may answer. Everyone in the workspace who has it sees the interrupt."""
    requested_by: str | None = None
    """The user whose run asks."""
    reason: str | None = None
    """Why the call needs an approval, if its rule says."""
    rule: str | None = None
    """The condition of the rule that asks."""
    grant: str | None = None
    """What an answer `for_session` adds to the session. None if such an answer allows only this call."""
    status: InterruptStatus = "open"
    answer: Answer | None = None
    answered_by: str | None = None
    answered_at: datetime | None = None
    """When it closed, with an answer or without."""
    wait_id: str = ""
    """Shared by the interrupts that a run waits for at the same time."""
    created_at: datetime = field(default_factory=now)
    expires_at: datetime

    @property
    def is_open(self) -> bool:
        """Whether it can be answered. An overdue interrupt keeps the status `open` until maintenance expires it."""
        return self.status == "open" and self.expires_at > now()

    @property
    def takes_reply(self) -> bool:
        """Whether it is answered with a value, as a question is. The reply to a sign-in is the code from its page."""
        return self.kind in ("question", "sign_in")

    @property
    def subject(self) -> str:
        """What log lines and notices call it."""
        return f"the {self.kind} {self.id}"

    def is_for(self, caller: Caller) -> bool:
        """Whether a caller who can see the interrupt may answer it."""
        if self.kind == "sign_in":
            return caller.user == self.requested_by
        if caller.participant_in and not (self.approver_role or caller.is_admin or self.requested_by == caller.user):
            return False  # another participant's
        has_role = not self.approver_role or self.approver_role in caller.roles
        return self.kind == "question" or (has_role and caller.can_approve)

    @property
    def approver(self) -> str:
        """Who is being asked, in words for someone who may not answer."""
        if self.kind == "sign_in":
            return f"the user {self.requested_by!r}"
        return f"someone with the role {self.approver_role!r}" if self.approver_role else "someone who may approve"


def grant_of(node: str, tool: str | None, approver_role: str | None, when: str | None = None) -> str:
    """A grant as it is stored. It covers nothing once a reload has changed the role, or the rule's condition."""
    return f"{node}:{tool}" + (f"@{approver_role}" if approver_role else "") + (f"#{stable_id(when)}" if when else "")


def parse_grant(grant: str) -> tuple[str, str, str | None]:
    """A stored grant's node, tool and role."""
    node, _, rest = re.sub(r"#[0-9a-f]{32}$", "", grant).partition(":")
    tool, _, role = rest.partition("@")
    return node, tool, role or None


class AnswerNeeded(AgentPoolError):
    """Raised by `run()` when the run waits. The run stays stored; answer its `interrupts` to resume it."""

    def __init__(self, run_id: str, interrupts: tuple[Interrupt, ...]) -> None:
        super().__init__(f"Run {run_id} waits for an answer. " + " ".join(f"{i.id}: {i.message}" for i in interrupts))
        self.run_id = run_id
        self.interrupts = interrupts
