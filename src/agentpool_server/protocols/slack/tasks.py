"""Slack's stored tasks, and how an event or a click becomes one.

The Events API and Socket Mode send the same payloads. The tasks' states are a stored format, so keep their field names.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, TypeAdapter

from agentpool.ids import stable_id
from agentpool.manifest.settings import SlackConfig, SlackUserConfig
from agentpool.messages import as_json
from agentpool.requests import Caller
from agentpool.service import ChannelTask
from agentpool_server.shared.web import validated

CHANNEL = "slack"


_WRITTEN_BY_PEOPLE = (None, "file_share", "thread_broadcast", "me_message")
"""The subtypes of new messages. The others report edits, deletions, joins and the like."""


class SlackThread(BaseModel):
    team: str
    channel: str
    ts: str
    is_direct: bool

    @property
    def key(self) -> str:
        return f"slack:{self.team}:{self.channel}:{self.ts}"


class SlackFile(BaseModel):
    name: str | None = None
    mimetype: str | None = None
    url_private: str | None = None
    url_private_download: str | None = None


class IncomingMessage(BaseModel):
    """A message that may be for the agent."""

    kind: Literal["message"] = "message"
    thread: SlackThread
    ts: str
    member: str
    bot: str | None
    """The app's own member id, if the event gave it."""
    text: str
    files: list[SlackFile]
    is_mention: bool
    answers: list[str] | None = None
    """The interrupts that it answers. This is decided once, since acting on the message changes what is open."""


class ButtonClick(BaseModel):
    kind: Literal["click"] = "click"
    member: str
    channel: str
    thread_ts: str | None
    action: str
    interrupt_id: str


class Posting(BaseModel):
    """A task that posts messages."""

    posted: dict[str, str | None] = {}
    """Each message's `ts`, by the task's name for it. None means that the post was begun, and may not have arrived."""


class RunReply(Posting):
    """What a run says, for a thread."""

    kind: Literal["reply"] = "reply"
    thread: SlackThread
    in_reply_to: str
    caller: Caller
    position: int = 0
    """The place in the run's log up to which everything is posted."""
    uploads: dict[str, str | None] = {}
    """For each of the run's files that is uploaded, Slack's id until the file is in the thread, and then None."""


class InterruptPost(Posting):
    """An interrupt's message, which is updated when it closes. `runs.approvals` stores such tasks too."""

    kind: Literal["interrupt"] = "interrupt"
    interrupt_id: str
    reply: RunReply | None = None
    """The reply that it follows. Without one, it is for `approvals_channel`."""
    channel: str | None = None
    """Where it was posted, since a reload may change `approvals_channel`."""


class ThreadNotice(Posting):
    """The daemon's own words about a message, such as why it was refused."""

    kind: Literal["notice"] = "notice"
    thread: SlackThread
    in_reply_to: str
    text: str
    status: str


TaskState = Annotated[IncomingMessage | ButtonClick | RunReply | InterruptPost | ThreadNotice, Discriminator("kind")]
TASK_STATE: TypeAdapter[TaskState] = TypeAdapter(TaskState)


def new_task(
    state: TaskState, *cause: str, sender: Caller | None = None, queue: str | None = None, run_id: str | None = None
) -> ChannelTask:
    """A task whose id depends only on its kind and its `cause`."""
    return ChannelTask(
        id=stable_id(CHANNEL, state.kind, *cause),
        channel=CHANNEL,
        state=state.model_dump(mode="json"),
        queue=queue,
        workspace=sender.workspace if sender else None,
        user=sender.user if sender else None,
        run_id=run_id,
    )


class _MessageEvent(BaseModel):
    type: str
    channel: str
    ts: str
    subtype: str | None = None
    user: str | None = None
    bot_id: str | None = None
    channel_type: str | None = None
    thread_ts: str | None = None
    text: str | None = None
    files: list[SlackFile] = []


class _Authorization(BaseModel):
    user_id: str | None = None
    is_bot: bool = True


class _EventCallback(BaseModel):
    team_id: str = ""
    event: dict[str, Any]
    authorizations: list[_Authorization] = []


class _Identified(BaseModel):
    id: str


class _Action(BaseModel):
    action_id: str = ""
    value: str | None = None
    action_ts: str = ""


class _ClickedMessage(BaseModel):
    thread_ts: str | None = None


class _BlockActions(BaseModel):
    user: _Identified
    channel: _Identified
    message: _ClickedMessage = _ClickedMessage()
    actions: list[_Action]
    trigger_id: str = ""


def caller_for(config: SlackConfig, member: str, *, participant_in: str | None = None) -> Caller:
    known = config.users.get(member) or SlackUserConfig()
    return Caller(known.user or f"slack:{member}", config.workspace, known.roles, participant_in=participant_in)


def task_for(config: SlackConfig, payload: dict[str, Any]) -> ChannelTask | None:
    """The task for a payload, or None if it asks nothing of the app. Raises `InvalidRequest`."""
    match payload.get("type"):
        case "event_callback":
            return _message_task(config, validated(_EventCallback, as_json(payload)))
        case "block_actions":
            return _click_task(validated(_BlockActions, as_json(payload)))
        case _:
            return None


def _message_task(config: SlackConfig, callback: _EventCallback) -> ChannelTask | None:
    if callback.event.get("type") not in ("app_mention", "message"):
        return None
    event = validated(_MessageEvent, callback.event)
    bot = next((each.user_id for each in callback.authorizations if each.is_bot), None)
    if event.bot_id or event.user in (None, bot) or event.subtype not in _WRITTEN_BY_PEOPLE:
        return None
    text, is_mention = event.text or "", event.type == "app_mention"
    is_direct = event.channel_type == "im" or event.channel.startswith("D")
    if not (is_mention or is_direct or event.thread_ts or f"<@{bot or ''}" in text):
        return None
    assert event.user is not None
    thread = SlackThread(
        team=callback.team_id, channel=event.channel, ts=event.thread_ts or event.ts, is_direct=is_direct
    )
    message = IncomingMessage(
        thread=thread, ts=event.ts, member=event.user, bot=bot, text=text, files=event.files, is_mention=is_mention
    )
    # Not the event's id: a mention comes as two events, `app_mention` and `message`.
    return new_task(message, event.channel, event.ts, sender=caller_for(config, event.user), queue=thread.key)


def _click_task(payload: _BlockActions) -> ChannelTask | None:
    if not (action := next((action for action in payload.actions if action.value), None)):
        return None
    click = ButtonClick(
        member=payload.user.id,
        channel=payload.channel.id,
        thread_ts=payload.message.thread_ts,
        action=action.action_id,
        interrupt_id=action.value or "",
    )
    cause = click.member, click.interrupt_id, click.action, action.action_ts, payload.trigger_id
    return new_task(click, *cause, queue=f"slack:{click.interrupt_id}")
