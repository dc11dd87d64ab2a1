"""Normalises a document for the config models, and turns pydantic's errors into located messages.

Also lists the keys and types of the manifest dialect that agentpool recognises but does not implement.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentpool.errors import ManifestProblem
from agentpool.manifest.dialect import DialectRewriter
from agentpool.manifest.document import MAX_DEPTH, MAX_VALUES, DocumentItem, SourcePosition
from agentpool.manifest.models import ProviderModelConfig, ScriptedModelConfig
from agentpool.manifest.nodes import (
    AcpAgentConfig,
    AgentConfig,
    AguiAgentConfig,
    ConnectionConfig,
    EdgeConfig,
    ExternalAgentConfig,
    GraphConfig,
    StepConfig,
    TeamConfig,
)
from agentpool.manifest.prompts import StaticPromptConfig
from agentpool.manifest.root import Manifest
from agentpool.manifest.settings import StorageConfig
from agentpool.manifest.tools import (
    BuiltinConfig,
    FunctionToolConfig,
    HttpMcpServerConfig,
    SkillFoldersConfig,
    StdioMcpServerConfig,
    SubagentToolConfig,
    WorkerConfig,
)
from agentpool.manifest.triggers import TimeTriggerConfig, WebhookTriggerConfig
from agentpool.manifest.values import Config, closest_match, suggest


@dataclass(frozen=True, slots=True)
class UnsupportedKeys:
    """Recognised but unimplemented keys of some config models, as space-separated lists."""

    owners: tuple[type[Config], ...]
    errors: str = ""  # ignoring these would change an agent's behaviour or access rules
    warnings: str = ""
    instead: str = ""  # overrides REPLACEMENTS for these owners


UNSUPPORTED_KEYS = (
    UnsupportedKeys(
        (Manifest,),
        errors="file_agents jobs resources compaction conversion pool_server team_mode",
        warnings="observability session_pool acp opencode include_packages",
    ),
    UnsupportedKeys((WebhookTriggerConfig,), errors="port path"),
    UnsupportedKeys(
        (AgentConfig,), errors="resilience hooks environment knowledge session tool_mode", warnings="avatar debug"
    ),
    UnsupportedKeys(
        (ExternalAgentConfig,),
        errors="hooks environment requires_tool_confirmation mcp_servers",
        warnings="avatar debug",
    ),
    UnsupportedKeys((AcpAgentConfig,), errors="registry_id extra_args"),
    UnsupportedKeys(
        (AcpAgentConfig,), errors="tools toolsets", instead="give an ACP agent its tools through 'mcp_servers'"
    ),
    UnsupportedKeys((AguiAgentConfig,), errors="startup_command", warnings="startup_delay"),
    UnsupportedKeys(
        (ExternalAgentConfig,),
        errors="tools toolsets model system_prompt system_prompts",
        instead="an external agent has its own; set it in that agent's settings or code",
    ),
    UnsupportedKeys((TeamConfig,), errors="mcp_servers"),
    UnsupportedKeys((GraphConfig,), errors="joins"),
    UnsupportedKeys((StepConfig,), errors="shared_prompt mcp_servers member_retry_attempts member_retry_delay"),
    UnsupportedKeys((EdgeConfig,), errors="stop_condition join mode async delay", warnings="priority"),
    UnsupportedKeys(
        (ConnectionConfig,),
        errors="exit_condition delay queued queue_strategy wait_for_completion",
        warnings="priority",
    ),
    UnsupportedKeys((WorkerConfig,), errors="reset_history_on_run"),
    UnsupportedKeys((StdioMcpServerConfig, HttpMcpServerConfig), errors="auth", warnings="lazy"),
    UnsupportedKeys((ScriptedModelConfig,), errors="resilience"),
    UnsupportedKeys((ProviderModelConfig,), errors="thinking_budget"),
    UnsupportedKeys((StorageConfig,), errors="log_messages", warnings="default_provider title_generation_model"),
)

# Other tools' manifests give these more options, so a key that resembles none of ours is reported as unsupported.
_TOOLSETS: tuple[type[Config], ...] = (*get_args(BuiltinConfig), SubagentToolConfig, SkillFoldersConfig)

# Values that match the actual behaviour, so the key is only a warning. The same goes for an empty list or map.
_HARMLESS: dict[str, Any] = {
    "async": False,
    "log_messages": True,
    "member_retry_attempts": 0,
    "queued": False,
    "reset_history_on_run": True,
    "wait_for_completion": True,
}

# Unsupported values of `type`, keyed by the first class of each union.
UNSUPPORTED_TYPES: dict[type[Config], str] = {
    AgentConfig: "claude_code codex",
    ProviderModelConfig: "test function import input",
    StaticPromptConfig: "package",
    TimeTriggerConfig: "email",
    ConnectionConfig: "file callable",
    FunctionToolConfig: (
        "custom vfs workers notifications code_mode mcp_discovery delete_path download_file execute_code"
    ),
}


# The supported replacement for a key or a type.
REPLACEMENTS = {
    "claude_code": "use {type: acp, provider: claude}",
    "codex": "use {type: acp, provider: codex}",
    "compaction": "long sessions are compacted anyway; to choose how, give an agent 'memory'",
    "execute_code": "use the toolset bash",
    "exit_condition": "use 'stop_condition'",
    "file_agents": "serve a folder of agents",
    "hooks": "use 'middleware', or 'capabilities' for tool calls",
    "knowledge": "name the documents in the top-level 'knowledge', and give the agent the tool {type: knowledge}",
    "observability": "use 'tracing'",
    "path": "webhooks have their own addresses on the daemon",
    "pool_server": "'agentpool serve' serves MCP",
    "port": "webhooks arrive at the daemon's port",
    "resilience": "set it on a provider's model, or at the top level",
    "test": "use the type scripted",
    "thinking_budget": "use 'thinking'",
    "workers": "use the agent's key 'workers'",
}


_MESSAGES = {
    "bool": "must be true or false",
    "int": "must be a whole number",
    "float": "must be a number",
    "finite": "must be a number",
    "decimal": "must be a number",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
    "string": "must be text; put it in quotes if it holds ': ' or starts with '{' or '['",
    "path": "must be a path",
    "tuple": "must be a list; write it in [brackets]",
    "list": "must be a list; write it in [brackets]",
    "dict": "must be a map of keys and values",
    "model": "must be a map of keys and values",
}


def normalise(document: DocumentItem, problems: list[ManifestProblem]) -> DocumentItem:
    """Expand shorthands and drop unknown keys. Anything that cannot be normalised is added to `problems`."""
    return _Normaliser(document, problems).normalise(document, Manifest)


def locate_errors(error: ValidationError, document: DocumentItem) -> list[ManifestProblem]:
    """One problem for each validation error. An error in a shared variant or response is reported once."""
    problems: dict[tuple[SourcePosition, str], ManifestProblem] = {}
    for details in error.errors(include_url=False, include_input=False):
        if found := _find_item(document, details):
            item, label = found
            if details["type"] == "too_short" and item.children():
                continue  # pydantic counts only the valid elements, and the others have errors of their own
            position, message = item.locate(()), _error_message(details, item)
            problems.setdefault((position, message), position.problem(f"{label}: {message}"))
    return list(problems.values())


class _Normaliser:
    """Traverses a document alongside the models' annotations, applying the dialect and removing unknown keys."""

    def __init__(self, document: DocumentItem, problems: list[ManifestProblem]) -> None:
        self._dialect = DialectRewriter(document, problems)
        self._problems = problems
        self._values = 0

    def normalise(self, item: DocumentItem, annotation: Any, depth: int = 0) -> DocumentItem:
        self._values += 1
        if self._values > 2 * MAX_VALUES or depth > MAX_DEPTH:
            raise item.position.error("the manifest grows too large here; nest fewer model variants")
        kinds = list(_alternatives(annotation))
        if item.reported or kinds == [Any]:
            return item
        if isinstance(kinds[0], type) and issubclass(kinds[0], Config):
            return self._normalise_config(item, kinds, depth)
        origin, arguments = get_origin(kinds[0]), get_args(kinds[0])
        if item.is_list and origin in (list, tuple):
            return item.with_value([self.normalise(element, arguments[0], depth + 1) for element in item.elements])
        if item.is_map and origin is dict:
            return item.with_value(
                {key: self.normalise(entry, arguments[1], depth + 1) for key, entry in item.entries.items()}
            )
        return _coerce_scalar(item, kinds)

    def _normalise_config(self, item: DocumentItem, union: list[type[Config]], depth: int) -> DocumentItem:
        item = self._dialect.rewrite(item, union[0])
        if item.reported or not item.is_map:
            return item
        model = union[0]
        if types := {name: member for member in union for name in _type_names(member)}:
            item = item.with_default("type", next(iter(types)))
            if (kind := item.get("type")).text not in types:
                self._report_type(kind, union[0], list(types))
                return item.as_reported()
            model = types[kind.text]
        fields = _fields(model)
        entries: dict[str, DocumentItem] = {}
        for key, entry in item.entries.items():
            if key not in fields:
                entries |= self._report_key(model, key, item)
            elif entry.value is not None or fields[key] is Any or NoneType in get_args(fields[key]):
                entries[key] = self.normalise(entry, fields[key], depth + 1)
        return item.with_value(entries)

    def _report_type(self, kind: DocumentItem, family: type[Config], types: list[str]) -> None:
        name = kind.text or ""
        if problem := _unsupported_type(family, kind, types):
            self._problems.append(problem)
        elif not kind.reported:
            self._problems.append(kind.position.problem(f"unknown type '{name}'; {suggest(name, types)}"))

    def _report_key(self, model: type[Config], key: str, item: DocumentItem) -> dict[str, DocumentItem]:
        """Report an unknown key. A misspelt key is returned corrected, so that it is not also reported missing."""
        entry = item.get(key)
        if problem := _unsupported_key(model, key, entry):
            self._problems.append(problem)
            return {}
        if joined := re.match(r"([\w-]*)[:=\s]", key):
            # The separator is missing, so the key includes the value. That may be a secret, so it is not shown.
            key = joined[1]
            self._problems.append(entry.start.problem(f"the key '{key}' needs ': ' between it and its value"))
            return {key: entry.with_value("").as_reported()} if key in _fields(model) else {}
        known = [*_fields(model), *(("graph", "INHERIT") if model is Manifest else ())]
        intended = closest_match(key, _fields(model))
        what = f"the option '{key}' is not supported" if model in _TOOLSETS and not intended else f"unknown key '{key}'"
        self._problems.append(entry.start.problem(f"{what}; {suggest(key, known)}"))
        return {intended: entry.as_reported()} if intended and item.get(intended).value is None else {}


