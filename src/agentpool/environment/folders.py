"""A session's folder: which folder a caller gets, and which files in it are visible.

Everything here touches the disk, so call it in a thread.
"""

from __future__ import annotations

import fnmatch
import heapq
import os
import re
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from agentpool.decoding import lines_of
from agentpool.environment.files import list_entries, read_text
from agentpool.errors import Forbidden, InvalidRequest
from agentpool.manifest import AgentConfig, Manifest
from agentpool.manifest.imports import (
    SCRIPT_SUFFIXES,
    SourceFiles,
    Stamp,
    imported_files,
    imported_modules,
    module_key,
    program_sources,
)
from agentpool.manifest.prompts import PROMPTS_FILE
from agentpool.manifest.root import AGENT_FILES
from agentpool.manifest.tools import OpenApiConfig
from agentpool.manifest.variables import is_distinctive
from agentpool.requests import Caller
from agentpool.store.backup import is_backup
from agentpool.user_state import admin_keys_folder, encryption_folder

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

SEARCH_TIMEOUT = 20
"""Seconds after which a search returns the results that it has so far."""

AGENT_DEFINITION_FILES = (*AGENT_FILES, PROMPTS_FILE, "agent.py")

GENERATED = {".git", ".hg", ".svn", ".venv", ".tox", ".mypy_cache", ".ruff_cache", "__pycache__", "node_modules"}
"""A search enters these folders only if it starts there."""

_TEMPLATE_SUFFIXES = (".example", ".sample", ".template")
_AGENT_MODULES = ("config", "schemas", "api")


def session_folder(manifest: Manifest, caller: Caller, cwd: str | None) -> Path:
    """The real folder that this caller gets for a session's `cwd`.

    Without a `cwd` it is the manifest's folder or, for a caller who may not use that, the first of `server.roots`.

    Raises:
        Forbidden: The caller is not an admin, and the folder is outside `server.roots`.
        InvalidRequest: `cwd` is not the absolute path of a folder.
    """
    if cwd is not None and not Path(cwd).is_absolute():
        raise InvalidRequest(f"cwd must be an absolute path, and {cwd!r} is not.")
    folder = real_path(manifest.folder / (cwd or ""))
    roots = [real_path(manifest.folder / root) for root in manifest.server.roots]
    if not caller.is_admin and not any(map(folder.is_relative_to, roots)):
        if cwd is not None or not roots:
            raise Forbidden(
                "Only an admin may work in a folder outside `server.roots`. Add it there, or use an admin's key."
            )
        folder = roots[0]
    if not is_folder(folder):
        raise InvalidRequest(f"There is no folder {cwd or str(folder)!r}.")
    return folder


def server_files(manifest: Manifest, database: Path | None) -> list[Path]:
    """The files that hold the server's secrets and data."""
    data = [Path(f"{real_path(database)}{end}") for end in ("", "-wal", "-shm", "-journal") if database]
    return [*manifest.sources, manifest.folder / ".env", *data]


