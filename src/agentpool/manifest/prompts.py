"""System prompts and their named versions, from the manifest and from `prompts.json`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.manifest.document import MAX_DEPTH, DocumentItem, SourcePosition, read_text_file
from agentpool.manifest.models import Thinking
from agentpool.manifest.values import (
    Config,
    ImportPath,
    NodeRef,
    Text,
    ValidationScope,
    check_template,
    reference_to,
)
from agentpool.manifest.variables import escape_variables

PROMPTS_FILE = "prompts.json"
VERSIONS_KEY = "prompt_versions"
BASE_VERSION = "base"
"""The name of the version that uses the agent's own `system_prompt`."""
VERSION_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
NAME_ADVICE = "use up to 64 letters, digits, '_', '.' and '-'"
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|[^][{}\s,:]+')


class StaticPromptConfig(Config):
    """Text, used as it is."""

    type: Literal["static"] = Field(default="static", description="The kind of prompt.")
    content: str = Field(description="The text.")


class FilePromptConfig(Config):
    """The text of a file."""

    type: Literal["file"] = Field(default="file", description="The kind of prompt.")
    variables: dict[str, Any] = Field(default={}, description="With these, the file is a Jinja2 template.")
    path: Path = Field(description="A text file, found from the manifest's folder.")

    @field_validator("path")
    @classmethod
    def _resolve_path(cls, path: Path, info: ValidationInfo) -> Path:
        """Make the path absolute, and check that the file is readable."""
        scope = info.context
        if not isinstance(scope, ValidationScope) or path in map(Path, scope.unexpanded):
            return path
        path = scope.folder / path
        try:
            if not path.is_file():
                raise ValueError(f"there is no file {path}; paths start at the manifest's folder")
            text = read_text_file(path)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeError:
            raise ValueError(f"cannot read {path}; save it as UTF-8") from None
        if info.data.get("variables"):
            check_template(text)
        return path

    def read(self) -> str:
        return read_text_file(self.path)


class LibraryPromptConfig(Config):
    """A prompt that the manifest defines under `prompts`."""

    type: Literal["library"] = Field(default="library", description="The kind of prompt.")
    reference: Annotated[str, reference_to("prompt", lambda scope: scope.prompts)] = Field(
        description="A name in prompts.system_prompts."
    )


class FunctionPromptConfig(Config):
    """The text that a Python function returns."""

    type: Literal["function"] = Field(default="function", description="The kind of prompt.")
    function: ImportPath = Field(
        description="The function, as module.name or module:name. With a parameter `caller`, it runs in each turn."
    )
    arguments: dict[str, Any] = Field(default={}, description="Its keyword arguments.")


PromptConfig = Annotated[
    StaticPromptConfig | FilePromptConfig | LibraryPromptConfig | FunctionPromptConfig, Field(discriminator="type")
]


class NamedPromptConfig(Config):
    """A prompt that several agents can share."""

    content: str = Field(description="The text.")
    category: str | None = Field(default=None, description="A label for people who read the manifest.")


class CommandConfig(Config):
    """A prompt that users send by typing /name."""

    type: Literal["static"] = Field(default="static", description="The kind of command.")
    content: Text = Field(
        description="The prompt. What the user types after the name replaces {arguments}, or follows."
    )
    description: str | None = Field(default=None, description="Shown in the client's list of commands.")
    agent: NodeRef | None = Field(default=None, description="Who answers it. Default: the session's current node.")


class PromptLibraryConfig(Config):
    """Prompts that agents refer to by name."""

    system_prompts: dict[str, NamedPromptConfig] = Field(default={}, description="Prompts by name.")


