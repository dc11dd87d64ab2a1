"""The steps of a script, and the prompt that carries them. Import them from `tests.support.upstream`."""

import base64
import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Say:
    """Answer in text, a word to a chunk.

    `{result}` stands for the last tool result, `{results}` for all of the last round joined by " | ", and `{prompt}`
    for the user's message (which hands the script on to the next member of a team).
    """

    text: str
    reasoning: str = ""
    finish_reason: str = "stop"


class Call:
    """Call a tool: `Call("refund", order_id=7)`, or with raw arguments, `Call("refund", '{"order_id": ')`."""

    def __init__(self, tool, raw=None, /, *, call_id=None, **arguments):
        self.tool = tool
        self.arguments = json.dumps(arguments) if raw is None else raw
        self.call_id = call_id


class Calls:
    """Call several tools in one response, or one after some text or reasoning."""

    def __init__(self, *calls, text="", reasoning=""):
        self.calls = calls
        self.text = text
        self.reasoning = reasoning


@dataclass
class Output:
    """Give a structured answer: through the output tool if one is offered, else as JSON text."""

    value: Any
    tool: str = "final_result"


@dataclass
class HttpError:
    """Answer with an error status, however often the request is repeated."""

    status: int
    message: str = "scripted failure"


@dataclass
class Cut:
    """Send some text, then end the response cleanly, with no finish reason."""

    text: str = "half an"


@dataclass
class Die:
    """Send some text, then reset the connection."""

    text: str = "half an"


@dataclass
class ErrorChunk:
    """Send some text, then a chunk that holds an error and no choices."""

    text: str = "half an"
    message: str = "scripted failure"


@dataclass
class Hold:
    """Send some text, wait for `upstream.release(hold)`, and go on with `then`: more text, or another step."""

    text: str = "so far"
    then: Any = " and the rest"
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])


class Raw:
    """Stream exactly these: a string as it is, and a dict as a data line, with a chunk's envelope around it.

    A string can hold part of a character, as `bytes.decode(errors="surrogateescape")` gives it.
    """

    def __init__(self, *chunks):
        self.chunks = chunks


_STEPS = {step.__name__: step for step in (Say, Call, Calls, Output, HttpError, Cut, Die, ErrorChunk, Hold, Raw)}
_SCRIPT = re.compile(r"script-[0-9a-f]{12}-([\w-]+=*)")


def script(*steps, **steps_by_model):
    """A unique one-line prompt that makes the upstream play `steps`, or for `openai:alpha` those in `alpha=[...]`."""
    plan = json.dumps({"*": steps, **steps_by_model}, default=lambda step: {"$step": type(step).__name__, **vars(step)})
    return f"script-{uuid.uuid4().hex[:12]}-{base64.urlsafe_b64encode(plan.encode()).decode()}"


def steps_in(text, model):
    """The steps that the first script in `text` has for `model`."""
    if not (found := _SCRIPT.search(text)):
        return []
    plan = json.loads(base64.urlsafe_b64decode(found[1]), object_hook=_revive)
    return plan.get(model, plan["*"])


def _revive(fields):
    if "$step" not in fields:
        return fields
    step = object.__new__(_STEPS[fields.pop("$step")])
    vars(step).update(fields)
    return step