@dataclass(frozen=True, slots=True)
class SessionFolder:
    """A folder that paths cannot lead out of, and in which the server's own files are hidden."""

    root: Path
    private: tuple[Path, ...] = ()
    """The server's own files and folders: the manifest, the database and the keys."""
    hidden: tuple[str, ...] = (".env", ".env.*")
    """Patterns for the names of further hidden files and folders."""
    code: Container[Path] = ()
    """The pool's source files, if they are hidden from this caller."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """A file that holds one of these can be listed, but neither read nor changed."""

    @classmethod
    def of(
        cls, manifest: Manifest, database: Path | None, caller: Caller, cwd: str | None, root: Path | None = None
    ) -> SessionFolder:
        """The session's folder, or else a `root` that the manifest names. Raises as `session_folder` does."""
        folder = real_path(manifest.folder / root) if root else session_folder(manifest, caller, cwd)
        private = tuple(map(real_path, [*server_files(manifest, database), admin_keys_folder(), encryption_folder()]))
        if caller.is_admin:
            return cls(folder, private)
        return cls(folder, private, code=PoolCode(manifest), secrets=tuple(filter(is_distinctive, manifest.secrets)))

    def resolve(self, name: str) -> Path:
        """The real path for a name that is absolute or relative to the root. The file need not exist.

        Raises:
            Forbidden: The name leads outside, or to something hidden.
            InvalidRequest: The name is not a valid path.
        """
        path = real_path(self.root / name)
        if not path.is_relative_to(self.root):
            raise Forbidden(f"{name} is outside the session's folder, {self.root}.")
        if self.is_hidden(path) or any(map(self.is_hidden_name, Path(name).parts[-1:])) or is_backup(path):
            raise Forbidden(f"{name} is private: it may hold the server's secrets or data.")
        with suppress(InvalidRequest):  # a file that is not text cannot be read anyway
            if self.secrets and self.has_secret(read_text(path) or ""):
                raise Forbidden(f"{name} is private: it holds one of the server's secrets.")
        return path

    def is_folder(self, path: Path) -> bool:
        return is_folder(path)

    def has_secret(self, text: str) -> bool:
        return any(secret in text for secret in self.secrets)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def entries(self, folder: Path) -> list[Path]:
        """The visible entries of a resolved folder, sorted by name."""
        return [path for name, _ in list_entries(folder) if self._is_visible(path := folder / name)]

    def walk(self, start: Path, *, include_ignored: bool = False) -> Iterator[Path]:
        """The visible files and folders below a resolved folder. Links to folders are not followed.

        What `.gitignore` lists is skipped, unless `include_ignored` is set.
        """
        pending = [(start, _IgnoreRules() if include_ignored else _IgnoreRules.above(start, self.root))]
        while pending:
            parent, rules = pending.pop()
            rules = rules if include_ignored else rules.entering(parent)
            subfolders: list[Path] = []
            try:
                entries = list_entries(parent)
            except OSError:
                continue
            for name, is_subfolder in entries:
                path = parent / name
                if (is_subfolder and name in GENERATED) or rules.ignores(path, is_folder=is_subfolder):
                    continue
                if self._is_visible(path):
                    yield path
                    if is_subfolder:
                        subfolders.append(path)
            pending += [(path, rules) for path in reversed(subfolders)]

    def find(self, query: str, *, limit: int = 50, folders: bool = False) -> list[str]:
        """Fuzzy search: the relative paths with the query's letters in order, best first. Folders end in `/`."""
        query, deadline = query.lower(), time.monotonic() + SEARCH_TIMEOUT
        ranked: list[tuple[int, int, str]] = []
        for path in self.walk(self.root):
            if time.monotonic() > deadline:
                break
            name = self.name_of(path) + ("/" if is_folder(path) else "")
            letters = iter(name.lower())
            if (folders or not name.endswith("/")) and all(letter in letters for letter in query):
                ranked.append(((query not in path.name.lower()) + (query not in name.lower()), len(name), name))
        return [name for _, _, name in heapq.nsmallest(limit, ranked)]

    def _is_visible(self, path: Path) -> bool:
        """A quicker check than `is_hidden`, for an entry of a folder that is known to be visible."""
        if self.is_hidden_name(path.name) or path in self.private or path in self.code:
            return False
        if not path.is_symlink():
            return True
        return (real := real_path(path)).is_relative_to(self.root) and not self.is_hidden(real)

    def is_hidden(self, path: Path) -> bool:
        """Whether a real path in the folder is private by its name or its place."""
        # Some file systems ignore case.
        if any(f"{path}{os.sep}".lower().startswith(f"{private}{os.sep}".lower()) for private in self.private):
            return True
        if self.root.name == ".agentpool" or path in self.code:
            return True
        return any(map(self.is_hidden_name, path.relative_to(self.root).parts))

    def is_hidden_name(self, name: str) -> bool:
        name = name.lower()
        return _matcher(self.hidden)(name) is not None and not name.endswith(_TEMPLATE_SUFFIXES)


