"""A session that an editor has open: its turns, its settings and its MCP servers.

A turn is one run as the editor sees it. It can outlive the prompt request that started it, and continue under another.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, Self

from acp import RequestError, schema
from pydantic_ai.toolsets import AbstractToolset

from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.events import Ending, Event, InterruptClosed, RunCancelled, RunCompleted, RunFailed, RunWaiting
from agentpool.interrupts import Answer, Interrupt
from agentpool.manifest import McpServerConfig
from agentpool.messages import Message, StopReason
from agentpool.records import Cursor, Run, Session
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.service import Agent, McpServers, PoolService, Runner
from agentpool_server.protocols.acp.converter import (
    AcpConverter,
    SessionUpdate,
    agent_text,
    failure_notice,
    server_notice,
)
from agentpool_server.protocols.acp.editor import (
    EditorEnvironment,
    SessionUpdateWriter,
    ask_by_form,
    ask_permission,
    question_as_text,
    supports_forms,
)
from agentpool_server.shared.consumers import OutputTurn, RunFollower
from agentpool_server.shared.files import inline_limit
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR
from agentpool_server.shared.sessions import node_for, steer_first
from agentpool_server.shared.text_approvals import GO_ON, are_for_others, read_reply, who_is_asked

SteeringOutcome = Literal["injected", "startedNewTurn", "promptRequired"]
_ConfigOption = schema.SessionConfigOptionSelect | schema.SessionConfigOptionBoolean

OWN_MODEL = "(default)"
COMMANDS_DELAY = 0.05
"""Seconds between the response that opens a session and its list of commands. Zed drops an earlier list."""

_NOTE_KIND = "acp"
_STOP_REASONS: dict[StopReason, Literal["max_tokens", "refusal"]] = {"max_tokens": "max_tokens", "refusal": "refusal"}


@dataclass(slots=True)
class AcpTurnContext:
    """The state that all turns of one session share."""

    runner: Runner
    caller: Caller
    writer: SessionUpdateWriter
    environment: EditorEnvironment
    after_turn: Callable[[], Awaitable[None]]
    toolsets: Sequence[AbstractToolset[Any]] = ()
    output_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class AcpTurn:
    """Streams a run to the editor once `after` is done, and presents the run's approvals and questions."""

    def __init__(self, context: AcpTurnContext, run: Run, *, is_own: bool, after: asyncio.Future[Any] | None) -> None:
        self.run = run
        self.is_own = is_own
        """Whether this editor started the run, rather than another client."""
        self.waits_for_others = False
        """Whether the run waits only for answers that the user may not give. Later turns are then shown first."""
        self.output = OutputTurn(context.output_lock)
        self._context = context
        self._cancelled = False
        self._dialog_tasks = asyncio.TaskGroup()
        self._dialogs: dict[str, asyncio.Task[None]] = {}
        self._text_question: Interrupt | None = None
        """The question that was asked as text, which the next prompt answers."""
        self._paused = asyncio.Future[RunWaiting]()
        """Done once a wait has ended the prompt request."""
        self.prompt_open = is_own
        """Whether a request is open that reports the run's failure."""
        self.task = asyncio.create_task(self._follow(after))
        self.task.add_done_callback(lambda _: self.output.give_up())

    async def response(self) -> schema.PromptResponse:
        """Return the prompt's response when the run ends, asks a question as text, or waits for someone else.

        Raises `RequestError` on failure.
        """
        paused = self._paused
        await asyncio.wait([self.task, paused], return_when=asyncio.FIRST_COMPLETED)
        match paused.result() if paused.done() else self.task.result():
            case RunCompleted(reply=reply):
                return schema.PromptResponse(stop_reason=_STOP_REASONS.get(reply.stop_reason, "end_turn"))
            case RunFailed(error=error):
                raise RequestError(INTERNAL_ERROR, error.message, {"code": error.code})
            case RunWaiting():
                return schema.PromptResponse(stop_reason="end_turn")
            case RunCancelled():
                return schema.PromptResponse(stop_reason="cancelled")

    async def answer_question(self, text: str) -> bool:
        """Use a prompt's text to answer the open text question. Returns False if there is none."""
        question, self._text_question = self._text_question, None
        if question is None:
            return False
        self._paused, self.prompt_open = asyncio.Future[RunWaiting](), True
        try:
            await self._answer(question, read_reply(question, text))
        except Conflict:  # another client answered first
            self.prompt_open = False
        return self.prompt_open

    async def cancel(self) -> None:
        self._cancelled = True
        with suppress(NotFound):  # the session was deleted, which also ends the run
            await self._context.runner.cancel(self._context.caller, self.run.id)

    async def _follow(self, after: asyncio.Future[Any] | None) -> Ending | RunWaiting:
        context, writer = self._context, self._context.writer
        if after:
            await asyncio.wait([after])
        if not self.is_own:
            await writer.send(writer.converter.prompt_echo(self.run.id, self.run.prompt))
        follower = RunFollower(context.runner, self.run, self._on_event, through_waits=True, owns=False)
        follower.joins_deltas, follower.inlines_files_up_to = True, inline_limit()
        try:
            async with self._dialog_tasks:
                last = await follower.follow()
                for dialog in self._dialogs.values():
                    dialog.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if isinstance(last, RunFailed) and not self.prompt_open:
            await writer.send([failure_notice(last.error)])
        await context.after_turn()
        return RunCancelled(self.run.session_id, self.run.id) if self._cancelled else last

    async def _on_event(self, event: Event, cursor: Cursor) -> None:
        await self.output.take()
        self.waits_for_others = False
        if isinstance(event, InterruptClosed):
            if dialog := self._dialogs.pop(event.interrupt.id, None):
                dialog.cancel()
            if self._text_question and self._text_question.id == event.interrupt.id:
                self._text_question = None
        await self._context.writer.send_event(event)
        if isinstance(event, RunWaiting) and not self._cancelled:
            await self._present_interrupts(event)
        elif isinstance(event, InterruptClosed) and self.output.has_yielded.done():
            self.output.give_up()  # a later run may have to end before this one resumes

    async def _present_interrupts(self, waiting: RunWaiting) -> None:
        context, writer = self._context, self._context.writer
        text_questions: list[Interrupt] = []
        others: list[Interrupt] = []
        for interrupt in waiting.interrupts:
            if interrupt.id in self._dialogs:
                continue
            # A log that is read from its start also contains interrupts that are already closed.
            if (await context.runner.interrupt(context.caller, interrupt.id)).status != "open":
                continue
            call = await writer.mark_pending(interrupt)
            if not interrupt.is_for(context.caller):
                others.append(interrupt)
            elif interrupt.takes_reply and not supports_forms(writer.editor):
                text_questions.append(interrupt)
            else:
                self._dialogs[interrupt.id] = self._dialog_tasks.create_task(self._ask(interrupt, call))
        if others and are_for_others(waiting.interrupts, context.caller):
            await writer.send([server_notice(f"{who_is_asked(others)} {GO_ON}")])
            self.waits_for_others = True
            self.output.give_up()
            self._end_prompt(waiting)
        # A text question ends the prompt, so it comes last. After each answer, the run repeats its open interrupts.
        if text_questions and not self._dialogs and not self._text_question:
            await writer.send([question_as_text(text_questions[0])])
            self._text_question = text_questions[0]
            self._end_prompt(waiting)

    def _end_prompt(self, waiting: RunWaiting) -> None:
        self.prompt_open = False
        if not self._paused.done():
            self._paused.set_result(waiting)

    async def _ask(self, interrupt: Interrupt, call: schema.ToolCallUpdate) -> None:
        editor, name = self._context.writer.editor, self._context.writer.editor_session_id(interrupt.asking_session_id)
        with suppress(ConnectionError, Conflict):  # the editor left, or another client answered first
            if interrupt.takes_reply:
                answer = await ask_by_form(editor, name, interrupt)
            else:
                answer = await ask_permission(editor, name, interrupt, call)
            if answer is None:
                await self.cancel()
            elif not self._cancelled:
                await self._answer(interrupt, answer)

    async def _answer(self, interrupt: Interrupt, answer: Answer) -> None:
        context = self._context
        await context.runner.answer(
            context.caller, {interrupt.id: answer}, toolsets=context.toolsets, environment=context.environment
        )


