"""Any log that a run could write, as `agentpool.events` describes it, cut into batches anywhere."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import count, pairwise

from hypothesis import strategies as st

from agentpool import events as ev
from agentpool.errors import Failure, Unavailable
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import ChatMessage, ToolCall, ToolResult, Usage, now
from agentpool.records import Cursor, EventRecord, Run

RUN, ROOT = f"run_{0:032x}", f"ses_{0:032x}"
FAILURE = Failure("model_error", "The model failed.")
TEXTS = st.sampled_from(["a", "two words ", " ", "\n\n", '"\\', "안녕 😀", "\u2028\x85", "\0", "\r\ndata: [DONE]\n\n"])
STATES = st.sampled_from([{}, {"a": 1}, {"a": [1, None], "b/~": {}}, {"a": None}, [1], "text"])
ENDINGS = "completed", "max_tokens", "refusal", "client_calls", "failed", "cancelled", "cut"
LONGEST = 40


class NoFiles:
    """A fake service for files, of which the generated logs have none."""

    async def event_with_data(self, run_id, event, up_to):
        return event

    async def with_data(self, reply, up_to=None):
        return reply


@dataclass(frozen=True)
class Log:
    events: list
    """There is no ending among them if the server stopped first."""
    breaks: int
    """A bit for each position after which a reader has to wait for more."""

    files = NoFiles()

    def breaks_at(self, position):
        return self.breaks >> position & 1 or position == len(self.events)

    def run_at(self, position):
        fields = {"node": "desk", "origin": "test", "prompt": "hi", "metadata": {}, "detached": False}
        return Run(id=RUN, session_id=ROOT, status="running", created_at=now(), position=position, **fields)

    def segments(self):
        """Yield each segment between waits: the run at the segment's start, and the segment's events."""
        waits = [number for number, event in enumerate(self.events, 1) if isinstance(event, ev.RunWaiting)]
        for start, end in pairwise([0, *waits, None]):
            while isinstance(self.events[start], ev.InterruptClosed):  # by the request itself
                start += 1
            yield self.run_at(start), self.events[start:end]

    async def follow(self, run, after=None):
        """A fake `Runner.follow`."""
        batch = []
        for position, event in enumerate(self.events, 1):
            if after is None or position > after.position:
                batch.append(EventRecord(RUN, position, event))
            if batch and self.breaks_at(position):
                yield batch
                batch = []
        if not isinstance(self.events[-1], ev.Ending):
            raise Unavailable("The server is shutting down.")

    async def release(self, run):
        pass

    def with_cursors(self):
        return [(event, Cursor(RUN, position)) for position, event in enumerate(self.events, 1)]


def said(events, session=ROOT, *, with_void=False):
    """The text of each message that has some, by its id."""
    texts = {}
    for event in events:
        if isinstance(event, ev.TextDelta) and event.session_id == session:
            texts[event.message_id] = texts.get(event.message_id, "") + event.text
        elif isinstance(event, ev.MessageRetracted) and not with_void:
            texts.pop(event.message_id, None)
    return texts


@dataclass
class _Turn:
    id: str
    parent: "_Turn | None" = None
    call: str | None = None
    """The parent's call that delegated. Without one, the turn is a step."""
    draft: str | None = None
    finished: str | None = None
    """The last message, for as long as it can be taken back."""
    calls: list = field(default_factory=list)
    children: list = field(default_factory=list)

    @property
    def free_calls(self):
        return [call for call in self.calls if call not in [child.call for child in self.children]]

    def family(self):
        """Parents first."""
        return [self, *(turn for child in self.children for turn in child.family())]


