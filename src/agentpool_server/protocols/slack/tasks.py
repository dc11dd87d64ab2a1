"""The states of Slack's stored tasks. They are a stored format, so keep the field names."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, Discriminator, TypeAdapter

from agentpool.ids import stable_id
from agentpool.requests import Caller
from agentpool.service import ChannelTask

CHANNEL = "slack"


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
    """The app's own member id, if the event told it."""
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
    """The `ts` of each, by a name. None stands for a post that was begun, and may or may not have arrived."""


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
    """An approval or a question, which is updated when it closes. `runs.approvals` stores some of these too."""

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
