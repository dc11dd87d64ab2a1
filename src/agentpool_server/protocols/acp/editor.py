"""Everything that the agent sends to an editor: session updates, dialogs, and file and terminal requests."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from acp import RequestError, schema
from acp.connection import Connection
from pydantic import BaseModel, ValidationError

from agentpool.errors import Unavailable
from agentpool.events import Event
from agentpool.interrupts import Answer, Interrupt
from agentpool.service import CommandResult, EnvironmentUnavailable, ShellCommand
from agentpool_server.protocols.acp.converter import AcpConverter, AcpSessionTree, SessionUpdate, agent_text
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR
from agentpool_server.shared.text_approvals import numbered_options, reply_with

logger = logging.getLogger(__name__)

Response = TypeVar("Response", bound=BaseModel)

NOT_FOUND = -32002
"""ACP's error code for a missing resource."""
CALL_SHOWN_TIMEOUT = 5
"""Seconds that a shell command waits for the editor to be shown its tool call."""
TERMINAL_STOP_TIMEOUT = 2
"""Seconds that a cancelled run waits for its terminal to be killed and released."""

_ALLOW = schema.PermissionOption(option_id="allow_once", kind="allow_once", name="Allow")
_ALWAYS = schema.PermissionOption(option_id="allow_always", kind="allow_always", name="Allow for this session")
_REJECT = schema.PermissionOption(option_id="reject_once", kind="reject_once", name="Reject")
_ANSWERS = {
    "allow_once": Answer(approved=True),
    "allow_always": Answer(approved=True, for_session=True),
    "reject_once": Answer(approved=False),
}
_NO_USABLE_ANSWER = Answer(approved=False, note="The editor gave no usable answer.")


