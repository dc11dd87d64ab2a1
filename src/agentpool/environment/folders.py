"""Which folder a session works in, and what can be seen there. All of it touches the disk, so call it in a thread.

The files that make up the pool's program, which only an admin's tools may see.
"""

from __future__ import annotations

import heapq
import os
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from agentpool.environment.files import read_text
from agentpool.errors import Forbidden, InvalidRequest
from agentpool.manifest import Manifest
from agentpool.manifest.discovery import ENTRIES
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
from agentpool.manifest.variables import is_distinctive
from agentpool.requests import Caller
from agentpool.user_state import admin_keys_folder

_HOME_FILES = (*ENTRIES, PROMPTS_FILE)
_HOME_MODULES = ("config", "schemas", "api")


class PoolCode:
    """Modules that the manifest imports, in any form, and the scripts that it starts."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def __contains__(self, path: Path) -> bool:
        """For a real path, which need not exist."""
        if self._defines_an_agent(path):
            return True
        if path.suffix.lower() in SCRIPT_SUFFIXES and str(path).lower() in (str(s).lower() for s in self._scripts):
            return True
        return (key := module_key(path)) is not None and key in self._modules

    def _defines_an_agent(self, path: Path) -> bool:
        """In a folder of agents, a reload would also load those of a new subfolder."""
        manifest, name = self._manifest, path.name.lower()
        if name == PROMPTS_FILE and path.parent == manifest.folder:
            return True
        in_subfolder = bool(manifest.homes) and path.parent.parent == manifest.folder
        return in_subfolder and name in (*_HOME_FILES, "agent.py", "__init__.py")

    def stamps(self) -> dict[Path, Stamp]:
        """The source files that there are. Imported ones come as they were at that time."""
        return self._scripts | imported_files(self._folders)

    @property
    def _folders(self) -> list[Path]:
        return [self._manifest.folder, *(home.folder for home in self._manifest.homes.values())]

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
        in_homes = {str(home / name).lower() for home in self._folders[1:] for name in _HOME_MODULES}
        return imported_modules(self._folders).union(in_homes, *(program.modules for program in self._programs))


SEARCH_TIME = 20
"""Seconds after which a search gives what it has."""

# Searches enter these only if they start there.
_GENERATED = {".git", ".hg", ".svn", ".venv", ".tox", ".mypy_cache", ".ruff_cache", "__pycache__", "node_modules"}
_TEMPLATES = (".example", ".sample", ".template")


def session_folder(manifest: Manifest, caller: Caller, cwd: str | None) -> Path:
    """The real folder that this caller gets for a session's `cwd`.

    Without a `cwd` it is the manifest's folder or, for a caller who may not use that, the first of `server.roots`.

    Raises:
        Forbidden: The caller is no admin, and the folder is outside `server.roots`.
        InvalidRequest: It is not the absolute path of a folder.
    """
    if cwd is not None and not Path(cwd).is_absolute():
        raise InvalidRequest(f"cwd must be an absolute path, and {cwd!r} is not.")
    folder = _real(manifest.folder / (cwd or ""))
    roots = [_real(manifest.folder / root) for root in manifest.server.roots]
    if not caller.is_admin and not any(map(folder.is_relative_to, roots)):
        if cwd is not None or not roots:
            raise Forbidden("Only an admin may work in a folder outside `server.roots`.")
        folder = roots[0]
    if not is_folder(folder):
        raise InvalidRequest(f"There is no folder {cwd or str(folder)!r}.")
    return folder


@dataclass(frozen=True, slots=True)
class SessionFolder:
    """A folder that cannot be left, and in which the server's own files cannot be seen."""

    root: Path
    private: tuple[Path, ...] = ()
    hidden: tuple[str, ...] = (".env", ".env.*")
    """Patterns for the names of further files and folders that cannot be seen."""
    code: Container[Path] = ()
    """Further files that cannot be seen."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """A file that holds one of these can be listed, but neither read nor changed."""

    @classmethod
    def of(
        cls, manifest: Manifest, database: Path | None, caller: Caller, cwd: str | None, root: Path | None = None
    ) -> SessionFolder:
        """The session's folder, or else a `root` that the manifest names. Raises as `session_folder` does."""
        own = [*manifest.sources, manifest.folder / ".env"]
        own += [Path(f"{_real(database)}{end}") for end in ("", "-wal", "-shm", "-journal") if database]
        folder = _real(manifest.folder / root) if root else session_folder(manifest, caller, cwd)
        private = tuple(map(_real, [*own, admin_keys_folder()]))
        if caller.is_admin:
            return cls(folder, private)
        return cls(folder, private, code=PoolCode(manifest), secrets=tuple(filter(is_distinctive, manifest.secrets)))

    def resolve(self, name: str) -> Path:
        """The real path for one that is absolute or starts at the root. It need not exist.

        Raises:
            Forbidden: It leads outside, or to something hidden.
            InvalidRequest: It is not a path.
        """
        path = _real(self.root / name)
        if not path.is_relative_to(self.root):
            raise Forbidden(f"{name} is outside the session's folder, {self.root}.")
        if self._hides(path) or any(map(self._hides_name, Path(name).parts[-1:])):
            raise Forbidden(f"{name} is private: it may hold the server's secrets or data.")
        with suppress(InvalidRequest):  # what is no text cannot be read anyway
            if self.secrets and self.withholds(read_text(path) or ""):
                raise Forbidden(f"{name} is private: it holds one of the server's secrets.")
        return path

    def withholds(self, text: str) -> bool:
        return any(secret in text for secret in self.secrets)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def entries(self, folder: Path) -> list[Path]:
        """What can be seen in a folder that was resolved, by name."""
        return [path for path in sorted(folder.iterdir()) if self._shows(path)]

    def walk(self, start: Path, *, ignored: bool = False) -> Iterator[Path]:
        """The files and folders below a folder that was resolved. Links to folders are not entered.

        What `.gitignore` lists comes only with `ignored`.
        """
        from agentpool.environment.gitignore import IgnoreRules  # slow to import

        inherited = {start: IgnoreRules() if ignored else IgnoreRules.above(start, self.root)}
        for name, folders, files in os.walk(start):
            rules = inherited.pop(parent := Path(name))
            rules = rules if ignored else rules.entering(parent)
            inner = (parent / name for name in sorted(folders) if name not in _GENERATED)
            inner = [path for path in inner if not rules.ignores(path, is_folder=True) and self._shows(path)]
            folders[:] = [path.name for path in inner]
            inherited.update(dict.fromkeys(inner, rules))
            paths = (parent / name for name in sorted(files))
            yield from (path for path in paths if not rules.ignores(path, is_folder=False) and self._shows(path))
            yield from inner

    def find(self, query: str, *, limit: int = 50, folders: bool = False) -> list[str]:
        """Paths from the root that hold the query's letters in order, the best first. A folder's ends in `/`."""
        query, deadline = query.lower(), time.monotonic() + SEARCH_TIME
        ranked: list[tuple[int, int, str]] = []
        for path in self.walk(self.root):
            if time.monotonic() > deadline:
                break
            name = self.name_of(path) + ("/" if is_folder(path) else "")
            letters = iter(name.lower())
            if (folders or not name.endswith("/")) and all(letter in letters for letter in query):
                ranked.append(((query not in path.name.lower()) + (query not in name.lower()), len(name), name))
        return [name for _, _, name in heapq.nsmallest(limit, ranked)]

    def _shows(self, path: Path) -> bool:
        """For an entry of a folder that is itself shown."""
        if self._hides_name(path.name) or path in self.private or path in self.code:
            return False
        return not path.is_symlink() or ((real := _real(path)).is_relative_to(self.root) and not self._hides(real))

    def _hides(self, path: Path) -> bool:
        # Some file systems ignore case.
        if any(f"{path}{os.sep}".lower().startswith(f"{own}{os.sep}".lower()) for own in self.private):
            return True
        if self.root.name == ".agentpool" or path in self.code:
            return True
        return any(map(self._hides_name, path.relative_to(self.root).parts))

    def _hides_name(self, name: str) -> bool:
        name = name.lower()
        if name.endswith(_TEMPLATES):
            return False
        return name == ".agentpool" or any(fnmatchcase(name, pattern.lower()) for pattern in self.hidden)


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (`Path.is_dir` raises for a name that is too long)


def _real(path: Path) -> Path:
    try:
        # At a loop of links, realpath stops following and only tidies the rest, which may hold a link again.
        real = os.path.realpath(path)
        if real != os.path.realpath(real):
            return Path("/")
    except ValueError:
        raise InvalidRequest(f"{path.name!r} cannot be part of a path.") from None
    return Path(real)