def _unsupported_key(owner: type[Config], key: str, item: DocumentItem) -> ManifestProblem | None:
    for keys in UNSUPPORTED_KEYS:
        if issubclass(owner, keys.owners) and key in (*keys.errors.split(), *keys.warnings.split()):
            instead = keys.instead or REPLACEMENTS.get(key)
            if key in keys.warnings.split() or item.value in (None, [], {}, _HARMLESS.get(key)):
                advice = f"; {instead}" if instead else ""
                return item.start.problem(f"'{key}' is not supported, and is ignored{advice}", "warning")
            advice = f" ({instead})" if instead else ""
            return item.start.problem(f"'{key}' is not supported; remove it{advice}")
    return None


def _unsupported_type(family: type[Config], kind: DocumentItem, supported: list[str]) -> ManifestProblem | None:
    if (name := kind.text or "") not in UNSUPPORTED_TYPES.get(family, "").split():
        return None
    advice = REPLACEMENTS.get(name) or f"use {' or '.join(supported)}"
    return kind.position.problem(f"the type '{name}' is not supported; {advice}")


def _coerce_scalar(item: DocumentItem, kinds: list[Any]) -> DocumentItem:
    takes_text = str in kinds
    if item.unexpanded and not takes_text and get_origin(kinds[0]) not in (list, tuple, dict):
        # The variable is unset, so substitute any valid value.
        return item.with_value(get_args(kinds[0])[0] if get_origin(kinds[0]) is Literal else "1")
    if item.spelling is not None and takes_text and int not in kinds:
        return item.with_value(item.spelling)
    if isinstance(item.value, bool) and bool not in kinds:
        return item.with_value(item.spelling)  # or pydantic would take `true` for 1
    return item


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not NoneType:
        yield annotation