class _Author:
    def __init__(self, draw):
        self.events = [ev.RunStarted(ROOT, RUN, "desk")]
        self.root = _Turn(ROOT)
        self._draw = draw
        self._numbers = count(1)

    def move(self):
        moves = [self.crash, self.wait, self.change_state]
        for turn in self.root.family():
            moves += [partial(move, turn) for move in self._moves_of(turn)]
        self._pick(moves[::-1])()

    def _moves_of(self, turn):
        if turn.free_calls:
            yield from (self.delegate, self.give_result, self.plan)
        if not (turn.calls or turn.draft):
            yield self.add_member
        if turn.parent:
            yield self.end_child
        if not (turn.calls or turn.children):
            if turn.draft or turn.finished:
                yield self.retract
            yield from (self.finish, partial(self.write, kind=ev.ReasoningDelta), self.write, self.write)

    def write(self, turn, kind=ev.TextDelta):
        turn.draft, turn.finished = turn.draft or self._id("msg"), None
        self.events.append(kind(turn.id, turn.draft, self._draw(TEXTS)))

    def finish(self, turn):
        message_id = turn.draft = turn.draft or self._id("msg")
        self._close(turn, "complete")
        turn.calls = [self._id("call") for _ in range(self._pick([1, 0, 2]))]
        turn.finished = None if turn.calls else message_id
        for call in turn.calls:
            self.events.append(ev.ToolCallStarted(turn.id, message_id, call, "refund", self._pick([{}, {"id": 7}])))

    def retract(self, turn):
        self.events.append(ev.MessageRetracted(turn.id, turn.draft or turn.finished))
        turn.draft = turn.finished = None

    def give_result(self, turn):
        turn.calls.remove(call := self._pick(turn.free_calls))
        content, outcome = self._pick(["done", "", None, {"a": [1]}]), self._pick(["success", "failed", "rejected"])
        self.events.append(ev.ToolCallFinished(turn.id, self._id("msg"), ToolResult(call, "refund", content, outcome)))

    def plan(self, turn):
        self.events.append(ev.PlanUpdated(turn.id, self._pick([(ev.PlanEntry("Look"),), ()])))

    def change_state(self):
        self.events.append(ev.StateChanged(ROOT, self._draw(STATES)))

    def delegate(self, turn):
        self._spawn(_Turn(self._id("ses"), turn, self._pick(turn.free_calls)))

    def add_member(self, turn):
        self._spawn(_Turn(self._id("ses"), turn))

    def end_child(self, turn):
        status = self._pick(["completed", "failed", "cancelled"])
        if status == "completed":
            self._wind_up(turn)
        for ending in reversed(turn.family()):
            its_status = status if ending is turn else "cancelled"
            self._close(ending, its_status)
            self._leave(ending, its_status)
        turn.parent.children.remove(turn)

    def wait(self):
        """Some or all of the open calls ask, or else a breakpoint does. They are answered one by one or together."""
        for turn in reversed(self.root.family()):
            self._close(turn, "complete")
            if turn.parent:
                self._leave(turn, "waiting")
        calls = [(turn, call) for turn in self.root.family() for call in turn.free_calls]
        asked = [self._interrupt(*call) for call in calls[:3] or [(self.root, None)]]
        while asked:
            self.events.append(ev.RunWaiting(ROOT, RUN, tuple(asked), Usage()))
            for _ in range(self._draw(st.integers(1, len(asked)))):
                answer = Answer(approved=self._draw(st.booleans()))
                closed = replace(asked.pop(), status="approved" if answer.approved else "rejected", answer=answer)
                self.events.append(ev.InterruptClosed(ROOT, closed))
        self.crash()

    def crash(self):
        self.events.append(ev.RunResumed(ROOT, RUN, "desk"))
        for turn in self.root.family():
            if turn.draft:
                self.retract(turn)
        for turn in self.root.family()[1:]:
            self._enter(turn, resumed=True)

    def end(self):
        match ending := self._pick(ENDINGS):
            case "cut":
                pass
            case "failed":
                self.events.append(ev.RunFailed(ROOT, RUN, FAILURE))
            case "cancelled":
                self.events.append(ev.RunCancelled(ROOT, RUN))
            case _:
                text = self._wind_up(self.root)
                calls = (ToolCall(self._id("call"), "weather", {}),) if ending == "client_calls" else ()
                reason = "finished" if ending == "completed" else ending
                self.events.append(
                    ev.RunCompleted(ROOT, RUN, ChatMessage(text, stop_reason=reason, client_calls=calls))
                )

    def _wind_up(self, turn):
        while turn.children:
            self.end_child(turn.children[0])
        while turn.calls:
            self.give_result(turn)
        self.write(turn)
        text = said(self.events, turn.id)[turn.draft]
        self._close(turn, "complete")
        return text

    def _close(self, turn, status):
        if turn.draft:
            self.events.append(ev.MessageFinished(turn.id, turn.draft, status))
        turn.draft = turn.finished = None

    def _spawn(self, child):
        child.parent.finished = None
        child.parent.children.append(child)
        self._enter(child, resumed=False)

    def _enter(self, child, *, resumed):
        if not child.call:
            self.events.append(ev.StepStarted(child.parent.id, f"/{child.id}", "ask"))
        self.events.append(ev.SpawnSessionStart(child.parent.id, child.id, "clerk", child.call, resumed))

    def _leave(self, child, status):
        error = FAILURE if status == "failed" else None
        self.events.append(ev.SpawnSessionEnd(child.parent.id, child.id, "clerk", status, error))
        if not child.call:
            self.events.append(ev.StepFinished(child.parent.id, f"/{child.id}", "ask", status))

    def _interrupt(self, turn, call):
        kind = self._pick(["approval", "question"]) if call else "breakpoint"
        return Interrupt(
            id=self._id("int"),
            kind=kind,
            run_id=RUN,
            session_id=ROOT,
            asking_session_id=turn.id,
            node="desk",
            key="",
            message="May I?",
            tool=call and "refund",
            call_id=call,
            arguments={"question": "May I?", "options": [], "multiple": False} if kind == "question" else {},
            expires_at=now() + timedelta(days=1),
        )

    def _pick(self, choices):
        return choices[self._draw(st.integers(0, len(choices) - 1))]

    def _id(self, prefix):
        return f"{prefix}_{next(self._numbers):012x}{0:020x}"


@st.composite
def logs(draw):
    author = _Author(draw)
    for _ in range(draw(st.integers(0, LONGEST))):
        author.move()
    author.end()
    events = author.events
    if draw(st.integers(0, 30)) == 30:  # it never started
        events = [draw(st.sampled_from([ev.RunCancelled(ROOT, RUN), ev.RunFailed(ROOT, RUN, FAILURE)]))]
    return Log(events, draw(st.sampled_from([-1, 0]) | st.binary(min_size=32, max_size=32).map(int.from_bytes)))