@dataclass(frozen=True, slots=True)
class AcpSessionSettings:
    """The node and model that the user has selected for a session."""

    service: PoolService
    caller: Caller
    node: str
    model: str | None
    """The model variant that overrides the agent's own model."""

    @classmethod
    async def load(cls, service: PoolService, caller: Caller, session: Session) -> Self:
        """Load the stored selection, falling back to the defaults for anything that is no longer available."""
        node = node_for(session, service.nodes_for(caller))
        models = _models_for(service, caller, node)
        notes = await service.notes.find(caller, _NOTE_KIND, key="model", session_id=session.id) if models else ()
        model = next((note.value for note in notes if note.value in models), None)
        return cls(service, caller, node, model)

    def response_fields(self) -> dict[str, Any]:
        """Return the fields shared by the responses that open a session."""
        modes = [schema.SessionMode(id=n.value, name=n.name, description=n.description) for n in self._node_choices()]
        mode_state = schema.SessionModeState(current_mode_id=self.node, available_modes=modes)
        return {"modes": mode_state, "config_options": self.options()}

    def options(self) -> list[_ConfigOption]:
        select, choice = schema.SessionConfigOptionSelect, schema.SessionConfigSelectOption
        agent = select(id="agent", name="Agent", category="mode", current_value=self.node, options=self._node_choices())
        if not (names := _models_for(self.service, self.caller, self.node)):
            return [agent]
        models = [choice(value=OWN_MODEL, name="The agent's own"), *(choice(value=name, name=name) for name in names)]
        chosen = self.model or OWN_MODEL
        return [agent, select(id="model", name="Model", category="model", current_value=chosen, options=models)]

    def updates(self) -> list[SessionUpdate]:
        mode = schema.CurrentModeUpdate(current_mode_id=self.node)
        return [mode, schema.ConfigOptionUpdate(config_options=self.options())]

    async def set_option(self, session_id: str, option: str, value: str) -> None:
        """Store a selection. Raises `InvalidRequest` for an unknown option or value."""
        models = _models_for(self.service, self.caller, self.node)
        offered = {"agent": list(self.service.nodes_for(self.caller))}
        if models:
            offered["model"] = [OWN_MODEL, *models]
        if option not in offered:
            raise InvalidRequest(f"There is no option {option!r}. Available: {', '.join(offered)}.")
        if value not in offered[option]:
            raise InvalidRequest(f"There is no {option} {value!r}. Available: {', '.join(offered[option])}.")
        if option == "agent":
            await self.service.sessions.update(self.caller, session_id, node=value)
        else:
            await self.service.notes.put(session_id, _NOTE_KIND, "model", None if value == OWN_MODEL else value)

    async def usage_updates(self, session_id: str) -> list[SessionUpdate]:
        """Report the context window's usage, if both its size and the token count are known."""
        if not (size := await self._context_size()):
            return []
        total, answer = await self.service.sessions.usage(self.caller, session_id)
        if not (answer and (last := answer.usage) and last.total_tokens):
            return []
        used = last.output_tokens if answer.summarizes else last.total_tokens
        cost = None if total.cost is None else schema.Cost(amount=total.cost, currency="USD")
        return [schema.UsageUpdate(used=used, size=size, cost=cost)]

    async def _context_size(self) -> int | None:
        if not isinstance(node := self.service.nodes_for(self.caller).get(self.node), Agent):
            return None
        return await self.service.context_window(node, self.model)

    def _node_choices(self) -> list[schema.SessionConfigSelectOption]:
        return [
            schema.SessionConfigSelectOption(value=n.name, name=n.display_name or n.name, description=n.description)
            for n in self.service.nodes_for(self.caller).values()
        ]


