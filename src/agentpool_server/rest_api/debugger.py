"""The debugger's routes: timelines, checkpoints, breakpoints, edits and re-runs."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import Field
from starlette.responses import Response

from agentpool.records import Page
from agentpool.service import Checkpoint, ModelExchange, Outline, Span, StepEdit
from agentpool_server.rest_api.operations import Breakpoints, Json, JsonObject, Paging, RestBody, RestCall, Wait
from agentpool_server.rest_api.runs import ListedRun, listed_run, run_response


class RunBreakpoints(RestBody):
    breakpoints: Breakpoints = Field(default=[])


class Continuation(RestBody):
    breakpoints: Breakpoints | None = None
    """Replace the run's breakpoints first."""
    step: bool = False
    """Pause again before the next step. The breakpoints stay as they are."""
    wait: Wait = True


class StateChange(RestBody):
    path: str | None = None
    """The checkpoint's. Default: the one that is paused or, for a re-run, the run itself."""
    input: Json = None
    """Replaces the step's input."""
    state: JsonObject = Field(default={})
    """Replaces these keys of the state."""

    @property
    def edit(self) -> StepEdit:
        return StepEdit(state=self.state) if self.input is None else StepEdit(input=self.input, state=self.state)


class Rerun(StateChange):
    breakpoints: Breakpoints = Field(default=[])
    wait: Wait = True


@dataclass(frozen=True, slots=True)
class BreakpointsView:
    breakpoints: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Timeline:
    """`spans` are in order of time, and `parent_id` makes them a tree. `rerun_of` is the run that this one repeats.

    `graph` is the one that the run took, and null if that is no longer known.
    """

    run: ListedRun
    rerun_of: str | None
    spans: list[Span]
    graph: Outline | None


async def get_timeline(call: RestCall, run_id: str) -> Timeline:
    """Get a run's steps, model calls and tools, with their inputs, outputs, usage and times."""
    run, spans, graph = await call.service.debugger.timeline(call.caller, run_id)
    return Timeline(await listed_run(call, run), run.rerun_of, spans, graph)


async def get_model_request(call: RestCall, run_id: str, request_id: str) -> ModelExchange:
    """Get all that one model request sent and received, by the `request_id` of its span.

    It takes an admin.
    """
    return await call.service.debugger.model_request(call.caller, run_id, request_id)


async def list_checkpoints(call: RestCall, run_id: str, query: Paging) -> Page[Checkpoint]:
    """List a run's checkpoints: the run itself, and then each visit to a step."""
    history = await call.service.debugger.history(call.caller, run_id)
    paths = {str(number): path for number, path in enumerate(history.paths, 1)}  # the run's own path is empty
    page = query.of(list(paths))
    return Page([history.checkpoint(paths[number]) for number in page.items], page.next)


async def get_breakpoints(call: RestCall, run_id: str) -> BreakpointsView:
    """Get the steps before which a run will pause."""
    return BreakpointsView(await call.service.debugger.breakpoints(call.caller, run_id))


async def set_breakpoints(call: RestCall, run_id: str, body: RunBreakpoints) -> BreakpointsView:
    """Replace the breakpoints of a run that waits or is queued."""
    await call.service.debugger.set_breakpoints(call.caller, run_id, body.breakpoints)
    return BreakpointsView(tuple(body.breakpoints))


async def edit_state(call: RestCall, run_id: str, body: StateChange) -> Checkpoint:
    """Change the input or the state of a step that is paused at a breakpoint."""
    return await call.service.debugger.edit(call.caller, run_id, body.path, body.edit)


async def continue_run(call: RestCall, run_id: str, body: Continuation) -> Response:
    """Continue from a run's breakpoints, and get the run as `invoke` gives it."""
    return await run_response(
        call, await call.service.debugger.resume(call.caller, run_id, body.breakpoints, step=body.step), wait=body.wait
    )


async def rerun(call: RestCall, run_id: str, body: Rerun) -> Response:
    """Run again from a checkpoint, in a fork of the session, and get the new run as `invoke` gives it.

    The original stays as it is. No approval is carried over.
    """
    run = await call.service.debugger.rerun(call.caller, run_id, body.path or "", body.edit, body.breakpoints)
    return await run_response(call, run, wait=body.wait)
