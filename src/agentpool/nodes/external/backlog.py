"""What was said in a session that an agent with a memory of its own has not heard."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agentpool.messages import File, Message, Text, since_summary
from agentpool.nodes.turn import Turn


@dataclass(frozen=True, slots=True)
class UnseenMessages:
    messages: Sequence[Message]
    """What the agent lacks of the conversation before this turn's input."""
    afresh: bool
    """The agent needs a new conversation: it has none, or the session was cleared or taken back since."""
    mark: str
    """Keep this once the agent has the input, and give it to `of` in its next turn."""

    @classmethod
    def of(cls, turn: Turn, mark: str | None) -> UnseenMessages:
        earlier, rest = turn.around_input()
        said = [*earlier, *rest]
        heard = next((index + 1 for index, message in enumerate(said) if message.id == mark), None)
        if heard is None:
            earlier = since_summary(earlier)
        else:
            earlier = [m for m in earlier[heard:] if m.node != turn.node.name and not m.summarizes]
        last = next((message for message in reversed(said) if message.role == "user"), said[-1])
        missed = [m for m in without_unanswered_files(turn, earlier) if (m.text or m.files) and m.status != "failed"]
        return cls(missed, heard is None, last.id)

    @property
    def text(self) -> str:
        """The messages as one text, to go before the input. Empty if there are none."""
        if not self.messages:
            return ""
        lines = [f"[{message.node or message.role}] {message.text}" for message in self.messages]
        return "\n\n".join(["Earlier in this conversation, which you have not seen:", *lines, "The new message:"])

    @property
    def files(self) -> list[File]:
        return [file for message in self.messages for file in message.files]


def without_unanswered_files(turn: Turn, messages: Sequence[Message]) -> list[Message]:
    """A file may be why its turn got no answer, and would then fail every later turn too."""
    said = turn.transcript.messages
    answered = {None, turn.run_id, *(m.run_id for m in said if m.role == "assistant" and m.status != "failed")}
    own = {message.id for message in turn.around_input()[1]}  # an input that is tried again keeps its files
    return [m if not m.files or m.run_id in answered or m.id in own else _without_files(m) for m in messages]


def omission_note(name: str) -> str:
    """What an agent is told in place of a file from a turn that failed."""
    return f"[The file {name} is left out, because its turn got no answer.]"


def _without_files(message: Message) -> Message:
    parts = (Text(omission_note(p.name or p.media_type)) if isinstance(p, File) else p for p in message.parts)
    return replace(message, parts=tuple(parts))
