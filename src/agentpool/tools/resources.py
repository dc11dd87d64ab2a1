"""Resources: read-only content that an agent can load. MCP servers are one source of them, and skills another."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Protocol
from urllib.parse import quote, unquote

import yaml

from agentpool.decoding import lines_of
from agentpool.environment.files import read_text
from agentpool.environment.folders import SessionFolder, is_folder
from agentpool.errors import AgentPoolError, Forbidden, InvalidRequest, NotFound, Unavailable
from agentpool.messages import File, as_dict

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Resource:
    uri: str
    name: str
    description: str | None = None
    media_type: str | None = None


class ResourceSource(Protocol):
    async def list_resources(self) -> Sequence[Resource]:
        """Raises `Unavailable` if the source is down."""
        ...

    async def read_resource(self, uri: str) -> Sequence[str | File]:
        """Raises `NotFound` if the source has no such resource, and another `AgentPoolError` if reading fails."""
        ...


@dataclass(frozen=True, slots=True)
class CombinedResources:
    """Several sources as one. If a source is down, the others still work."""

    sources: Sequence[ResourceSource] = ()

    async def list_resources(self) -> Sequence[Resource]:
        found: list[Resource] = []
        failure = None
        for source in self.sources:
            try:
                found += await source.list_resources()
            except Unavailable as error:
                logger.warning("Some resources are missing from the list: %s", error)
                failure = error
        if failure and not found:
            raise failure
        return found

    async def read_resource(self, uri: str) -> Sequence[str | File]:
        failure: AgentPoolError = NotFound(f"There is no resource {uri!r}.")
        for source in self.sources:
            try:
                return await source.read_resource(uri)
            except NotFound:
                continue
            except Unavailable as error:
                failure = error
        raise failure


DEFAULT_SKILL_PATHS = ("skills", ".agents/skills", ".claude/skills")
SKILL_FILE = "SKILL.md"
_MAX_SKILL_FILES = 200

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Skill:
    """A folder with a SKILL.md."""

    name: str
    description: str
    instructions: str
    folder: SessionFolder
    holds_manifest: bool
    """If so, only SKILL.md is served, since the manifest and the database may be among the other files."""

    @property
    def uri(self) -> str:
        return self.file_uri(SKILL_FILE)

    def files(self) -> list[str]:
        if self.holds_manifest:
            return [SKILL_FILE]
        paths = (path for path in self.folder.walk(self.folder.root, include_ignored=True) if not is_folder(path))
        return [self.folder.name_of(path) for path in islice(paths, _MAX_SKILL_FILES)]

    def file_uri(self, file: str) -> str:
        return f"skill://{quote(self.name, safe='')}/{quote(file, errors='replace')}"

    def read(self, name: str) -> str:
        if self.holds_manifest and name != SKILL_FILE:
            raise Forbidden(f"The skill {self.name} is in the manifest's folder, so it gives only its {SKILL_FILE}.")
        if (text := read_text(self.folder.resolve(name))) is None:
            raise NotFound(f"The skill {self.name} has no file {name!r}.")
        return text


class SkillSource:
    """The skills in some folders, whose files are resources at `skill://NAME/FILE`.

    The folders are read on every use, so an edit needs no restart.
    """

    def __init__(self, paths: Sequence[Path | str], manifest_folder: Path) -> None:
        self._paths = [manifest_folder / path for path in paths]
        self._manifest_folder = manifest_folder
        self._warn_once = cache(logger.warning)

    async def all(self) -> dict[str, Skill]:
        """The skills by name. If two share a name, the earlier path wins."""
        return (await self.scan())[0]

    async def scan(self) -> tuple[dict[str, Skill], dict[str, str]]:
        """The skills by name, and the reason why each broken skill cannot be loaded, by its folder's name."""
        return await asyncio.to_thread(self._scan)

    async def get(self, name: str) -> Skill:
        skills, problems = await self.scan()
        if name in problems:
            raise NotFound(f"The skill {name!r} cannot be loaded. {problems[name]}")
        if name not in skills:
            raise NotFound(f"There is no skill {name!r}. Available: {', '.join(skills) or 'none'}.")
        return skills[name]

    async def list_resources(self) -> Sequence[Resource]:
        found: list[Resource] = []
        for skill in (await self.all()).values():
            for file in await asyncio.to_thread(skill.files):
                description = skill.description if file == SKILL_FILE else None
                found.append(Resource(skill.file_uri(file), f"{skill.name}/{file}", description))
        return found

    async def read_resource(self, uri: str) -> Sequence[str]:
        if not uri.startswith("skill://"):
            raise NotFound(f"{uri!r} is not a skill's.")
        name, _, file = uri.removeprefix("skill://").partition("/")
        return [await asyncio.to_thread((await self.get(unquote(name))).read, unquote(file) or SKILL_FILE)]

    def _scan(self) -> tuple[dict[str, Skill], dict[str, str]]:
        skills: dict[str, Skill] = {}
        problems: dict[str, str] = {}
        for path in self._paths:
            for file in [*path.glob(SKILL_FILE)] or sorted(path.glob(f"*/{SKILL_FILE}")):
                try:
                    skill = _load_skill(file, self._manifest_folder)
                except InvalidRequest as error:
                    self._warn_once("The skill in %s is left out: %s", file.parent, str(error))
                    problems[file.parent.name] = str(error)
                else:
                    skills.setdefault(skill.name, skill)
        return skills, {name: problem for name, problem in problems.items() if name not in skills}


def _load_skill(file: Path, manifest_folder: Path) -> Skill:
    parts = _FRONT_MATTER.fullmatch("\n".join(lines_of(read_text(file.resolve()) or "")))
    try:
        front_matter = parts and yaml.load(parts[1], yaml.BaseLoader)  # every value stays text
    except (yaml.YAMLError, RecursionError):
        raise InvalidRequest("Its front matter is not YAML. Put a value in quotes if it holds ': '.") from None
    fields = as_dict(front_matter)
    name, description = fields.get("name") or file.parent.name, fields.get("description")
    if not (parts and description and isinstance(name, str) and isinstance(description, str)):
        raise InvalidRequest(f"{SKILL_FILE} must begin with a `description:` between two lines of `---`.")
    root = file.parent.resolve()
    holds_manifest = manifest_folder.resolve().is_relative_to(root)
    return Skill(name, " ".join(description.split()), parts[2].strip(), SessionFolder(root), holds_manifest)
