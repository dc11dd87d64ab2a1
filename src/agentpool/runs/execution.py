"""One stretch of work on a run: from its claim until it ends, waits or is handed back."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_ai.toolsets import AbstractToolset

from agentpool.agents.auxiliary import AuxiliaryAgent
from agentpool.bus import EventBus
from agentpool.environment.execution import ExecutionEnvironment
from agentpool.errors import Failure, RunError, Unavailable
from agentpool.events import Event, RunCancelled, RunCompleted, RunFailed, RunResumed, RunStarted, RunWaiting
from agentpool.messages import ChatMessage, Message, Reply, Usage, now
from agentpool.nodes.budgets import overspent
from agentpool.nodes.checkpoints import hold_run
from agentpool.nodes.hooks import RunCompletedNotice
from agentpool.nodes.node import ActiveRun, AnyNode, HostContext, Suspended, Turn
from agentpool.nodes.transcript import Transcript
from agentpool.observability.observer import RunObserver
from agentpool.runs import inputs, resent, transitions
from agentpool.runs.claims import RunClaim
from agentpool.runs.pipeline import TurnPipeline
from agentpool.store.database import wait_for_database
from agentpool.store.journal import Journal, JournalKey
from agentpool.store.logs import RunChanges

logger = logging.getLogger(__name__)

Stop = Literal["cancel", "shutdown", "lost", "limit"]

Outcome = Reply | Suspended | Failure | None
"""None if the run was cancelled."""


SHUT_DOWN = Failure("interrupted", "The server shut down before the run was finished.")


@dataclass(frozen=True, slots=True)
class ConnectionResources:
    """What a run borrows from the process that submitted it. None of it can be stored."""

    node: AnyNode | None = None
    """A node that is not in the registry."""
    toolsets: Sequence[AbstractToolset[Any]] = ()
    workspace: ExecutionEnvironment | None = None


class RunExecution:
    def __init__(self, host: HostContext, bus: EventBus, claim: RunClaim, attachments: ConnectionResources) -> None:
        self.run = claim.run
        self.log = bus.open(claim.run, on_lost=lambda: self.stop("lost"))
        self.ended = False
        """The run has its ending, as opposed to having paused or moved."""
        self._claim = claim
        self._watch = self.log.watch = RunObserver(host.observer, claim.run, resumed=claim.resumed)
        self._node = attachments.node or host.node(claim.request.caller.workspace, claim.run.node)
        self._pipeline = TurnPipeline()
        self._active = ActiveRun(
            host=host,
            log=self.log,
            caller=claim.request.caller,
            session=claim.session,
            state=claim.session.state,
            pipeline=self._pipeline,
            journal=Journal(claim.journal.rows, self.log.record),
            answers=claim.answers,
            on_usage=self._check_budget,
            toolsets=attachments.toolsets,
            workspace=attachments.workspace,
            breakpoints=claim.request.breakpoints,
        )
        self._turn: Turn | None = None
        self._stop: Stop | None = "cancel" if claim.run.cancel_requested else None
        self._working = False
        self._limits = host.manifest.limits
        self._exceeded: Failure | None = None
        self.task = asyncio.create_task(self._execute(), name=claim.run.id)

    def stop(self, reason: Stop) -> None:
        if self._stop is None:
            self._stop = reason
            if self._working:
                self.task.cancel()

    async def hand_back(self) -> None:
        """Leave the run to another process, as it stands: whatever stopping it would write is dropped."""

        def queue_again(changes: RunChanges) -> None:
            changes.run.update(status="queued", process_id=None)
            self.stop("lost")

        await self.log.close(queue_again)

    async def _execute(self) -> None:
        earlier = self._active.journal.root.traceparent
        with wait_for_database(), self._watch.working(earlier or self._claim.request.traceparent) as traceparent:
            if traceparent and not earlier:
                self._active.journal.root.traceparent = traceparent
            await self._work()
        del self._active, self._turn  # they lead back here, and a cycle would keep the transcript in memory

    async def _work(self) -> None:
        seconds = self._limits.run_timeout
        overdue = Failure("timed_out", f"The run was stopped after {seconds:g} s, which limits.run_timeout allows.")
        timer = asyncio.get_running_loop().call_later(seconds, self._exceed, overdue)
        try:
            outcome = await self._outcome()
        finally:
            timer.cancel()
        outcome = self._exceeded or outcome
        try:
            await self.log.close(lambda changes: self._conclude(changes, outcome))
            if isinstance(outcome, Suspended):
                await self._active.host.storage.write(transitions.honour_cancel, self.run.id)
        except Unavailable:  # the log was lost, and has said why
            return
        self.ended = not isinstance(outcome, Suspended)
        if self._turn and isinstance(outcome, ChatMessage):
            self._turn.announce(RunCompletedNotice, reply=outcome)
        self._watch.stopped(_status_of(outcome), outcome if isinstance(outcome, Failure) else None)

    async def _outcome(self) -> Outcome:
        self._working = True
        try:
            if self._node is None:
                self._node = await self._newly_stored()
            turn = self._turn = self._begin()
            if self._stop is None:
                if turn.journal.checkpoint or (self._active.breakpoints and not self._claim.resumed):
                    hold_run(turn)
                return await self._pipeline.run(turn)
        except asyncio.CancelledError:
            if not (self._stop or self.task.cancelling()):  # only something that the node awaited was cancelled
                return self._unexpected()
            self.task.uncancel()
        except Suspended as suspended:
            if self._stop is None:
                return suspended if self._active.asked else Failure("internal", "The run paused with nothing to ask.")
        except RunError as error:
            if self._stop is None:
                logger.warning("Run %s of %s failed: %s", self.run.id, self.run.node, error)
                return error.failure
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:  # whatever a node raises, its run must end
            return self._unexpected()
        finally:
            self._working = False
        return SHUT_DOWN if self._stop == "shutdown" else None

    def _check_budget(self, usage: Usage) -> None:
        if failure := overspent(self._limits, usage):
            self._exceed(failure)

    def _exceed(self, failure: Failure) -> None:
        """Stop the run from outside, so that no team can catch the failure and spend on."""
        if self._stop is None and self._exceeded is None:
            logger.warning("Run %s of %s failed: %s", self.run.id, self.run.node, failure.message)
            self._exceeded = failure
            asyncio.get_running_loop().call_soon(self.stop, "limit")  # not at once: this may be the run's own task

    def _unexpected(self) -> Failure:
        logger.exception("Run %s failed unexpectedly", self.run.id)
        return Failure("internal", "The run failed. The server's log has the details.")

    async def _newly_stored(self) -> AnyNode | None:
        """A run may reach this process sooner than the news of its agent."""
        host = self._active.host
        if host.stored.catch_up:
            await host.stored.catch_up()
        return host.node(self._active.caller.workspace, self.run.node)

    def _begin(self) -> Turn:
        claim, run, request = self._claim, self.run, self._claim.request
        self.log.emit((RunResumed if claim.resumed else RunStarted)(run.session_id, run.id, run.node))
        for retraction in claim.void:
            self.log.emit(retraction)
        if self._node is None:
            raise RunError(f"{run.node} is not defined here any more, so its run cannot go on.", "misconfigured")
        stored = [message for message in claim.transcript if message.run_id != run.id]
        written = [message for message in claim.transcript if message.run_id == run.id]
        before, new = inputs.split(request, [message for message in stored if not message.is_hidden])
        transcript = Transcript(self.log, run.session_id, run.node, [*before, *stored])
        if request.options.context:
            transcript.messages.append(Message.user(request.options.context))
        transcript.messages += written
        turn = Turn(
            run=self._active,
            node=AuxiliaryAgent(self._node) if request.auxiliary else self._node,
            input=inputs.input_of(request, new),
            transcript=transcript,
            options=request.options,
            usage=run.usage,
        )
        if not claim.resumed:
            for key, value in request.journal.items():
                self._active.journal.put(JournalKey.parse(key), value)
            if request.data is not None:
                turn.journal.data = request.data
            for message in new:
                transcript.append(replace(message, run_id=run.id, node=None))
            if request.options.state is not None:
                self._active.state = self.log.changes.session["state"] = request.options.state
        return turn

    def _conclude(self, changes: RunChanges, outcome: Outcome) -> Event:
        session_id, run_id = self.run.session_id, self.run.id
        given = [call.id for call in outcome.client_calls] if isinstance(outcome, ChatMessage) else []
        if self._turn and self._claim.request.referable:
            given += [message.id for message in self._turn.transcript.own if message.text]
        changes.notes = tuple((resent.NOTE, key, run_id) for key in given)
        match outcome:
            case Suspended():
                asked, began = list(self._active.asked.values()), now()  # later than all that the run has written
                changes.interrupts = tuple(replace(i, wait_id=asked[0].id, created_at=began) for i in asked)
                changes.run["status"] = "waiting"
                return RunWaiting(session_id, run_id, changes.interrupts, (self._turn or self.run).usage)
            case Failure():
                changes.run.update(transitions.ended("failed"), error=outcome)
                return RunFailed(session_id, run_id, outcome)
            case None:
                changes.run.update(transitions.ended("cancelled"))
                return RunCancelled(session_id, run_id)
            case _:
                changes.run.update(transitions.ended("completed"), reply=outcome)
                return RunCompleted(session_id, run_id, outcome)


def _status_of(outcome: Outcome) -> str:
    match outcome:
        case Suspended():
            return "waiting"
        case Failure():
            return "failed"
        case None:
            return "cancelled"
        case _:
            return "completed"
