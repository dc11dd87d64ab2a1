"""Posts replies, interrupts and notices. Each message is posted once, and is then edited until it is final."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from agentpool.errors import Unavailable
from agentpool.events import (
    Ending,
    Event,
    MessageRetracted,
    RunCancelled,
    RunFailed,
    RunWaiting,
    SpeakerChanged,
    TextDelta,
)
from agentpool.interrupts import Interrupt
from agentpool.manifest.settings import SlackConfig
from agentpool.messages import File
from agentpool.records import Cursor, Run
from agentpool.service import ChannelTask, PoolService
from agentpool_server.protocols.slack import content
from agentpool_server.protocols.slack.api import SlackApi, SlackRefusal
from agentpool_server.protocols.slack.content import Content
from agentpool_server.protocols.slack.tasks import InterruptPost, Posting, RunReply, ThreadNotice, new_task
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.text_approvals import describe_speaker

logger = logging.getLogger(__name__)

DRAFT_INTERVAL = 1
"""Seconds between the edits that show a reply as it is written."""
CLOCK_MARGIN = 300
"""Seconds by which Slack's clock may be behind this machine's."""

_UNPARSED = {"parse": "none", "link_names": False}
_NO_PREVIEWS = {"unfurl_links": False, "unfurl_media": False}  # Slack would fetch any address that a model writes
_LAYOUT_ERRORS = ("invalid_blocks", "msg_blocks_too_long")

_channel_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
"""A lock for each channel, which keeps its posts in order while they wait for the rate limit."""


class TaskMessages:
    """The messages of one task in one place, by names that the task chooses."""

    def __init__(
        self,
        service: PoolService,
        api: SlackApi,
        task: ChannelTask,
        state: Posting,
        channel: str,
        thread_ts: str | None,
    ) -> None:
        self._channels = service.channels
        self._api = api
        self._task = task
        self._state = state
        self._channel = channel
        self._thread_ts = thread_ts
        self._shown: dict[str, Content] = {}

    async def show(self, name: str, message: Content, labels: dict[str, str], *, is_draft: bool = False) -> None:
        """Post a message or bring it up to date. `labels` go into its metadata. A draft's edit may be left out."""
        metadata = {"event_type": "agentpool", "event_payload": {"id": f"{self._task.id}.{name}", **labels}}
        if self._shown.get(name) == (message := {**message, **_UNPARSED, "metadata": metadata}):
            return
        ts = await self._ts_of(name)
        if ts and is_draft and not await self._api.may_edit_draft():
            return
        if not (ts and (await self._change("chat.update", ts, message) or is_draft)):
            async with _channel_locks.setdefault(self._channel, asyncio.Lock()):
                await self._record(name, None)
                posted = await self._send("chat.postMessage", {**message, **_NO_PREVIEWS, "thread_ts": self._thread_ts})
            await self._record(name, posted["ts"])
        self._shown[name] = message

    async def remove(self, name: str) -> None:
        if ts := await self._ts_of(name):
            await self._change("chat.delete", ts, {})
        self._shown.pop(name, None)
        del self._state.posted[name]
        await self.save()

    async def save(self) -> None:
        await self._channels.save(self._task, self._state.model_dump(mode="json"))

    async def _record(self, name: str, ts: str | None) -> None:
        self._state.posted[name] = ts
        await self.save()

    async def _ts_of(self, name: str) -> str | None:
        posted = self._state.posted
        if name in posted and posted[name] is None and (ts := await self._find(f"{self._task.id}.{name}")):
            await self._record(name, ts)
        return posted.get(name)

    async def _find(self, own_id: str) -> str | None:
        """Look for a message whose post was cut off, by the id in its metadata."""
        method = "conversations.replies" if self._thread_ts else "conversations.history"
        oldest = f"{self._task.created_at.timestamp() - CLOCK_MARGIN:.6f}"
        query = {"channel": self._channel, "ts": self._thread_ts, "oldest": oldest, "include_all_metadata": "true"}
        cursor = None
        try:
            while True:
                page = await self._api.call(method, **query, cursor=cursor)
                for message in page.get("messages", ()):
                    if message.get("metadata", {}).get("event_payload", {}).get("id") == own_id:
                        return message["ts"]
                if not (cursor := page.get("response_metadata", {}).get("next_cursor")):
                    return None
        except SlackRefusal as refusal:
            logger.warning("A message may appear twice in Slack. %s", refusal)
            return None

    async def _change(self, method: str, ts: str, message: Content) -> bool:
        """Returns False if the message stays as it was, as it does where a workspace limits edits."""
        try:
            await self._send(method, {**message, "ts": ts})
        except SlackRefusal as refusal:
            return refusal.code == "message_not_found"  # someone has deleted it
        return True

    async def _send(self, method: str, message: Content) -> dict[str, Any]:
        try:
            return await self._api.call(method, channel=self._channel, **message)
        except SlackRefusal as refusal:
            if refusal.code not in _LAYOUT_ERRORS:
                raise
            return await self._api.call(method, channel=self._channel, **content.without_markdown(message))


