"""The debugger's one door."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from sqlalchemy import Connection

from agentpool.agents.agent import Agent
from agentpool.debugger import checkpoints
from agentpool.debugger.checkpoints import Checkpoint, CheckpointHistory
from agentpool.debugger.timeline import Span, spans_of
from agentpool.errors import AgentPoolError, Conflict, Forbidden, InvalidRequest, RunError
from agentpool.graphs.outline import Outline, outline_of
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import Message, as_text
from agentpool.nodes.checkpoints import EVERY_STEP
from agentpool.nodes.node import AnyNode, HostLookup, with_parts
from agentpool.records import Run
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.runs.runner import Runner
from agentpool.store import logs, runs, sessions
from agentpool.store.journal import Journal, StepEdit
from agentpool.store.logs import RunChanges

RERUN_OF = "rerun_of"
"""In a re-run's metadata."""


class Debugger:
    """Every method raises `NotFound` for a run that the caller may not see."""

    def __init__(self, runner: Runner, host: HostLookup) -> None:
        self._runner = runner
        self._host = host
        self._database = host().storage

    async def history(self, caller: Caller, run_id: str) -> CheckpointHistory:
        await self._runner.bus.settle(run_id)
        return await self._database.read(CheckpointHistory, caller, run_id, self._host().redact)

    async def timeline(self, caller: Caller, run_id: str) -> tuple[Run, list[Span]]:
        history = await self.history(caller, run_id)
        return history.run, await self._database.read(spans_of, caller, history)

    def check_breakpoints(self, caller: Caller, name: str, breakpoints: Sequence[str]) -> None:
        """Raises `InvalidRequest` for one that would never be met, and `Forbidden` if the caller could not go on."""
        if not breakpoints:
            return
        _check_approver(caller)
        nodes = self._host().nodes_for(caller)
        parts = with_parts([root := nodes[name]])
        if any(map(_may_ask_others, parts)):
            parts = with_parts([root, *nodes.values(), *self._host().registry.values()])
        graphs = [node for node in parts if node is root or node.view or node.connections]
        steps = {(node.name, step) for node in graphs for step in _steps(outline_of(node))}
        steps |= {(node.name, step.id) for node in graphs if node.connections and node.view for step in node.view.steps}
        known = {EVERY_STEP, *(step for _, step in steps), *(f"{node}/{step}" for node, step in steps)}
        if unknown := [point for point in breakpoints if point not in known]:
            choice = ", ".join(_steps(outline_of(nodes[name])))
            raise InvalidRequest(f"breakpoints: There is no step {unknown[0]!r}. Those of {name} are {choice}.")

    async def breakpoints(self, caller: Caller, run_id: str) -> tuple[str, ...]:
        """A run that has ended has none."""

        def read(connection: Connection) -> tuple[str, ...]:
            run = runs.get(connection, caller, run_id)
            return () if run.ended_at else runs.request_of(connection, run.id).breakpoints

        return await self._database.read(read)

    async def set_breakpoints(self, caller: Caller, run_id: str, breakpoints: Sequence[str]) -> None:
        """Raises `Conflict` unless the run waits or is queued."""
        node = (await self._runner.get(caller, run_id)).node
        _check_approver(caller)
        self.check_breakpoints(caller, node, breakpoints)

        def write(connection: Connection) -> None:
            run = runs.get(connection, caller, run_id)
            if run.status not in ("waiting", "queued"):
                raise Conflict(f"The run is {run.status}. Breakpoints can be set while it waits or is queued.")
            request = replace(runs.request_of(connection, run.id), breakpoints=tuple(breakpoints))
            runs.update(connection, run.id, request=request)

        await self._database.write(write)

    async def edit(self, caller: Caller, run_id: str, path: str | None, change: StepEdit) -> Checkpoint:
        """Change a paused checkpoint, by default the only one. Raises `Conflict`, `Forbidden` or `InvalidRequest`."""
        history = await self.history(caller, run_id)
        path = _paused(history, path)
        _check_approver(caller)
        edit = self._merged(caller, history, path, change)

        def write(connection: Connection) -> Checkpoint:
            current = CheckpointHistory(connection, caller, run_id, self._host().redact)
            _paused(current, path)
            if current.edit(path) != history.edit(path):
                raise Conflict("The checkpoint was changed at the same time. Read it again.")
            run, written = current.run, Journal()
            current.journal.at(path).edit = written.at(path).edit = edit
            logs.write(connection, RunChanges(run.id, run.session_id, run.epoch, journal=written.rows))
            return current.checkpoint(path)

        return await self._database.sync(write)

    async def resume(self, caller: Caller, run_id: str, breakpoints: Sequence[str] | None = None) -> Run:
        """Go on from all of a run's breakpoints, perhaps to other ones. Raises `Conflict` if it stands at none."""
        run = await self._runner.get(caller, run_id)
        if not (answers := {asked.id: Answer(approved=True) for asked in run.interrupts if asked.kind == "breakpoint"}):
            raise Conflict(f"The run is {run.status}, and not at a breakpoint.")
        if breakpoints is not None:
            await self.set_breakpoints(caller, run_id, breakpoints)
        return (await self._runner.answer(caller, answers)).run

    async def rerun(
        self, caller: Caller, run_id: str, path: str, change: StepEdit, breakpoints: Sequence[str] = ()
    ) -> Run:
        """Run again from a checkpoint, in a fork of the session. Raises as `edit` and `Runner.submit` do."""
        history = await self.history(caller, run_id)
        run, edit = history.run, self._merged(caller, history, path, change)
        node = self._host().nodes_for(caller)[run.node]
        self.check_breakpoints(caller, run.node, breakpoints)
        if (lineage := history.lineage(path)) is None:
            raise Conflict(f"{path} lies inside a delegation or a subgraph. Run the step around it again.")
        if path and history.journal.root.definition != node.definition():
            raise Conflict(f"The steps of {run.node} have been edited since. Leave out `path` to run all of it again.")
        journal = checkpoints.journal_before(history, lineage)
        if path and edit:
            journal.at(path).edit = edit
        given = history.input if path else edit.get("input", history.input)
        options = _options_again(await self._database.read(runs.options_of, run.id), caller, run, node)
        fork, sent = await self._database.write(checkpoints.session_before, caller, run)
        # Stored messages have been through middleware, which a run from the top applies again.
        if not (sent and (path or given == "")):
            sent = [Message.user(*filter(None, [as_text(given)]), *(file for m in sent for file in m.files))]
        request = RunRequest(
            node=run.node,
            messages=tuple(replace(message, id=new_id("msg"), run_id=None) for message in sent),
            data=None if isinstance(given, str) else given,
            caller=caller,
            session=fork.id,
            detached=True,
            options=options,
            origin="debugger",
            metadata={RERUN_OF: run.id},
            breakpoints=tuple(breakpoints),
            journal=journal.rows,
        )
        try:
            return await self._runner.submit(request)
        except AgentPoolError:
            await self._database.write(sessions.delete, fork.id)
            raise

    def _merged(self, caller: Caller, history: CheckpointHistory, path: str, change: StepEdit) -> StepEdit:
        """A checkpoint's edit with a further change. What is sent back as it was shown is no change."""
        seen, mark = history.checkpoint(path), history.marks.get(path)
        state, new = change.get("state", {}), StepEdit()
        if "input" in change and change["input"] != seen.input:
            if not (mark and mark.stateful):
                new["input"] = change["input"]
            elif isinstance(given := change["input"], dict):
                state = _differences(cast("dict[str, Any]", given), seen.state) | _differences(state, seen.state)
            else:
                raise InvalidRequest(f"input: {seen.step} is given the state, so this must be an object.")
        state, earlier = _differences(state, seen.state), history.edit(path)
        if path and (new or state) and not caller.is_admin:
            raise Forbidden("It takes an admin to change a step's input or state.")
        if path and "input" in new and mark and mark.inline:
            raise InvalidRequest(f"input: {seen.step} answers the input of the step or run around it. Change that.")
        if not (mark and mark.stateful) and (unknown := state.keys() - seen.state.keys()):
            raise InvalidRequest(f"state: There is no {min(unknown)!r}. It holds {', '.join(seen.state) or 'nothing'}.")
        if state:
            new["state"] = earlier.get("state", {}) | state
        self._check_fit(caller, history, seen, new)
        return earlier | new

    def _check_fit(self, caller: Caller, history: CheckpointHistory, seen: Checkpoint, new: StepEdit) -> None:
        host = self._host(history.run)
        nodes = with_parts([*host.nodes_for(caller).values(), *host.registry.values()])
        if (node := next((node for node in nodes if node.name == seen.graph), None)) is None:
            return
        try:
            if "state" in new:
                node.check_state(seen.state, new["state"])
            if "input" in new and (taker := _member(node, seen.step) if seen.path else node):
                if not as_text(new["input"]).strip():
                    raise InvalidRequest("input: There is nothing to answer.")
                taker.contract.read_request(taker.name, new["input"])
        except RunError as error:
            raise InvalidRequest(str(error)) from None