class AcpSession:
    """An open session. As a context manager, it owns the editor's MCP servers and the tasks of its turns."""

    def __init__(
        self, service: PoolService, caller: Caller, writer: SessionUpdateWriter, session_id: str, cwd: Path
    ) -> None:
        self.id = session_id
        self._service = service
        self._caller = caller
        self._writer = writer
        self._context = AcpTurnContext(service.runs, caller, writer, EditorEnvironment(writer), self._send_usage)
        self._servers = McpServers(cwd)
        self._turns: dict[str, AcpTurn] = {}
        self._previous_output: asyncio.Future[Any] | None = None
        """What the next turn waits for before it sends anything: the previous turn, or the opening's response."""
        self._command_tasks: set[asyncio.Task[None]] = set()
        self._settings: AcpSessionSettings | None = None
        self._title: str | None = None
        self._notice: str | None = None
        # The lock is FIFO: prompts keep their order, and a cancellation sees every prompt sent before it.
        self._lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self._servers.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        turns = list(self._turns.values())
        tasks: list[asyncio.Task[Any]] = [*self._command_tasks, *(turn.task for turn in turns)]
        try:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for turn in reversed(turns):
                if turn.is_own:
                    await self._service.runs.release(turn.run)
        finally:
            await self._context.environment.close()
            await self._servers.__aexit__()

    def set_mcp_servers(self, servers: Sequence[McpServerConfig]) -> None:
        """Offer these servers' tools to all later runs."""
        self._context.toolsets = [self._servers.toolset(servers, confirm="per_tool")] if servers else []

    def queue_notice(self, text: str) -> None:
        """Queue a message to show after the session opens and before its next turn. It is not stored."""
        self._notice = text

    async def open(self, *, replay: bool) -> AcpSessionSettings:
        """Optionally replay the history. Commands and active runs are sent after the calling task has responded."""
        async with self._lock:
            known = set(self._turns)
            unfinished = await self._service.runs.unfinished(self._caller, self.id)
            self._settings = self._title = None
            if replay:
                await self._replay({run.id for run in unfinished})
            settings = await self._refresh(with_title=replay)
            if replay:
                await self._send_usage()
            if not self._turns:
                self._previous_output = asyncio.current_task()
            for run in unfinished:
                if run.id not in known:
                    self._follow(run, is_own=False)
            self._command_tasks.add(task := asyncio.create_task(self._send_commands(asyncio.current_task())))
            task.add_done_callback(self._command_tasks.discard)
            return settings

    async def set_option(self, option: str, value: str) -> AcpSessionSettings:
        """Select a node or a model, from the next prompt on."""
        async with self._lock:
            await (await self._refresh()).set_option(self.id, option, value)
            return await self._refresh()

    async def prompt(self, message: Message) -> AcpTurn:
        """Answer an open text question. Otherwise start a turn, queued behind any active turns."""
        async with self._lock:
            await self._send_notice()
            if message.text.strip() and not message.files:
                for turn in list(self._turns.values()):
                    if await turn.answer_question(message.text):
                        return turn
            return await self._start(message)

    async def steer(self, message: Message, *, may_start: bool) -> SteeringOutcome:
        """Give a message to the turn that is under way. Without one, start a turn if `may_start` allows it."""
        async with self._lock:
            if await steer_first(self._service.runs, self._caller, [t.run for t in self._active_turns()], message):
                return "injected"
            if not may_start:
                return "promptRequired"
            (await self._start(message)).prompt_open = False
            return "startedNewTurn"

    async def cancel(self) -> None:
        async with self._lock:
            for turn in reversed(self._active_turns()):  # queued turns first, or they would start
                await turn.cancel()

    async def cancel_own_turns(self) -> None:
        """Cancel this editor's runs and wait for them to end. Other clients' runs continue, but are no longer shown."""
        async with self._lock:
            turns = list(self._turns.values())
            for turn in reversed(turns):
                if turn.is_own and not turn.waits_for_others:
                    await turn.cancel()
                else:
                    turn.task.cancel()
        if turns:
            await asyncio.wait([turn.task for turn in turns])

    def _active_turns(self) -> list[AcpTurn]:
        """The turns in their order, without those that wait for someone else."""
        return [turn for turn in self._turns.values() if not turn.waits_for_others]

    async def _replay(self, unfinished: set[str]) -> None:
        history = await self._service.sessions.history(self._caller, self.id)
        messages = await self._service.files.messages_with_data(self.id, history.messages, inline_limit())
        history = replace(history, messages=messages)
        shared = self._writer.converter  # an active turn may be using it
        converter = AcpConverter(shared.name, shared.folder) if self._turns else shared
        await self._writer.send(converter.replay(history, unfinished))

    async def _start(self, message: Message) -> AcpTurn:
        service, context, caller = self._service, self._context, self._caller
        known = set(self._turns)
        settings = await self._refresh()
        request = RunRequest(
            node=settings.node,
            messages=(message,),
            caller=caller,
            session=self.id,
            commands=True,
            options=RunOptions(model=settings.model),
            origin="acp",
        )
        run = await service.runs.submit(request, toolsets=context.toolsets, environment=context.environment)
        try:
            if run.node != settings.node:  # a command's own agent answers only that command
                await service.sessions.update(caller, self.id, node=settings.node)
            if self._title is None:
                await self._refresh()
            if run.status == "queued":  # show any other client's run that is ahead, since it may need an answer
                queue = await service.runs.unfinished(caller, self.id)
                for ahead in takewhile(lambda other: other.id != run.id, queue):
                    if ahead.id not in known:
                        self._follow(ahead, is_own=False)
        except BaseException:
            await service.runs.release(run)
            raise
        return self._follow(run, is_own=True)

    async def _refresh(self, *, with_title: bool = True) -> AcpSessionSettings:
        """Reload the settings and the title, which other clients may change, and send any differences."""
        session = await self._service.sessions.get(self._caller, self.id)
        previous, self._settings = self._settings, await AcpSessionSettings.load(self._service, self._caller, session)
        if previous not in (None, self._settings):
            await self._writer.send(self._settings.updates())
        if with_title and session.title != self._title:
            self._title = session.title
            await self._writer.send([schema.SessionInfoUpdate(title=session.title)])
        return self._settings

    async def _send_usage(self) -> None:
        if self._settings:
            with suppress(NotFound):  # the session was deleted
                await self._writer.send(await self._settings.usage_updates(self.id))

    async def _send_commands(self, after: asyncio.Task[Any] | None) -> None:
        if after:
            await asyncio.wait([after])
        await asyncio.sleep(COMMANDS_DELAY)
        await self._send_notice()
        await self._writer.send([_commands_update(self._service, self._caller)])

    async def _send_notice(self) -> None:
        text, self._notice = self._notice, None
        if text:
            await self._writer.send([agent_text(f"{text}\n\n")])

    def _follow(self, run: Run, *, is_own: bool) -> AcpTurn:
        turn = self._turns[run.id] = AcpTurn(self._context, run, is_own=is_own, after=self._previous_output)
        turn.task.add_done_callback(lambda _: self._turns.pop(run.id))
        self._previous_output = turn.output.has_yielded
        return turn


def _commands_update(service: PoolService, caller: Caller) -> SessionUpdate:
    hint = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint="more to say, if any"))
    commands = [
        schema.AvailableCommand(name=c.name, description=c.description, input=hint if c.takes_arguments else None)
        for c in service.runs.commands_for(caller)
    ]
    return schema.AvailableCommandsUpdate(available_commands=commands)


def _models_for(service: PoolService, caller: Caller, node: str) -> tuple[str, ...]:
    """Only a native agent has a choice of model: it would not apply to a team's members or an external agent."""
    return service.models_for(caller) if isinstance(service.nodes_for(caller).get(node), Agent) else ()