class ReplyWriter:
    """Shows a run's text in a thread as it is written, from the stored position to the run's next wait or its end."""

    def __init__(self, service: PoolService, api: SlackApi, task: ChannelTask, reply: RunReply, run: Run) -> None:
        self._service = service
        self._api = api
        self._reply = reply
        self._run = run
        self._messages = TaskMessages(service, api, task, reply, reply.thread.channel, reply.thread.ts)
        self._texts: dict[str, list[str]] = {}
        self._position = reply.position
        self._speaker_note = ""

    async def write(self) -> Interrupt | None:
        """Returns an interrupt that the run now waits for."""
        run, reply = self._run, self._reply
        if run.interrupts and reply.position >= run.position:
            return run.interrupts[0]
        follower = RunFollower(
            self._service.runs, run, self._on_event, after=Cursor(run.id, reply.position), owns=False
        )
        following = asyncio.create_task(follower.follow())
        interval = DRAFT_INTERVAL
        try:
            while not (await asyncio.wait([following], timeout=interval))[0]:
                try:
                    await self._show("", "running")
                    interval = DRAFT_INTERVAL
                except Unavailable:  # a later draft, or the final text, makes up for it
                    interval *= 2
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
        return await self._finish(following.result())

    def _on_event(self, event: Event, cursor: Cursor) -> None:
        self._position = cursor.position
        if isinstance(event, TextDelta) and event.session_id == self._run.session_id:
            self._texts.setdefault(event.message_id, []).append(event.text)
        elif isinstance(event, MessageRetracted):
            self._texts.pop(event.message_id, None)
        elif isinstance(event, SpeakerChanged) and event.session_id == self._run.session_id:
            self._speaker_note = f"{event.node} {describe_speaker(event)}"

    async def _finish(self, last: Ending | RunWaiting) -> Interrupt | None:
        match last:
            case RunWaiting():
                return await self._pause(last)
            case RunFailed():
                await self._show(f"The run failed. {last.error.message}", "failed")
            case RunCancelled():
                await self._show("The run was cancelled.", "cancelled")
            case _:
                await self._complete(last.reply.files)
        return None

    async def _complete(self, files: Sequence[File]) -> None:
        if links := [file.url for file in files if file.url and not file.id]:
            self._texts["links"] = ["\n".join(links)]
        await self._show("" if files or self._text.strip() else "The run ended without any text.", "completed")
        for file in files:
            if file.id and self._reply.uploads.get(file.id, "") is not None:
                await self._upload(file.id, file.name or "file")

    async def _upload(self, file_id: str, name: str) -> None:
        reply, thread = self._reply, self._reply.thread
        is_repeat = file_id in reply.uploads
        try:
            if not is_repeat:
                file = await self._service.files.get(reply.caller, file_id)
                reply.uploads[file_id] = await self._api.upload(name, file.data or b"")
                await self._messages.save()
            files, place = [{"id": reply.uploads[file_id]}], {"channel_id": thread.channel, "thread_ts": thread.ts}
            await self._api.call("files.completeUploadExternal", files=files, **place)
        except SlackRefusal as refusal:
            if not is_repeat:  # Slack completes an upload only once
                text = f"{name} could not be uploaded. {refusal}"
                notice = ThreadNotice(thread=thread, in_reply_to=reply.in_reply_to, text=text, status="warning")
                await self._service.channels.add(new_task(notice, thread.key, file_id, run_id=self._run.id))
        reply.uploads[file_id] = None
        await self._messages.save()

    async def _pause(self, wait: RunWaiting) -> Interrupt:
        reply = self._reply
        await self._show("", "paused")
        reply.position, reply.posted = self._position, {}
        for asked in wait.interrupts:
            post = InterruptPost(interrupt_id=asked.id, reply=reply)
            cause = asked.id, reply.thread.key
            await self._service.channels.add(new_task(post, *cause, queue=f"slack:{wait.run_id}", run_id=wait.run_id))
        await self._messages.save()
        return wait.interrupts[0]

    @property
    def _text(self) -> str:
        return "\n\n".join("".join(pieces) for pieces in self._texts.values())

    async def _show(self, closing: str, status: str) -> None:
        """Make the thread show the text so far. Only the last message has the run's status."""
        is_draft, pages = status == "running", list(content.pages(self._text))
        footnotes = self._speaker_note, "Writing…" if is_draft else ""
        messages = [content.markdown_message(page, *(footnotes if page is pages[-1] else ())) for page in pages]
        messages += [content.plain_message(closing)] if closing else []
        named = {f"{self._reply.position:x}.{number}": message for number, message in enumerate(messages)}
        for name in () if is_draft else self._reply.posted.keys() - named.keys():  # their text was retracted
            await self._messages.remove(name)
        for name, message in named.items():
            labels = _labels(self._run.session_id, self._run.id, self._reply.in_reply_to)
            labels |= {"status": status} if message is messages[-1] else {}
            await self._messages.show(name, message, labels, is_draft=is_draft)