def _options_again(options: RunOptions, caller: Caller, run: Run, node: AnyNode) -> RunOptions:
    """With the run's prompt version, unless the caller names another, or it was not asked for and is gone."""
    is_there = node.prompt_versions and run.prompt_version in node.prompt_versions.by_name
    version = caller.prompt_version or (run.prompt_version if is_there else options.prompt_version)
    return replace(options, prompt_version=version)


def _paused(history: CheckpointHistory, path: str | None) -> str:
    waits = history.run.status == "waiting"
    paused = [mark.path for mark in history.marks.values() if waits and mark.status == "paused"]
    if path is None and len(paused) > 1:
        raise InvalidRequest(f"path: Several steps are paused. Name one of {', '.join(paused)}.")
    if path is None and paused:
        return paused[0]
    if path is None or history.checkpoint(path).path not in paused:
        raise Conflict("Only a step that waits at a breakpoint can be changed. Re-run it with the change instead.")
    return path


def _check_approver(caller: Caller) -> None:
    if not caller.can_approve:
        raise Forbidden("Breakpoints are for someone who may approve; this credential may not.")


def _differences(given: Mapping[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key not in shown or as_text([value]) != as_text([shown[key]])}


def _may_ask_others(node: AnyNode) -> bool:
    if isinstance(node, Agent):
        return bool(node.delegates)
    return node.kind in ("class", "custom")


def _member(node: AnyNode, step_id: str) -> AnyNode | None:
    pairs = zip(node.plan.steps, node.members, strict=True) if node.plan else ()
    return next((member for step, member in pairs if step.id == step_id), None)


def _steps(outline: Outline) -> list[str]:
    return [node.id for node in outline.nodes if node.breakable]
