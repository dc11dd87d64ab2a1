"""What approvers need around an approval: the messages that led to it, a check of their edits, and notices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import TypeVar

from sqlalchemy import Connection

from agentpool.errors import InvalidRequest
from agentpool.ids import stable_id
from agentpool.interrupts import Answer, Interrupt, InterruptKind, StatusFilter
from agentpool.manifest import Manifest
from agentpool.manifest.approvals import ApprovalChannelConfig
from agentpool.messages import File, Message, Part, Text, ToolCall, ToolResult, as_text
from agentpool.records import Page, Run
from agentpool.requests import Caller
from agentpool.store import audit, grants, interrupts, sessions, transcripts
from agentpool.store.channel_tasks import ChannelTask
from agentpool.store.database import Database
from agentpool.store.grants import Grant, SessionGrant
from agentpool.store.outbox import ApprovalAddress, OutboxAddress, OutboxMessage
from agentpool.tools.arguments import conform, schema_like

T = TypeVar("T")

CONTEXT_MESSAGES = 20
MAX_CONTEXT_TEXT = 4000
NOTICE_GRACE = timedelta(days=1)
"""A notice is retried until this long after its approval expires."""


class ApprovalService:
    """What approvers read, and a session's grants. `Runner` stores the answers.

    A method raises `NotFound` for a session that the caller may not see.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    async def recent(
        self,
        caller: Caller,
        status: StatusFilter,
        *,
        kind: InterruptKind | None = None,
        tool: str | None = None,
        session_id: str | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[Interrupt]:
        """The interrupts with this status, newest first."""
        return await self._database.read(
            interrupts.recent, caller, status, kind=kind, tool=tool, session_id=session_id, after=after, limit=limit
        )

    async def contexts(self, caller: Caller, approvals: Sequence[Interrupt]) -> list[list[Message]]:
        """For each approval, the messages that led to it: none unless the caller may answer it or see its session."""
        await audit.record_reads(self._database, caller, *{approval.session_id for approval in approvals})
        return await self._database.read(_contexts, caller, approvals)

    async def grants(self, caller: Caller, session: str) -> list[Grant]:
        return await self._database.read(grants.of_session, caller, session)

    async def all_grants(self, caller: Caller, *, after: str | None, limit: int) -> Page[SessionGrant]:
        """The grants of `limit` of the sessions that the caller may see."""
        page = await self._database.read(grants.recent, caller, after=after, limit=limit)
        await audit.record_listing(self._database, caller, {grant.session_id for grant in page.items})
        return page

    async def revoke_grant(self, caller: Caller, session: str, grant_id: str) -> None:
        """Make the calls that a grant covered ask again, also in a run that is under way."""
        await self._database.sync(grants.revoke, caller, session, grant_id)


def with_checked_arguments(approval: Interrupt, answer: Answer) -> Answer:
    """The answer with its edited arguments as the tool will get them.

    Raises:
        InvalidRequest: They break the tool's schema or, without one, lack an argument or change its type.
    """
    if answer.arguments in (None, approval.arguments):
        return answer
    from agentpool.tools.schema_checks import schema_violations

    schema = approval.parameters or schema_like(approval.arguments)
    arguments = conform(answer.arguments or {}, schema)
    if violations := schema_violations(arguments, schema, formats=True):
        problems = "; ".join(violations)
        raise InvalidRequest(f"The arguments do not fit {approval.tool}: {problems}. {approval.id} is still open.")
    return replace(answer, arguments=arguments)


def webhooks(manifest: Manifest) -> dict[ApprovalAddress, ApprovalChannelConfig]:
    """The webhooks that are told of approvals. An address omits the URL, so a corrected URL gets its notices."""
    found: dict[ApprovalAddress, ApprovalChannelConfig] = {}
    alike: Counter[str] = Counter()
    for channel in manifest.approvals.notify:
        alike[audience := " ".join([channel.format, *sorted(channel.roles or ())])] += 1
        found[ApprovalAddress(name=f"{audience} {alike[audience]}")] = channel
    return found


def notices(manifest: Manifest, run: Run, raised: Sequence[Interrupt]) -> Iterator[OutboxMessage]:
    """The messages to store with new interrupts. A message of an approval's closing is held until it closes."""
    if run.origin == "eval":  # an evaluation answers its approvals itself
        return
    for approval in (interrupt for interrupt in raised if interrupt.kind == "approval"):
        for address, follows_closing in _recipients(manifest, approval).items():
            for event in ("waiting", "closed") if follows_closing else ("waiting",):
                yield OutboxMessage(
                    id=stable_id(approval.id, event, repr(address)),
                    address=address,
                    subject=approval.subject,
                    run_id=approval.run_id,
                    body={"event": event, "interrupt_id": approval.id},
                    status="pending" if event == "waiting" else "held",
                    expires_at=approval.expires_at + NOTICE_GRACE,
                )


def channel_posts(manifest: Manifest, run: Run, workspace: str, raised: Sequence[Interrupt]) -> Iterator[ChannelTask]:
    """The tasks to store with new interrupts, which post each approval in a chat app's channel for approvals."""
    slack = manifest.channels.slack
    if slack and slack.approvals_channel and slack.workspace == workspace and run.origin != "eval":
        for approval in (interrupt for interrupt in raised if interrupt.kind == "approval"):
            state = {"kind": "interrupt", "interrupt_id": approval.id}
            yield ChannelTask(id=stable_id("slack", approval.id), channel="slack", state=state, run_id=run.id)


def _recipients(manifest: Manifest, approval: Interrupt) -> dict[OutboxAddress, bool]:
    """The addresses to tell of an approval, each with whether it is also told of the closing."""
    first_with_url: dict[tuple[str, str], OutboxAddress] = {}
    recipients: dict[OutboxAddress, bool] = {}
    for address, channel in webhooks(manifest).items():
        if channel.roles is None or approval.approver_role in channel.roles:
            chosen = first_with_url.setdefault((channel.webhook, channel.format), address)
            recipients[chosen] = channel.closed or recipients.get(chosen, False)
    return recipients


def _contexts(connection: Connection, caller: Caller, approvals: Sequence[Interrupt]) -> list[list[Message]]:
    load = cache(partial(transcripts.up_to_run, connection, before=CONTEXT_MESSAGES))

    def context_of(approval: Interrupt) -> list[Message]:
        if not approval.is_for(caller) and not sessions.find(connection, caller, approval.session_id):
            return []
        involved = dict.fromkeys([approval.session_id, approval.asking_session_id])
        return [shown for session in involved for shown in _leading_to(approval, load(session, approval.run_id))]

    return [context_of(approval) for approval in approvals]


def _leading_to(approval: Interrupt, messages: Sequence[Message]) -> list[Message]:
    """The last messages before the approval, always with the last of the user's."""
    earlier = [message for message in messages if message.created_at <= approval.created_at and not message.is_hidden]
    last = earlier[-CONTEXT_MESSAGES:]
    if not any(message.role == "user" for message in last):
        last = [*[message for message in earlier if message.role == "user"][-1:], *last]
    shown = (replace(message, parts=tuple(filter(None, map(_for_approver, message.parts)))) for message in last)
    return [message for message in shown if message.parts]


def _for_approver(part: Part) -> Part | None:
    """Leaves out reasoning and the content of files, and shortens long text."""
    match part:
        case Text():
            return Text(_shorten(part.text))
        case File():
            return File(part.media_type, name=part.name)
        case ToolCall():
            return replace(part, arguments={name: _shorten(value) for name, value in part.arguments.items()})
        case ToolResult():
            return replace(part, content=_shorten(part.content), files=(), changes=())
        case _:
            return None


def _shorten(value: T) -> T | str:
    text = as_text(value)
    return value if len(text) <= MAX_CONTEXT_TEXT else f"{text[:MAX_CONTEXT_TEXT]}…"