async def post_interrupt(
    service: PoolService, api: SlackApi, config: SlackConfig, task: ChannelTask, post: InterruptPost
) -> Interrupt | None:
    """Show an interrupt as it now is. Returns it if it is open, so that its message is updated when it closes."""
    asked, reply = await service.channels.interrupt(config.workspace, post.interrupt_id), post.reply
    if not any(post.posted.values()):
        post.channel = reply.thread.channel if reply else config.approvals_channel
    if (channel := post.channel) is None:
        return None
    can_answer = not (reply and reply.thread.is_direct) or asked.is_for(reply.caller)
    description, link = service.redact(content.describe(asked)), await service.notifier.link_to(asked)
    message = content.interrupt_message(asked, description, can_answer=can_answer, link=link)
    labels = _labels(asked.session_id, asked.run_id, reply.in_reply_to if reply else "")
    labels |= {"status": "waiting" if asked.is_open else "closed", "interrupt_id": asked.id}
    await TaskMessages(service, api, task, post, channel, reply.thread.ts if reply else None).show("", message, labels)
    return asked if asked.status == "open" else None


async def post_notice(service: PoolService, api: SlackApi, task: ChannelTask, notice: ThreadNotice) -> None:
    messages = TaskMessages(service, api, task, notice, notice.thread.channel, notice.thread.ts)
    labels = {"in_reply_to": notice.in_reply_to, "status": notice.status}
    await messages.show("", content.plain_message(service.redact(notice.text)), labels)


def _labels(session_id: str, run_id: str, in_reply_to: str) -> dict[str, str]:
    return {"session_id": session_id, "run_id": run_id, "in_reply_to": in_reply_to}