@cache
def _fields(model: type[Config]) -> dict[str, Any]:
    """A model's annotations, by manifest key."""
    if not model.__pydantic_fields_complete__:
        model.model_rebuild()
    return {str(field.validation_alias or name): field.annotation for name, field in model.model_fields.items()}


def _type_names(model: type[Config]) -> tuple[str, ...]:
    return get_args(_fields(model).get("type"))


def _find_item(item: DocumentItem, details: ErrorDetails) -> tuple[DocumentItem, str] | None:
    """The item that an error refers to, and its label. None if the item already has a problem."""
    label, steps = "manifest", list(details["loc"])
    while steps and not item.reported:
        step = steps.pop(0)
        if (child := item.child(step)) is None:
            break
        item, label = child, f"{label}[{step}]" if isinstance(step, int) else step
        # pydantic names the member of a union that it chose; the document has no such level.
        if steps and steps[0] == item.get("type").text:
            steps.pop(0)
    return None if item.reported else (item, label)


def _error_message(details: ErrorDetails, item: DocumentItem) -> str:
    kind, context = details["type"], details.get("ctx", {})
    if kind == "missing":
        return f"the key '{details['loc'][-1]}' is missing; add it"
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        intended = closest_match(item.text or "", choices)
        return f"must be {context['expected']}" + (f"; did you mean '{intended}'?" if intended else "")
    if kind.startswith("union_tag"):
        return _MESSAGES["dict"]
    general = details["msg"].replace("Input should", "must", 1)
    return _MESSAGES.get(kind) or _MESSAGES.get(kind.partition("_")[0]) or general
