"""Interrupts (approvals, questions and breakpoints that pause a run), and their answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from agentpool.errors import AgentPoolError
from agentpool.messages import FileChange, now
from agentpool.requests import Caller

InterruptKind = Literal["approval", "question", "breakpoint"]
InterruptStatus = Literal["open", "approved", "rejected", "expired", "cancelled"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    approved: bool
    arguments: dict[str, Any] | None = None
    """Run the tool with these instead of the model's."""
    note: str | None = None
    """Kept with the answer. For a rejection it is the reason, which the model sees."""
    for_session: bool = False
    """Allow this node to use this tool for the rest of the session without asking."""
    value: Any = None
    """The reply to a question: a label or the user's own words, or a list. `approved=False` dismisses it."""

    @property
    def refusal(self) -> str:
        """The tool result that the model gets for a call that this answer rejected."""
        return "The call was rejected and did not run." + (f" Reason: {self.note}" if self.note else "")


@dataclass(frozen=True, slots=True, kw_only=True)
class Interrupt:
    """An approval, question or breakpoint that a run waits for. Only a stored answer resumes the run."""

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
    """The question, as one sentence."""
    tool: str | None = None
    call_id: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict[str, Any])
    """The tool call's arguments. For a question: `{question: str, options: [{label, description}], multiple: bool}`."""
    preview: tuple[FileChange, ...] = ()
    """What the call would do to files, if it were approved now."""
    approver_role: str | None = None
    """Only a caller with this role may answer. Everyone in the workspace who has it sees the interrupt."""
    status: InterruptStatus = "open"
    answer: Answer | None = None
    answered_by: str | None = None
    wait_id: str = ""
    """Shared by the interrupts that a run waits for at the same time."""
    created_at: datetime = field(default_factory=now)
    expires_at: datetime

    @property
    def is_open(self) -> bool:
        """Whether it can be answered. An overdue interrupt keeps the status `open` until maintenance expires it."""
        return self.status == "open" and self.expires_at > now()

    def is_for(self, caller: Caller) -> bool:
        """Whether a caller who can see the interrupt may answer it."""
        has_role = not self.approver_role or self.approver_role in caller.roles
        return self.kind == "question" or (has_role and caller.can_approve)

    @property
    def approver(self) -> str:
        """Who is being asked, in words for someone who may not answer."""
        return f"someone with the role {self.approver_role!r}" if self.approver_role else "an authorized person"

    @property
    def grant(self) -> str:
        """The permission that an answer `for_session` adds to the session."""
        return grant_of(self.node, self.tool, self.approver_role)


def grant_of(node: str, tool: str | None, approver_role: str | None) -> str:
    """Includes the role, so that a grant from before a reload does not cover a tool that now requires a role."""
    return f"{node}:{tool}@{approver_role}" if approver_role else f"{node}:{tool}"


class AnswerNeeded(AgentPoolError):
    """Raised by `run()` when the run waits. The run stays stored; answer its `interrupts` to resume it."""

    def __init__(self, run_id: str, interrupts: tuple[Interrupt, ...]) -> None:
        super().__init__(f"Run {run_id} waits for an answer. " + " ".join(f"{i.id}: {i.message}" for i in interrupts))
        self.run_id = run_id
        self.interrupts = interrupts
