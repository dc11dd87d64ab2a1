"""`Debugger`, the service behind the debugging routes of the REST API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic import TypeAdapter
from sqlalchemy import Connection

from agentpool.agents.agent import Agent
from agentpool.debugger import checkpoints
from agentpool.debugger.checkpoints import Checkpoint, CheckpointHistory
from agentpool.debugger.model_requests import ModelExchange, exchange_of
from agentpool.debugger.timeline import Span, spans_of
from agentpool.errors import AgentPoolError, Conflict, Forbidden, InvalidRequest, RunError
from agentpool.graphs.outline import Outline, outline_of
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import Message, as_text
from agentpool.nodes.checkpoints import EVERY_STEP, ONE_STEP
from agentpool.nodes.node import AnyNode, HostLookup, with_parts
from agentpool.records import RERUN_OF, Run
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.runs.runner import Runner
from agentpool.store import audit, logs, runs, sessions
from agentpool.store.journal import Journal, StepEdit
from agentpool.store.logs import RunChanges

_OUTLINE = TypeAdapter(Outline)


class Debugger:
    """Inspects, pauses, edits and repeats runs. Methods raise `NotFound` for a run that the caller may not see."""

    def __init__(self, runner: Runner, host: HostLookup) -> None:
        self._runner = runner
        self._host = host
        self._database = host().storage

    async def history(self, caller: Caller, run_id: str) -> CheckpointHistory:
        await self._runner.bus.flush(run_id)
        history = await self._database.read(CheckpointHistory, caller, run_id, self._host().redact)
        await audit.record_reads(self._database, caller, history.run.session_id)
        return history

    async def timeline(self, caller: Caller, run_id: str) -> tuple[Run, list[Span], Outline | None]:
        """A run, its spans, and the graph that it ran, if that is still known."""
        history = await self.history(caller, run_id)
        return history.run, await self._database.read(spans_of, caller, history), self._outline(caller, history)

    async def model_request(self, caller: Caller, run_id: str, request_id: str) -> ModelExchange:
        """All that a request sent and received. It shows the agent's configuration, so it takes an admin."""
        history = await self.history(caller, run_id)
        if not caller.is_admin:
            raise Forbidden("It takes an admin to read all that a model was sent.")
        return await self._database.read(exchange_of, history, request_id)

    def check_breakpoints(self, caller: Caller, name: str, breakpoints: Sequence[str]) -> None:
        """Raises `InvalidRequest` for an unknown step, and `Forbidden` if the caller may not resume the run."""
        if not breakpoints:
            return
        _check_approver(caller)
        nodes = self._host().nodes_for(caller)
        parts = with_parts([root := nodes[name]])
        if any(map(_may_call_other_nodes, parts)):
            parts = with_parts([root, *nodes.values(), *self._host().registry.values()])
        graphs = [node for node in parts if node is root or node.view or node.connections]
        steps = {(node.name, step) for node in graphs for step in _breakable_steps(outline_of(node))}
        steps |= {(node.name, step.id) for node in graphs if node.connections and node.view for step in node.view.steps}
        known = {EVERY_STEP, *(step for _, step in steps), *(f"{node}/{step}" for node, step in steps)}
        if unknown := [point for point in breakpoints if point not in known]:
            available = ", ".join(_breakable_steps(outline_of(nodes[name])))
            raise InvalidRequest(f"breakpoints: There is no step {unknown[0]!r}. Those of {name} are {available}.")

    async def breakpoints(self, caller: Caller, run_id: str) -> tuple[str, ...]:
        """A run's breakpoints. A run that has ended has none."""

        def read(connection: Connection) -> tuple[str, ...]:
            run = runs.get(connection, caller, run_id)
            return () if run.ended_at else runs.request_of(connection, run.id).breakpoints

        return await self._database.read(read)

    async def set_breakpoints(self, caller: Caller, run_id: str, breakpoints: Sequence[str]) -> None:
        """Replace a run's breakpoints. Raises `Conflict` if it has ended."""
        node = (await self._runner.get(caller, run_id)).node
        _check_approver(caller)  # also for an empty list, which `check_breakpoints` accepts from anyone
        self.check_breakpoints(caller, node, breakpoints)

        def write(connection: Connection) -> None:
            run = runs.get(connection, caller, run_id)
            if run.ended_at:
                raise Conflict(f"The run is {run.status}. Give the breakpoints to a re-run.")
            request = replace(runs.request_of(connection, run.id), breakpoints=tuple(breakpoints))
            runs.update(connection, run.id, request=request)
            written = Journal()
            written.root.breakpoints = request.breakpoints
            logs.write(connection, RunChanges(run.id, run.session_id, run.epoch, journal=written.rows))

        await self._database.write(write)
        self._database.on_change()

    async def edit(self, caller: Caller, run_id: str, path: str | None, change: StepEdit) -> Checkpoint:
        """Change a paused checkpoint, by default the only one. Raises `Conflict`, `Forbidden` or `InvalidRequest`."""
        history = await self.history(caller, run_id)
        path = _paused_path(history, path)
        _check_approver(caller)
        edit = self._merge_edit(caller, history, path, change)

        def write(connection: Connection) -> Checkpoint:
            current = CheckpointHistory(connection, caller, run_id, self._host().redact)
            _paused_path(current, path)
            if current.edit(path) != history.edit(path):
                raise Conflict("The checkpoint was changed at the same time. Read it again.")
            run, written = current.run, Journal()
            written.at(path).edit = edit
            logs.write(connection, RunChanges(run.id, run.session_id, run.epoch, journal=written.rows))
            return CheckpointHistory(connection, caller, run_id, self._host().redact).checkpoint(path)

        return await self._database.sync(write)

    async def resume(
        self, caller: Caller, run_id: str, breakpoints: Sequence[str] | None = None, *, step: bool = False
    ) -> Run:
        """Continue from all open breakpoints, perhaps with new ones or by one step. Raises `Conflict` for none."""
        run = await self._runner.get(caller, run_id)
        open_ids = [interrupt.id for interrupt in run.interrupts if interrupt.kind == "breakpoint"]
        if not open_ids:
            raise Conflict(f"The run is {run.status}, and not at a breakpoint.")
        if breakpoints is not None:
            await self.set_breakpoints(caller, run_id, breakpoints)
        answer = Answer(approved=True, value=ONE_STEP if step else None)
        return (await self._runner.answer(caller, dict.fromkeys(open_ids, answer))).run

    async def rerun(
        self, caller: Caller, run_id: str, path: str, change: StepEdit, breakpoints: Sequence[str] = ()
    ) -> Run:
        """Run again from a checkpoint, in a fork of the session. Raises as `edit` and `Runner.submit` do."""
        history = await self.history(caller, run_id)
        run, edit = history.run, self._merge_edit(caller, history, path, change)
        node = self._host().nodes_for(caller)[run.node]
        self.check_breakpoints(caller, run.node, breakpoints)
        if (steps := history.enclosing_steps(path)) is None:
            raise Conflict(f"{path} lies inside a delegation or a subgraph. Run the step around it again.")
        if path and history.journal.root.definition != node.definition():
            raise Conflict(f"The steps of {run.node} have been edited since. Leave out `path` to run all of it again.")
        journal = checkpoints.journal_before(history, steps)
        if path and edit:
            journal.at(path).edit = edit
        run_input = history.input if path else edit.get("input", history.input)
        options = _rerun_options(await self._database.read(runs.options_of, run.id), caller, run, node)
        fork, messages = await self._database.write(checkpoints.fork_before, caller, run)
        # The prompt and the stored messages have been through middleware, which must not rewrite them twice.
        rewrites = history.journal.input_rewrites() if not path and run_input == run.prompt else {}
        for key, rewrite in rewrites.items():
            journal.put(key, rewrite)
        if not (messages and (path or rewrites or run_input == "")):
            files = [file for message in messages for file in message.files]
            messages = [Message.user(*filter(None, [as_text(run_input)]), *files)]
        request = RunRequest(
            node=run.node,
            messages=tuple(replace(message, id=new_id("msg"), run_id=None) for message in messages),
            data=None if isinstance(run_input, str) else run_input,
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

    def _outline(self, caller: Caller, history: CheckpointHistory) -> Outline | None:
        """A run that kept no graph is drawn on today's only if that is the same."""
        run, journal = history.run, history.journal.root
        if journal.outline:
            return _OUTLINE.validate_python(journal.outline)
        node = self._host().nodes_for(caller).get(run.node)
        return outline_of(node) if node and (not run.started_at or node.definition() == journal.definition) else None

    def _merge_edit(self, caller: Caller, history: CheckpointHistory, path: str, change: StepEdit) -> StepEdit:
        """Add a change to a checkpoint's edit. Values sent back as they were shown, perhaps redacted, are ignored."""
        checkpoint, step = history.checkpoint(path), history.stored.get(path)
        state, new = change.get("state", {}), StepEdit()
        if "input" in change and change["input"] != checkpoint.input:
            if not (step and step.stateful):
                new["input"] = change["input"]
            elif isinstance(value := change["input"], dict):
                from_input = _differences(cast("dict[str, Any]", value), checkpoint.state)
                state = from_input | _differences(state, checkpoint.state)
            else:
                raise InvalidRequest(f"input: {checkpoint.step} is given the state, so this must be an object.")
        state, earlier = _differences(state, checkpoint.state), history.edit(path).copy()
        if path and (new or state) and not caller.is_admin:
            raise Forbidden("It takes an admin to change a step's input or state.")
        if path and "input" in new and step and step.inline:
            raise InvalidRequest(
                f"input: {checkpoint.step} answers the input of the step or run around it. Change that."
            )
        if not (step and step.stateful) and (unknown := state.keys() - checkpoint.state.keys()):
            raise InvalidRequest(
                f"state: There is no {min(unknown)!r}. It holds {', '.join(checkpoint.state) or 'nothing'}."
            )
        if state:
            new["state"] = earlier.get("state", {}) | state
            if "input" not in change:  # the input follows from the new state, and not from an earlier edit
                earlier.pop("input", None)
        self._validate_edit(caller, history, checkpoint, new)
        return earlier | new

    def _validate_edit(self, caller: Caller, history: CheckpointHistory, checkpoint: Checkpoint, new: StepEdit) -> None:
        host = self._host(history.run)
        nodes = with_parts([*host.nodes_for(caller).values(), *host.registry.values()])
        if (node := next((node for node in nodes if node.name == checkpoint.graph), None)) is None:
            return
        try:
            if "state" in new:
                node.check_state(checkpoint.state, new["state"])
            if "input" in new and (receiver := _member(node, checkpoint.step) if checkpoint.path else node):
                if not as_text(new["input"]).strip():
                    raise InvalidRequest("input: There is nothing to answer.")
                receiver.contract.read_request(receiver.name, new["input"])
        except RunError as error:
            raise InvalidRequest(str(error)) from None


def _rerun_options(options: RunOptions | None, caller: Caller, run: Run, node: AnyNode) -> RunOptions:
    """The original run's options and prompt version. Raises `Conflict` if the options have been pruned.

    The caller may name another version. A version that was chosen by default, and no longer exists, is dropped.
    """
    if options is None:
        raise Conflict(
            "The instructions, context, tools or settings that the client sent with this run are no longer stored, "
            "so it cannot be repeated. Send it again from the client."
        )
    still_exists = node.prompt_versions and run.prompt_version in node.prompt_versions.by_name
    version = caller.prompt_version or (run.prompt_version if still_exists else options.prompt_version)
    return replace(options, prompt_version=version)


def _paused_path(history: CheckpointHistory, path: str | None) -> str:
    """Check that the checkpoint at `path` is paused. Without a path, find the only paused checkpoint."""
    is_waiting = history.run.status == "waiting"
    paused = [step.path for step in history.stored.values() if is_waiting and step.status == "paused"]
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


def _differences(sent: Mapping[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    """The entries whose JSON differs from what was shown."""
    return {key: value for key, value in sent.items() if key not in shown or as_text([value]) != as_text([shown[key]])}


def _may_call_other_nodes(node: AnyNode) -> bool:
    if isinstance(node, Agent):
        return bool(node.delegates)
    return node.kind in ("class", "custom")


def _member(node: AnyNode, step_id: str) -> AnyNode | None:
    pairs = zip(node.plan.steps, node.members, strict=True) if node.plan else ()
    return next((member for step, member in pairs if step.id == step_id), None)


def _breakable_steps(outline: Outline) -> list[str]:
    return [node.id for node in outline.nodes if node.breakable]
