"""A remote task, as far as its updates have told of it, written into a turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from a2a import types as wire
from a2a.types import Part, TaskState
from google.protobuf.json_format import MessageToDict, ParseDict

from agentpool.messages import ChatMessage
from agentpool.nodes.external.a2a.parts import data_in, files_in, text_of
from agentpool.nodes.turn import Turn

_IDS = "task"
_ARTIFACTS = "artifacts"

UNDER_WAY = (TaskState.TASK_STATE_UNSPECIFIED, TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)


class A2aTaskReader:
    """Its artifacts are the answer, and what its status says on the way is reasoning."""

    def __init__(self, turn: Turn) -> None:
        self.id: str
        self.context_id: str
        self.id, self.context_id = turn.recall(_IDS) or ("", "")
        self.status = wire.TaskStatus()
        self._turn = turn
        kept = [ParseDict(artifact, wire.Artifact()) for artifact in turn.recall(_ARTIFACTS) or ()]
        self._artifacts = {artifact.artifact_id: list(artifact.parts) for artifact in kept}
        self._said = [self._text()]
        """What the transcript has of the artifacts."""
        self._behind = False
        self._progress: Sequence[Part] = ()

    @property
    def has_ended(self) -> bool:
        paused = TaskState.TASK_STATE_INPUT_REQUIRED, TaskState.TASK_STATE_AUTH_REQUIRED
        return self.status.state not in (*UNDER_WAY, *paused)

    def apply(self, update: wire.StreamResponse) -> bool:
        """Whether this was the stream's last word. A snapshot that waits is not: it may be from before our answer."""
        match update.WhichOneof("payload"):
            case "artifact_update":
                chunk = update.artifact_update
                self._identify(chunk.task_id, chunk.context_id)
                self._write(chunk.artifact, chunk.append)
            case "status_update":
                self._identify(update.status_update.task_id, update.status_update.context_id)
                self._report(update.status_update.status)
                return self.status.state not in UNDER_WAY
            case "task":
                self._identify(update.task.id, update.task.context_id)
                self._artifacts.update((one.artifact_id, list(one.parts)) for one in update.task.artifacts)
                self._catch_up()
                self._report(update.task.status)
            case "message":
                self._identify(update.message.task_id, update.message.context_id)
                self.status = wire.TaskStatus(state=TaskState.TASK_STATE_COMPLETED, message=update.message)
            case _:
                pass
        return self.has_ended

    def pause(self) -> None:
        """Keep what the turn needs when it goes on, perhaps in another process."""
        self._catch_up()
        artifacts = (wire.Artifact(artifact_id=name, parts=parts) for name, parts in self._artifacts.items())
        self._turn.remember(_ARTIFACTS, list(map(MessageToDict, artifacts)))

    def conclude(self) -> ChatMessage[Any]:
        closing = self.status.message.parts
        if not self._text():
            self._artifacts = {"": list(closing or self._progress)}
        elif closing:
            self._turn.transcript.add_reasoning(text_of(closing))
        self._catch_up()
        parts = [part for parts in self._artifacts.values() for part in parts]
        only_data = len(parts) == 1 and parts[0].HasField("data")
        return ChatMessage(data_in(parts[0]) if only_data else self._text(), files=files_in(parts))

    def _identify(self, task_id: str, context_id: str) -> None:
        if not (self.id or self.context_id):
            self.id, self.context_id = task_id, context_id
            self._turn.remember(_IDS, (task_id, context_id))

    def _report(self, status: wire.TaskStatus) -> None:
        if status.state in UNDER_WAY and status.message.parts and status.message != self.status.message:
            self._progress = status.message.parts
            self._turn.transcript.add_reasoning(f"{text_of(self._progress)}\n")
        self.status = status

    def _write(self, artifact: wire.Artifact, append: bool) -> None:
        name = artifact.artifact_id
        if not (append and name in self._artifacts):
            self._artifacts[name] = list(artifact.parts)
            return self._catch_up()
        earlier = self._artifacts[name]
        earlier += artifact.parts
        if self._behind or name != next(reversed(self._artifacts)):  # a stream of text can only grow at its end
            self._behind = True
        elif earlier[:1] and earlier[0].text:
            self._say(text_of(artifact.parts))
        else:
            self._catch_up()
        return None

    def _catch_up(self) -> None:
        text, said = self._text(), "".join(self._said)
        if not text.startswith(said):
            if self._behind or not text:
                self._turn.transcript.retract()
            self._turn.transcript.finish_message()
            self._said, said = [], ""
        self._behind = False
        self._say(text[len(said) :])

    def _say(self, text: str) -> None:
        self._said.append(text)
        self._turn.transcript.add_text(text)

    def _text(self) -> str:
        return "\n\n".join(filter(None, map(_text_of_artifact, self._artifacts.values())))


def _text_of_artifact(parts: Sequence[Part]) -> str:
    text = text_of(parts)
    return text.strip("\n") if parts and not parts[0].HasField("text") else text