class VersionSettingsConfig(Config):
    """Settings that override the model's own."""

    temperature: float | None = Field(default=None, ge=0, description="Randomness of sampling.")
    max_tokens: PositiveInt | None = Field(default=None, description="The most tokens in one response.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="Sample from this share of the probability.")
    top_k: PositiveInt | None = Field(default=None, description="Sample from this many tokens.")
    seed: int | None = Field(default=None, description="Seed for sampling.")
    presence_penalty: float | None = Field(default=None, description="Penalty for a token that has appeared.")
    frequency_penalty: float | None = Field(default=None, description="Penalty for each appearance of a token.")
    thinking: Thinking | None = Field(default=None, description="Whether, or how hard, the model reasons.")


class PromptVersionConfig(Config):
    """One version of a prompt. Keys that it leaves out keep the agent's values."""

    system_prompt: tuple[PromptConfig, ...] = Field(default=(), description="Text, or a list of parts.")
    model: str | None = Field(default=None, description="A name in model_variants.")
    settings: VersionSettingsConfig = Field(default_factory=VersionSettingsConfig, description="For the model.")
    description: str | None = Field(default=None, description="What is different about it.")


class PromptVersionsConfig(Config):
    """An agent's prompt versions, and which of them is used. `base` is the agent's own prompt."""

    versions: dict[str, PromptVersionConfig] = Field(default={}, description="Versions by name.")
    default: str = Field(default=BASE_VERSION, description="The version in use, unless there is a split.")
    split: dict[str, Annotated[float, Field(ge=0, le=1e9)]] = Field(
        default={}, description="Weights by version. Each session draws one version, and keeps it."
    )


def read_prompts_file(path: Path) -> DocumentItem:
    """Parse a `prompts.json`. A missing file gives an empty map. Raises `ManifestError`."""
    if not path.is_file():
        return DocumentItem({}, SourcePosition(str(path)))
    try:
        text = read_text_file(path)
        json.dumps(json.loads(text), ensure_ascii=False).encode()  # an escape may name half a character
    except json.JSONDecodeError as error:
        raise SourcePosition(str(path), error.lineno, error.colno).error(f"this is not JSON: {error.msg}") from None
    except (OSError, ValueError, RecursionError):
        raise SourcePosition(str(path)).error("cannot read this file; it must be readable JSON, in UTF-8") from None
    tokens = _json_tokens(text, path)
    return _read_json_value(*next(tokens), tokens, depth=0)


def with_versions(agent: DocumentItem, added: DocumentItem, problems: list[ManifestProblem]) -> DocumentItem:
    """Merge versions from `prompts.json` into an agent's entry. The file's `default` and `split` win."""
    own, added = agent.get(VERSIONS_KEY), escape_variables(added)
    if added.value is None or not agent.is_map or not (own.is_map or own.value is None):
        return agent
    if added.is_map:
        earlier, later = own.get("versions"), added.get("versions")
        for name in earlier.entries.keys() & later.entries.keys():
            problems.append(
                earlier.get(name).start.problem(f"{added.position.file} has a version '{name}' too; keep one")
            )
        if earlier.is_map and later.is_map:
            added = added.with_entries({"versions": earlier.with_entries(later.entries)})
        added = added.with_value(own.entries | added.entries)
    return agent.with_entries({VERSIONS_KEY: added})


def with_shared_versions(document: DocumentItem, folder: Path, problems: list[ManifestProblem]) -> DocumentItem:
    """Merge in the `prompts.json` beside the manifest, which lists versions by agent."""
    path, agents = folder / PROMPTS_FILE, document.get("agents")
    try:
        added = read_prompts_file(path).get(VERSIONS_KEY)
    except ManifestError as error:
        problems += error.problems
        return document
    if not (added.is_map or added.value is None):
        problems.append(added.position.problem(f"{VERSIONS_KEY} must map agents' names to their versions"))
    for name, versions in added.entries.items():
        if name in agents.entries:
            agents = agents.with_entries({name: with_versions(agents.get(name), versions, problems)})
            document = document.with_entries({"agents": agents})
        else:  # may be an agent of another manifest in this folder
            problems.append(versions.start.problem(f"no agent is named '{name}', so its versions go unused", "warning"))
    return document


def _json_tokens(text: str, path: Path) -> Iterator[tuple[str, SourcePosition]]:
    """The scalars and brackets of valid JSON with their positions, which the `json` module does not report."""
    for number, line in enumerate(text.split("\n"), 1):
        yield from ((token[0], SourcePosition(str(path), number, token.start() + 1)) for token in _TOKEN.finditer(line))


def _read_json_value(
    token: str, position: SourcePosition, rest: Iterator[tuple[str, SourcePosition]], depth: int
) -> DocumentItem:
    if token not in ("[", "{"):
        value = json.loads(token)
        return DocumentItem(value, position, spelling=token if isinstance(value, int | float) else None)
    if depth > MAX_DEPTH:
        raise position.error(f"this is nested more than {MAX_DEPTH} deep")
    children: list[DocumentItem] = []
    while (following := next(rest))[0] not in ("]", "}"):
        children.append(_read_json_value(*following, rest, depth + 1))
    if token == "[":
        return DocumentItem(children, position)
    entries: dict[str, DocumentItem] = {}
    for key, entry in zip(children[::2], children[1::2], strict=True):
        if key.value in entries:
            raise key.position.error(f"'{key.value}' is set twice; keep one of them")
        entries[key.value] = replace(entry, key_position=key.position)
    return DocumentItem(entries, position)