class EditorConnection:
    """The JSON-RPC connection to an editor, with the capabilities that the editor declared."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.capabilities = schema.ClientCapabilities()

    async def send_updates(self, session_name: str, updates: Iterable[SessionUpdate]) -> None:
        for update in updates:
            params = {"sessionId": session_name, "update": update if isinstance(update, dict) else _to_wire(update)}
            with suppress(ConnectionError):  # disconnected, so the session is about to close
                await self.connection.send_notification("session/update", params)

    async def request(self, method: str, params: BaseModel, response: type[Response]) -> Response:
        """Send a request and validate its response. Cancelling this withdraws the request.

        Raises:
            ConnectionError: The editor has disconnected.
            RequestError: The editor returned an error or an invalid response.
        """
        answer = await self.connection.send_request(method, _to_wire(params))
        try:
            return response.model_validate(answer or {})
        except ValidationError:
            raise RequestError(INTERNAL_ERROR, f"The response to {method} is invalid") from None


class SessionUpdateWriter:
    """Converts and sends one session's updates. A lock orders the writes of turns and terminals."""

    def __init__(self, editor: EditorConnection, name: str, folder: Path) -> None:
        self.editor = editor
        self.converter = AcpConverter(name, folder)
        self._tree = AcpSessionTree(self.converter, subagents=editor.capabilities.subagents is not None)
        self._changed = asyncio.Condition()

    def editor_session_id(self, session_id: str) -> str:
        """Return the id of the editor's session that displays this session's events."""
        return self._tree.converter_for(session_id).name

    async def send(self, updates: Iterable[SessionUpdate]) -> None:
        async with self._changed:
            await self.editor.send_updates(self.converter.name, updates)

    async def send_event(self, event: Event) -> None:
        async with self._changed:
            for name, updates in self._tree.convert(event):
                await self.editor.send_updates(name, updates)
            self._changed.notify_all()

    async def mark_pending(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """Show the call that an interrupt blocks as pending, and return it for a permission request."""
        async with self._changed:
            converter = self._tree.converter_for(interrupt.asking_session_id)
            await self.editor.send_updates(converter.name, converter.mark_pending(interrupt))
            return converter.permission_view(interrupt)

    async def wait_for_call(self, command: ShellCommand) -> None:
        """Wait until the command's tool call is shown. A tool starts before its event has passed through the log."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CALL_SHOWN_TIMEOUT), self._changed:
                await self._changed.wait_for(
                    lambda: self._tree.converter_for(command.session_id).is_open(command.call_id)
                )

    async def show_terminal(self, command: ShellCommand, terminal_id: str) -> None:
        async with self._changed:
            converter = self._tree.converter_for(command.session_id)
            terminal = schema.TerminalToolCallContent(terminal_id=terminal_id)
            await self.editor.send_updates(converter.name, converter.embed(command.call_id, terminal))


class EditorEnvironment:
    """The execution environment of a session's runs: the editor's buffers and terminals."""

    def __init__(self, writer: SessionUpdateWriter) -> None:
        self._writer = writer
        self._editor = writer.editor
        self._open = True
        self._terminals: dict[asyncio.Task[CommandResult], asyncio.Event] = {}

    @property
    def has_terminal(self) -> bool:
        return self._open and bool(self._editor.capabilities.terminal)

    async def close(self) -> None:
        """Stop the terminals. From now on, runs use the server's disk and shell."""
        self._open = False
        await self._stop(*self._terminals)
        for terminal in self._terminals:
            terminal.cancel()
        await asyncio.gather(*self._terminals, return_exceptions=True)

    async def read_text(self, path: Path) -> str:
        request = schema.ReadTextFileRequest(session_id=self._writer.converter.name, path=str(path))
        with self._editor_request((fs := self._editor.capabilities.fs) and fs.read_text_file, f"read {path}"):
            try:
                return (await self._editor.request("fs/read_text_file", request, schema.ReadTextFileResponse)).content
            except RequestError as error:  # editors use different codes for a missing file
                if error.code == NOT_FOUND or not await asyncio.to_thread(path.exists):
                    raise FileNotFoundError(path) from None
                raise

    async def write_text(self, path: Path, text: str) -> None:
        request = schema.WriteTextFileRequest(session_id=self._writer.converter.name, path=str(path), content=text)
        with self._editor_request((fs := self._editor.capabilities.fs) and fs.write_text_file, f"write {path}"):
            await self._editor.request("fs/write_text_file", request, schema.WriteTextFileResponse)

    async def run(self, command: ShellCommand) -> CommandResult:
        with self._editor_request(self._editor.capabilities.terminal, "run the command"):
            await self._writer.wait_for_call(command)
            # A separate task, so that a terminal created after a cancellation is still released.
            stop = asyncio.Event()
            terminal = asyncio.create_task(self._run_in_terminal(command, stop))
            self._terminals[terminal] = stop
            terminal.add_done_callback(self._remove_terminal)
            try:
                await asyncio.wait([terminal])
            except asyncio.CancelledError:
                await self._stop(terminal)
                raise
            if terminal.cancelled():
                raise ConnectionError
            return terminal.result()

    @contextmanager
    def _editor_request(self, supported: bool | None, action: str) -> Generator[None]:
        if not (supported and self._open):
            raise EnvironmentUnavailable
        try:
            yield
        except ConnectionError:
            raise Unavailable(f"The editor left while it was to {action}, so the outcome is unknown.") from None
        except RequestError as error:
            raise Unavailable(f"The editor did not {action}: {error}") from None

    async def _run_in_terminal(self, command: ShellCommand, stop: asyncio.Event) -> CommandResult:
        send, session = self._editor.request, self._writer.editor_session_id(command.session_id)
        request = schema.CreateTerminalRequest(
            session_id=session,
            command="bash",
            args=["-c", command.line],
            cwd=str(command.cwd),
            output_byte_limit=command.max_output,
        )
        created = await send("terminal/create", request, schema.CreateTerminalResponse)
        terminal = schema.TerminalOutputRequest(session_id=session, terminal_id=created.terminal_id)
        try:
            await self._writer.show_terminal(command, created.terminal_id)
            if not (status := await self._wait_for_exit(terminal, command.timeout, stop)):
                await send("terminal/kill", terminal, schema.KillTerminalResponse)
            output = await send("terminal/output", terminal, schema.TerminalOutputResponse)
        finally:
            if not (task := asyncio.current_task()) or not task.cancelling():
                with suppress(ConnectionError, RequestError):
                    await send("terminal/release", terminal, schema.ReleaseTerminalResponse)
        timed_out = status is None and not stop.is_set()
        return CommandResult(output.output, status.exit_code if status else None, timed_out, output.truncated)

    async def _wait_for_exit(
        self, terminal: schema.TerminalOutputRequest, seconds: float, stop: asyncio.Event
    ) -> schema.WaitForTerminalExitResponse | None:
        """Return the exit status, or None on a timeout or when `stop` is set."""
        waiting = self._editor.request("terminal/wait_for_exit", terminal, schema.WaitForTerminalExitResponse)
        exiting, stopping = asyncio.create_task(waiting), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([exiting, stopping], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            return exiting.result() if exiting.done() else None
        finally:
            exiting.cancel()
            stopping.cancel()

    async def _stop(self, *terminals: asyncio.Task[CommandResult]) -> None:
        if running := [terminal for terminal in terminals if not terminal.done()]:
            for terminal in running:
                self._terminals[terminal].set()
            await asyncio.wait(running, timeout=TERMINAL_STOP_TIMEOUT)

    def _remove_terminal(self, terminal: asyncio.Task[CommandResult]) -> None:
        del self._terminals[terminal]
        if not terminal.cancelled():
            terminal.exception()  # mark it retrieved, since a cancelled run never awaits it


class _FormContent(BaseModel):
    choice: str | list[str] | None = None
    answer: str | None = None


class _FormResponse(BaseModel):
    action: str
    content: _FormContent | None = None


async def ask_permission(
    editor: EditorConnection, name: str, interrupt: Interrupt, call: schema.ToolCallUpdate
) -> Answer | None:
    """Return the user's answer, or None if they cancelled the turn. Raises `ConnectionError` on a disconnect."""
    options = [_ALLOW, _ALWAYS, _REJECT] if interrupt.grant else [_ALLOW, _REJECT]
    request = schema.RequestPermissionRequest(session_id=name, tool_call=call, options=options)
    try:
        response = await editor.request("session/request_permission", request, schema.RequestPermissionResponse)
    except RequestError as error:
        logger.warning("The editor could not ask about %s: %s", call.title, error)
        return _NO_USABLE_ANSWER
    outcome = response.outcome
    return _ANSWERS.get(outcome.option_id, _NO_USABLE_ANSWER) if isinstance(outcome, schema.AllowedOutcome) else None


def supports_forms(editor: EditorConnection) -> bool:
    return editor.capabilities.elicitation is not None and editor.capabilities.elicitation.form is not None


async def ask_by_form(editor: EditorConnection, name: str, question: Interrupt) -> Answer:
    """Ask a question with an elicitation form. Raises `ConnectionError` on a disconnect."""
    request = schema.CreateFormSessionElicitationRequest(
        session_id=name,
        tool_call_id=question.call_id,
        message=question.message,
        requested_schema=_form_schema(question),
    )
    try:
        response = await editor.request("elicitation/create", request, _FormResponse)
    except RequestError as error:
        logger.warning("The editor could not ask a question: %s", error)
        return _NO_USABLE_ANSWER
    content = response.content if response.action == "accept" and response.content else _FormContent()
    chosen = content.choice if isinstance(content.choice, list) else [content.choice]
    return reply_with([*chosen, content.answer])


def question_as_text(question: Interrupt) -> SessionUpdate:
    """Render a question as a message, for editors without forms. The next prompt answers it."""
    lines = [f"{number}. {option}" for number, option in numbered_options(question)]
    numbers = "one or more numbers" if question.arguments.get("multiple") else "a number"
    choices = ["\n".join(lines), f"Reply with {numbers}, or in your own words."] if lines else []
    return agent_text("\n\n".join(["", question.message, *choices, ""]))


def _form_schema(question: Interrupt) -> schema.ElicitationSchema:
    options = [
        {"const": option["label"], "title": option["label"], "description": option["description"] or None}
        for option in question.arguments.get("options", ())
    ]
    form: dict[str, Any] = {"properties": {"answer": {"type": "string", "title": "Answer"}}, "required": ["answer"]}
    if options:
        one, several = {"type": "string", "oneOf": options}, {"type": "array", "items": {"anyOf": options}}
        choice = {"title": "Choose", **(several if question.arguments.get("multiple") else one)}
        form = {"properties": {"choice": choice, "answer": {"type": "string", "title": "Or in your own words"}}}
    return schema.ElicitationSchema.model_validate({"type": "object", **form})


def _to_wire(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
