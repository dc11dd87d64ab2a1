"""Executes a claimed run until it ends, waits or is requeued."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from pydantic_ai.toolsets import AbstractToolset

from agentpool.agents.agent import AuxiliaryAgent
from agentpool.bus import EventBus
from agentpool.cancellation import NODE_GRACE, abandon
from agentpool.environment.execution import ExecutionEnvironment
from agentpool.errors import Failure, RunError, Unavailable
from agentpool.events import Event, RunCancelled, RunCompleted, RunFailed, RunResumed, RunStarted, RunWaiting
from agentpool.manifest.settings import RunLimitsConfig
from agentpool.messages import ChatMessage, Message, Reply, Usage, now
from agentpool.nodes.checkpoints import pause_before_run
from agentpool.nodes.hooks import RunCompletedNotice
from agentpool.nodes.node import AnyNode, HostContext, Turn
from agentpool.nodes.transcript import Transcript
from agentpool.nodes.turn import ActiveRun, Suspended
from agentpool.observability.observer import RunObserver
from agentpool.records import RunStatus
from agentpool.runs import approvals, inputs, replacements, resent, steering, transitions
from agentpool.runs.limits import StartPacer
from agentpool.runs.pipeline import TurnPipeline
from agentpool.runs.replacements import RunInput
from agentpool.runs.transitions import RunClaim
from agentpool.store import channel_tasks, outbox
from agentpool.store.database import wait_for_database
from agentpool.store.journal import Journal, JournalKey
from agentpool.store.logs import RunChanges
from agentpool.threads import thread_limit

logger = logging.getLogger(__name__)


def overspent(limits: RunLimitsConfig, usage: Usage) -> Failure | None:
    """The failure for the first limit that the usage exceeds, if any."""
    spent = {
        "input_tokens_limit": usage.input_tokens,
        "output_tokens_limit": usage.output_tokens,
        "total_tokens_limit": usage.total_tokens,
        "cost_limit": usage.cost or 0,
    }
    for key, amount in spent.items():
        if (limit := getattr(limits, key)) is not None and amount > float(limit):
            message = f"The run reached a limit: it spent {round(amount, 6)}, and limits.{key} is {limit}."
            return Failure("limit_exceeded", message)
    return None


StopCause = Literal["cancel", "shutdown", "lost", "limit"]

Outcome = Reply | Suspended | Failure | None
"""None if the run was cancelled."""

SHUT_DOWN = Failure("interrupted", "The server shut down before the run was finished.")
_NOTHING_TO_ASK = Failure("internal", "The run paused with nothing to ask.")

_PIPELINE = TurnPipeline()


@dataclass(frozen=True, slots=True)
class ConnectionResources:
    """What a run uses from the connection that submitted it. These live in one process and cannot be stored."""

    node: AnyNode | None = None
    """A node that is not in the registry."""
    toolsets: Sequence[AbstractToolset[Any]] = ()
    environment: ExecutionEnvironment | None = None


class RunExecution:
    """The task that executes one claim of a run, and stores its outcome."""

    def __init__(
        self, host: HostContext, bus: EventBus, claim: RunClaim, resources: ConnectionResources, pacer: StartPacer
    ) -> None:
        self.run = claim.run
        self.log = bus.open(claim.run, on_lost=lambda: self.stop("lost"))
        self.ended = False
        """Whether the run has ended, rather than paused or moved to another process."""
        self._claim = claim
        self._observer = self.log.observer = RunObserver(host.observer, claim.run, resumed=claim.resumed)
        self._node = resources.node or host.node(claim.request.caller.workspace, claim.run.node)
        self._active = ActiveRun(
            host=host,
            log=self.log,
            caller=claim.request.caller,
            session=claim.session,
            state=claim.session.state,
            journal=Journal(claim.journal.rows, self.log.record),
            answers=claim.answers,
            on_usage=self._check_limits,
            toolsets=resources.toolsets,
            environment=resources.environment,
            breakpoints=claim.request.breakpoints,
            pending_approvals=claim.others.approvals,
            had_steering=bool(claim.steering),
        )
        self._turn: Turn | None = None
        self._status: RunStatus = "running"
        self._stop_cause: StopCause | None = "cancel" if claim.run.cancel_requested else None
        self._is_cancellable = False
        self._limits = host.manifest.limits
        self._limit_failure: Failure | None = None
        self.log.max_response_size, self.log.on_limit = self._limits.max_response_size, self._stop_at_limit
        self._is_abandoned = False
        self._grace_timer: asyncio.TimerHandle | None = None
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._execute(pacer), name=claim.run.id)
        self._task.add_done_callback(self._on_task_done)

    def stop(self, reason: StopCause) -> None:
        if self._stop_cause is None:
            self._stop_cause = reason
            if self._is_cancellable:
                self._task.cancel()
                self._grace_timer = asyncio.get_running_loop().call_later(NODE_GRACE, self._abandon_node)

    def set_breakpoints(self, breakpoints: tuple[str, ...]) -> None:
        if not self.log.closed and not self.done.done():
            self._active.breakpoints = breakpoints

    async def requeue(self) -> None:
        """Queue the run for another process, and stop it. Whatever it would write while stopping is dropped."""

        def queue_again(changes: RunChanges) -> None:
            changes.run.update(status="queued", process_id=None)
            self.stop("lost")

        await self.log.close(queue_again)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self.done.set_result(None)

    def _abandon_node(self) -> None:
        """End the run without its node, which has not stopped. Once the log is closed, it can store nothing."""
        self._is_abandoned = True
        abandon(self._task, self.run.node)
        self._task.remove_done_callback(self._on_task_done)
        if self._turn:
            self._turn.transcript.finish_message(status="cancelled")
        with wait_for_database():
            self._task = asyncio.create_task(self._store(SHUT_DOWN if self._stop_cause == "shutdown" else None))
        self._task.add_done_callback(self._on_task_done)

    async def _execute(self, pacer: StartPacer) -> None:
        await pacer.wait()
        thread_limit.set(self._limits.threads_per_function)
        recorded = self._active.journal.root.traceparent
        with wait_for_database(), self._observer.run_span(recorded or self._claim.request.traceparent) as traceparent:
            if traceparent and not recorded:
                self._active.journal.root.traceparent = traceparent
            await self._run_and_store()
        if not self._is_abandoned:  # these refer back to this object, and the cycle would keep the transcript alive
            del self._active, self._turn

    async def _run_and_store(self) -> None:
        seconds = self._limits.run_timeout
        overdue = Failure("timed_out", f"The run was stopped after {seconds:g} s, which limits.run_timeout allows.")
        timer = asyncio.get_running_loop().call_later(seconds, self._stop_at_limit, overdue)
        try:
            outcome = await self._run_root_turn()
        finally:
            timer.cancel()
            if self._grace_timer:
                self._grace_timer.cancel()
        if not self._is_abandoned:
            await self._store(outcome)

    async def _store(self, outcome: Outcome) -> None:
        outcome = self._limit_failure or outcome
        try:
            await self.log.close(lambda changes: self._record_outcome(changes, outcome))
            if isinstance(outcome, Suspended):
                await self._active.host.storage.write(transitions.cancel_if_requested, self.run.id)
        except Unavailable:  # the log was lost, and has recorded why
            return
        self.ended = not isinstance(outcome, Suspended)
        if self._turn and isinstance(outcome, ChatMessage):
            self._turn.notify(RunCompletedNotice, reply=outcome)
        failure, usage = outcome if isinstance(outcome, Failure) else None, (self._turn or self.run).usage
        self._observer.record_stop(self._status, failure, self._active.caller, usage)

    async def _run_root_turn(self) -> Outcome:
        self._is_cancellable = True
        try:
            if self._node is None:
                self._node = await self._load_stored_agent()
            run_input = await replacements.reconcile(self._active.host.storage, self._claim)
            turn = self._turn = steering.latest_turn(self._root_turn(run_input), self._claim.steering)
            if self._stop_cause is None:
                if turn.journal.checkpoint or (self._active.breakpoints and not self._claim.resumed):
                    pause_before_run(turn)
                return await _PIPELINE.run(turn)
        except asyncio.CancelledError:
            if not (self._stop_cause or self._task.cancelling()):  # something that the node awaited was cancelled
                return self._unexpected_failure()
            self._task.uncancel()
        except Suspended as suspended:
            if self._stop_cause is None:
                return suspended if self._active.interrupts else _NOTHING_TO_ASK
        except RunError as error:
            if self._stop_cause is None:
                logger.warning("Run %s of %s failed: %s", self.run.id, self.run.node, error)
                return error.failure
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:  # whatever a node raises, its run must end
            return self._unexpected_failure()
        finally:
            self._is_cancellable = False
        return SHUT_DOWN if self._stop_cause == "shutdown" else None

    def _check_limits(self, usage: Usage) -> None:
        if failure := overspent(self._limits, usage):
            self._stop_at_limit(failure)

    def _stop_at_limit(self, failure: Failure) -> None:
        """Stop the run from outside, so that a team cannot catch the failure and keep spending."""
        if self._stop_cause is None and self._limit_failure is None:
            logger.warning("Run %s of %s failed: %s", self.run.id, self.run.node, failure.message)
            self._limit_failure = failure
            asyncio.get_running_loop().call_soon(self.stop, "limit")  # not now: this may be the run's own task

    def _unexpected_failure(self) -> Failure:
        logger.exception("Run %s failed unexpectedly", self.run.id)
        return Failure("internal", "The run failed. The server's log has the details.")

    async def _load_stored_agent(self) -> AnyNode | None:
        """A run of a newly stored agent may reach this process before the notification about the agent does."""
        host = self._active.host
        if host.stored.catch_up:
            await host.stored.catch_up()
        return host.node(self._active.caller.workspace, self.run.node)

    def _root_turn(self, run_input: RunInput) -> Turn:
        """Emit the run's opening events, add its input to the session, and build its first turn."""
        claim, run, request = self._claim, self.run, self._claim.request
        self.log.emit((RunResumed if claim.resumed else RunStarted)(run.session_id, run.id, run.node))
        for retraction in claim.retractions:
            self.log.emit(retraction)
        if self._node is None:
            raise RunError(f"{run.node} is not defined here any more, so its run cannot go on.", "misconfigured")
        history = run_input.history.messages
        stored = [message for message in history if message.run_id != run.id]
        written = [message for message in history if message.run_id == run.id]
        transcript = Transcript(
            self.log, run.session_id, run.node, [*run_input.before, *stored], run_input.history.start
        )
        if request.options.context:
            transcript.messages.append(Message.user(request.options.context))
        transcript.messages += written
        turn = Turn(
            run=self._active,
            pipeline=_PIPELINE,
            node=AuxiliaryAgent(self._node) if request.auxiliary else self._node,
            input=inputs.input_of(request, run_input.new),
            transcript=transcript,
            options=request.options,
            usage=run.usage,
        )
        if not claim.resumed:
            for key, value in request.journal.items():
                self._active.journal.put(JournalKey.parse(key), value)
            if request.data is not None:
                turn.journal.data = request.data
            run_input.store(turn)
            if request.options.state is not None:
                self._active.state = self.log.changes.session["state"] = request.options.state
            repeats_missed = request.catches_up and claim.others.is_missed_by(request.messages, stored)
            claim.others.catch_up(turn, repeats_missed=repeats_missed)
        return turn

    def _record_outcome(self, changes: RunChanges, outcome: Outcome) -> Event:
        """Add the outcome to the run's last changes, and return its last event."""
        session_id, run_id = self.run.session_id, self.run.id
        output_ids = [call.id for call in outcome.client_calls] if isinstance(outcome, ChatMessage) else []
        if self._turn and self._claim.request.referable:
            output_ids += [m.id for m in self._turn.transcript.messages if m.run_id == run_id and m.node and m.text]
        changes.notes = tuple((resent.OUTPUT_NOTE, key, run_id) for key in output_ids)
        match outcome:
            case Suspended():
                asked, began = list(self._active.interrupts.values()), now()  # after every message so far
                changes.interrupts = tuple(replace(i, wait_id=asked[0].id, created_at=began) for i in asked)
                manifest, workspace = self._active.host.manifest, self._active.session.workspace
                notices = approvals.notices(manifest, self.run, changes.interrupts)
                changes.writes += [partial(outbox.insert, message=notice) for notice in notices]
                posts = approvals.channel_posts(manifest, self.run, workspace, changes.interrupts)
                changes.writes += [partial(channel_tasks.insert, task=task) for task in posts]
                self._status = changes.run["status"] = "waiting"
                unseen = self._active.session.unseen_runs
                if run_id not in unseen and not all(interrupt.is_for(self._active.caller) for interrupt in asked):
                    changes.session["unseen_runs"] = (*unseen, run_id)
                return RunWaiting(session_id, run_id, changes.interrupts, (self._turn or self.run).usage)
            case Failure():
                self._status, changes.run["error"] = "failed", outcome
                ending = RunFailed(session_id, run_id, outcome)
            case None:
                self._status = "cancelled"
                ending = RunCancelled(session_id, run_id)
            case _:
                self._status, changes.run["reply"] = "completed", outcome
                ending = RunCompleted(session_id, run_id, outcome)
        changes.run.update(transitions.ending_values(self._status))
        return ending