class PoolCode:
    """The modules that the manifest imports, the scripts that it starts, and its OpenAPI documents.

    Only an admin's tools may see them. A document counts, because it says where the API's credentials are sent.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def __contains__(self, path: Path) -> bool:
        """`path` is a real path, and need not exist."""
        if _stem(path.name) not in self._stems:  # quick, because a sandbox asks about every file
            return False
        if self._defines_an_agent(path) or str(path).lower() in self._api_documents:
            return True
        if path.suffix.lower() in SCRIPT_SUFFIXES and str(path).lower() in (str(s).lower() for s in self._scripts):
            return True
        return (key := module_key(path)) is not None and key in self._modules

    def _defines_an_agent(self, path: Path) -> bool:
        """In a folder of agents this covers every subfolder, because a reload would load a new one too."""
        manifest, name = self._manifest, path.name.lower()
        if name == PROMPTS_FILE and path.parent == manifest.folder:
            return True
        in_subfolder = bool(manifest.discovered_agents) and path.parent.parent == manifest.folder
        return in_subfolder and name in (*AGENT_DEFINITION_FILES, "__init__.py")

    def stamps(self) -> dict[Path, Stamp]:
        """The stamp of each source file. For an imported file, it is from the time of the import."""
        return self._scripts | imported_files(self._folders)

    @property
    def _folders(self) -> list[Path]:
        return [self._manifest.folder, *(agent.folder for agent in self._manifest.discovered_agents.values())]

    @cached_property
    def _stems(self) -> set[str]:
        paths = (*AGENT_DEFINITION_FILES, "__init__.py", *self._api_documents, *self._scripts, *self._modules)
        return {_stem(Path(path).name) for path in paths}

    @cached_property
    def _api_documents(self) -> set[str]:
        manifest = self._manifest
        agents = [agent for agent in manifest.agents.values() if isinstance(agent, AgentConfig)]
        apis = [
            tool for owner in (manifest.catalogue, *agents) for tool in owner.tools if isinstance(tool, OpenApiConfig)
        ]
        return {str(real_path(manifest.folder / api.spec)).lower() for api in apis}

    @cached_property
    def _programs(self) -> list[SourceFiles]:
        manifest = self._manifest
        servers = [server for name in manifest.agents for server in manifest.mcp_servers_of(name).values()]
        servers += [*manifest.mcp_servers, *manifest.catalogue.mcp_servers]
        agents = [program_sources(agent, manifest.folder_of(name)) for name, agent in manifest.agents.items()]
        return [*agents, *(program_sources(server, manifest.folder) for server in servers)]

    @cached_property
    def _scripts(self) -> dict[Path, Stamp]:
        return {path: stamp for program in self._programs for path, stamp in program.stamps.items()}

    @cached_property
    def _modules(self) -> set[str]:
        in_agent_folders = {str(folder / name).lower() for folder in self._folders[1:] for name in _AGENT_MODULES}
        return imported_modules(self._folders).union(in_agent_folders, *(program.modules for program in self._programs))


@dataclass(frozen=True, slots=True)
class _IgnoreRules:
    """The `.gitignore` patterns that apply in a folder."""

    specs: tuple[tuple[Path, GitIgnoreSpec], ...] = ()
    """Each with its folder, innermost first. The first that matches a path decides."""

    @classmethod
    def above(cls, start: Path, root: Path) -> _IgnoreRules:
        """The rules of the folders above `start`, up to the top of its repository, or without one up to `root`.

        A file that ignores `start` itself does not count, since that folder was asked for.
        """
        folders = [start, *start.parents]
        top = next((folder for folder in folders if os.path.lexists(folder / ".git")), root)
        rules = cls()
        for folder in reversed(folders[1 : folders.index(top) + 1]):
            rules = rules.entering(folder)
        return cls(tuple(spec for spec in rules.specs if not cls((spec,)).ignores(start, is_folder=True)))

    def entering(self, folder: Path) -> _IgnoreRules:
        """These rules, with those of a subfolder added."""
        spec = _read_ignore_spec(folder)
        return self if spec is None else _IgnoreRules(((folder, spec), *self.specs))

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        for folder, spec in self.specs:
            name = path.relative_to(folder).as_posix() + ("/" if is_folder else "")
            if (is_ignored := spec.check_file(name).include) is not None:
                return is_ignored
        return False


def _read_ignore_spec(folder: Path) -> GitIgnoreSpec | None:
    """Like Git, this skips a file that cannot be read and a line that is not a pattern."""
    from pathspec import GitIgnoreSpec  # slow to import

    patterns: list[str] = []
    for name in (".git/info/exclude", ".gitignore"):
        with suppress(InvalidRequest):
            for line in lines_of(read_text(folder / name) or ""):
                with suppress(ValueError):
                    GitIgnoreSpec.from_lines([line])
                    patterns.append(line)
    return GitIgnoreSpec.from_lines(patterns) if patterns else None


def _stem(name: str) -> str:
    return name.lower().lstrip(".#").partition(".")[0]


@cache
def _matcher(hidden: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(fnmatch.translate(pattern.lower()) for pattern in (".agentpool", *hidden))).match


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (`Path.is_dir` raises for a name that is too long)


def real_path(path: Path) -> Path:
    try:
        # At a symlink loop, realpath stops resolving and only normalizes the rest, which may hold another link.
        real = os.path.realpath(path)
        if real != os.path.realpath(real):
            return Path("/")
    except ValueError:
        raise InvalidRequest(f"{path.name!r} cannot be part of a path.") from None
    return Path(real)
