"""Acts on stored messages and clicks: each starts a run, answers an interrupt, or stops a run."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from agentpool.errors import AgentPoolError, InvalidRequest, Unavailable
from agentpool.interrupts import Answer, Interrupt
from agentpool.manifest.settings import SlackConfig
from agentpool.messages import File, Message
from agentpool.records import Run, Session
from agentpool.requests import Caller, RunRequest
from agentpool.service import ChannelTask, PoolService
from agentpool_server.protocols.slack import content
from agentpool_server.protocols.slack.api import SlackApi, SlackRefusal
from agentpool_server.protocols.slack.tasks import (
    CHANNEL,
    ButtonClick,
    IncomingMessage,
    RunReply,
    SlackFile,
    ThreadNotice,
    caller_for,
    new_task,
)
from agentpool_server.shared.inputs import UNREADABLE_NOTE, guess_media_type
from agentpool_server.shared.sessions import cancel_all
from agentpool_server.shared.text_approvals import option_labels, read_decision, read_reply

_OPTION = re.compile(r"(agent|session):(\S+)\s*")
_STOP = re.compile(r"stop[.!]*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class MessageHandler:
    """Acts on one message. After a crash it begins again, so each of its steps can be repeated."""

    service: PoolService
    api: SlackApi
    config: SlackConfig
    task: ChannelTask
    message: IncomingMessage

    async def handle(self) -> None:
        message = self.message
        bot = message.bot or await self.api.bot_member()
        session = await self.service.channels.session_of(self.config.workspace, message.thread.key)
        is_addressed = message.is_mention or message.thread.is_direct or f"<@{bot}" in message.text
        if not (is_addressed or (session and not message.text.startswith("<@"))):
            return
        try:
            await self._act(content.plain_text(message.text, bot), session)
        except (Unavailable, SlackRefusal):
            raise
        except AgentPoolError as refusal:
            await self._notify(str(refusal), "refused")

    async def _act(self, text: str, session: Session | None) -> None:
        options, text = _leading_options(text)
        thread, caller = self.message.thread, caller_for(self.config, self.message.member)
        if "session" in options and not thread.is_direct:
            raise InvalidRequest("Others read this channel, so `session:` works only in a direct message.")
        if session is None or "session" in options:
            session = await self.service.channels.attach(caller, thread.key, options.get("session", thread.key))
        if not thread.is_direct:
            caller = replace(caller, participant_in=session.id)
        unfinished = await self.service.runs.unfinished(caller, session.id)
        if await self._answer(caller, text, unfinished):
            return
        own = [run for run in unfinished if (run.author or session.user) == caller.user or caller.is_admin]
        if own and _STOP.fullmatch(text):
            await cancel_all(self.service.runs, caller, own)
            return
        node = self._node(options.get("agent"), session)
        if not (text or self.message.files):
            await self.service.sessions.update(caller, session.id, node=node)
            await self._notify(f"Write your message in this thread, and {node} answers.", "ready")
            return
        await self._submit(caller, node, session, text)

    def _node(self, named: str | None, session: Session) -> str:
        allowed = dict.fromkeys((self.config.agent, *self.config.agents))
        if named and named not in allowed:
            raise InvalidRequest(f"There is no agent {named!r} here. Choose from: {', '.join(allowed)}.")
        return named or (session.node if session.node in allowed else None) or self.config.agent

    async def _submit(self, caller: Caller, node: str, session: Session, text: str) -> None:
        if text and caller.participant_in and caller.user != session.user:
            text = f"{caller.user} writes: {text}"
        request = RunRequest(
            node=node,
            messages=(Message.user(*filter(None, [text]), *await self._files()),),
            caller=caller,
            session=session.id,
            shared=not self.message.thread.is_direct,
            detached=True,
            origin=CHANNEL,
            idempotency_key=self.task.id,
        )
        await self._reply_with(await self.service.runs.submit(request), caller, position=0)

    async def _answer(self, caller: Caller, text: str, unfinished: list[Run]) -> bool:
        """Take the message as an answer, if it is one."""
        decision, message = read_decision(text), self.message
        if message.answers is None:
            asked = [interrupt for run in unfinished for interrupt in run.interrupts if interrupt.is_open]
            message.answers = [interrupt.id for interrupt in _answered_by(text, asked, caller, message.files)]
            await self.service.channels.save(self.task, message.model_dump(mode="json"))
        for interrupt_id in message.answers:
            interrupt = await self.service.runs.interrupt(caller, interrupt_id)
            run = await self.service.runs.get(caller, interrupt.run_id)
            await self._reply_with(run, caller, run.position)  # another protocol may have started the run
            answer = decision.answer if decision and interrupt.kind == "approval" else read_reply(interrupt, text)
            await self.service.runs.answer_open(caller, {interrupt_id: answer})
        return bool(message.answers)

    async def _files(self) -> list[File | str]:
        parts: list[File | str] = []
        room = int(self.service.manifest.server.max_body_size)
        for index, file in enumerate(self.message.files):
            try:
                parts.append(downloaded := await self._download(file, room))
                room -= len(downloaded.data or b"")
            except InvalidRequest as reason:
                parts.append(UNREADABLE_NOTE)
                await self._notify(f"{file.name or 'A file'} was left out: {reason}.", "warning", str(index))
        return parts

    async def _download(self, file: SlackFile, limit: int) -> File:
        if not (address := file.url_private_download or file.url_private):
            raise InvalidRequest("Slack gave no address for it")
        data, served_as = await self.api.download(address, limit)
        media_type = file.mimetype or guess_media_type(file.name)
        if served_as.startswith("text/html") and "html" not in media_type + guess_media_type(file.name):
            raise InvalidRequest("Slack sent its sign-in page, so the app may lack the scope files:read")
        if not data:
            raise InvalidRequest("it is empty")
        return File(media_type, data, name=file.name)

    async def _reply_with(self, run: Run, caller: Caller, position: int) -> None:
        thread = self.message.thread
        reply = RunReply(thread=thread, in_reply_to=self.message.ts, caller=caller, position=position)
        await self.service.channels.add(new_task(reply, run.id, thread.key, run_id=run.id))

    async def _notify(self, text: str, status: str, *cause: str) -> None:
        notice = ThreadNotice(thread=self.message.thread, in_reply_to=self.message.ts, text=text, status=status)
        sender = caller_for(self.config, self.message.member)
        await self.service.channels.add(new_task(notice, self.task.id, *cause, sender=sender))


async def handle_click(service: PoolService, api: SlackApi, config: SlackConfig, click: ButtonClick) -> None:
    """Answer an interrupt as the member who clicked. Only that member is told of a refusal."""
    try:
        asked = await service.channels.interrupt(config.workspace, click.interrupt_id)
        caller = caller_for(config, click.member, participant_in=asked.session_id)  # they have seen its message
        if (answer := _answer_of(click, asked)) and asked.answered_by != caller.user:
            await service.runs.decide(caller, {asked.id: answer})
    except Unavailable:
        raise
    except AgentPoolError as refusal:
        place = {"channel": click.channel, "thread_ts": click.thread_ts, "user": click.member}
        await api.call("chat.postEphemeral", **place, **content.plain_message(str(refusal)))


def _answer_of(click: ButtonClick, asked: Interrupt) -> Answer | None:
    if asked.kind == "question":
        labels = {f"{content.OPTION}{index}": label for index, label in enumerate(option_labels(asked))}
        return Answer(approved=True, value=labels[click.action]) if click.action in labels else None
    is_decision = asked.kind == "approval" and click.action in (content.APPROVE, content.REJECT)
    return Answer(approved=click.action == content.APPROVE) if is_decision else None


def _answered_by(text: str, asked: list[Interrupt], caller: Caller, files: list[SlackFile]) -> list[Interrupt]:
    """The open interrupts that a message answers. Raises `InvalidRequest` for a decision that is not the sender's."""
    approvals = [interrupt for interrupt in asked if interrupt.kind == "approval"]
    if approvals and (decision := read_decision(text)):
        meant = decision.among(approvals)
        if not (own := [approval for approval in meant if approval.is_for(caller)]):
            approvers = dict.fromkeys(each.approver if each.approver_role else str(each.requested_by) for each in meant)
            raise InvalidRequest(f"That is not yours to answer. It waits for {' and '.join(approvers)}.")
        return own
    if files or not text or _STOP.fullmatch(text):  # the answer to a question has no place for files
        return []
    return [each for each in asked if each.takes_reply and each.requested_by == caller.user][:1]


def _leading_options(text: str) -> tuple[dict[str, str], str]:
    """Split `agent:NAME` and `session:NAME` off the start of a message."""
    options, start = dict[str, str](), 0
    while option := _OPTION.match(text, start):
        options[option[1]], start = option[2], option.end()
    return options, text[start:]
