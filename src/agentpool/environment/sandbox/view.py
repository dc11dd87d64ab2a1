"""`SandboxView`: the files that a confined command can see and change. Working it out blocks, so use a thread."""

from __future__ import annotations

import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from agentpool.environment.files import open_parent, read_text
from agentpool.environment.folders import GENERATED, SEARCH_TIMEOUT, SessionFolder, real_path
from agentpool.environment.sandbox.secret_search import search_of
from agentpool.errors import InvalidRequest
from agentpool.manifest import Manifest
from agentpool.manifest.tools import SandboxConfig
from agentpool.store.backup import is_backup, may_be_backup

MAX_HIDDEN = 500
"""The most files and folders that can be hidden from one command."""

# Not all of /etc: a daemon that runs as root owns its password hashes and private keys.
_SYSTEM = (
    "usr bin sbin lib* etc/alternatives etc/ld.so.* etc/passwd etc/group etc/hosts etc/resolv.conf etc/nsswitch.conf "
    "etc/services etc/protocols etc/localtime etc/os-release etc/mime.types etc/ssl/certs etc/ssl/cert.pem "
    "etc/ssl/openssl.cnf etc/pki/tls/certs etc/pki/ca-trust etc/crypto-policies etc/fonts etc/terminfo etc/python* "
    "etc/java* etc/perl nix/store System Library/Developer Library/Frameworks Applications/Xcode.app "
    "opt/homebrew/Cellar opt/homebrew/opt"
)
# Not all that lies beside a `bin` folder: ~/.cargo and ~/.local also hold credentials.
_TOOLCHAIN_PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg", "versions", "version", "pyenv.d")
_RUSTUP_PARTS = (".rustup/toolchains", ".rustup/settings.toml")
_SERVER_PROGRAMS = (Path(sys.prefix), Path(__file__).parents[2], Path(__file__).parents[3] / "agentpool_server")
_PACKAGE_FOLDERS = GENERATED - {"__pycache__"}
_STILL_SEARCHING = "The command did not run, because large files are still being checked for secrets. Try again."
_TOOLCHAIN_CACHE_SECONDS = 30
_SETTLED_NS = 2 * 10**9
"""A file can change again without its timestamp changing, until this long after that timestamp."""


@dataclass(slots=True)
class SandboxView:
    """The only paths that a command sees. A file gets the access of the longest listed path that contains it."""

    toolchains: Mapping[Path, Path]
    """Read-only. Each path as programs refer to it, with its real path. The other fields have only real paths."""
    readable: list[Path]
    writable: list[Path]
    network: bool = False
    hidden: list[Path] = field(default_factory=list[Path])
    server_files: set[Path] = field(default_factory=set[Path])
    """The hidden paths that the server loads."""

    @classmethod
    def of(cls, folder: SessionFolder, manifest: Manifest, config: SandboxConfig, search_path: str) -> SandboxView:
        """The view of a session's folder. Raises `InvalidRequest` if the folder is too large to check."""
        writable = _existing([folder.root, *config.writable])
        view = cls({}, _existing(config.readable), writable, config.network)
        for root in (*view.readable, *writable):
            view._hide_refused(replace(folder, root=root))
        if view.server_files and folder.code:  # the repository's history has copies of them
            histories = _existing(parent / ".git" for path in view.server_files for parent in path.parents)
            view.hidden += [path for path in histories if is_inside(path, writable)]
        # The server's user runs these later, outside the sandbox. Git's settings and hooks name commands.
        trusted = _existing([*(root / ".git" for root in writable), *_SERVER_PROGRAMS])
        view.readable += [path for path in trusted if is_inside(path, writable) and path not in writable]

        places = _existing([manifest.folder, *(manifest.folder / root for root in manifest.server.roots)])
        places += _existing(folder.private)
        toolchains = _toolchains(search_path, folder.root, (*places, *writable))
        view.toolchains = {path: real for path, real in toolchains.items() if not is_inside(real, writable)}
        opened = [*view.readable, *writable]
        view.hidden += [path for path in places if is_inside(path, view.toolchains) and not is_inside(path, opened)]
        if len(view.hidden) > MAX_HIDDEN:
            raise InvalidRequest(f"The folder has over {MAX_HIDDEN} private files, which is too many to hide.")
        return view

    @property
    def unmovable(self) -> list[Path]:
        """The writable folders that hold a hidden or read-only path, which would lose its protection if they moved."""
        parents = {parent for path in (*self.hidden, *self.readable) for parent in path.parents}
        protected = [*self.hidden, *self.readable]
        return [path for path in parents if is_inside(path, self.writable) and not is_inside(path, protected)]

    def disable_new_server_files(self, folder: SessionFolder) -> list[Path]:
        """Rename the files that a command has made and that the server would load, and return their old paths.

        A sandbox can hide only what exists, so a command can create a module that shadows one of the pool's.
        """
        found = {path for root in self.writable for path in _server_files(replace(folder, root=root))}
        created = sorted(found - self.server_files)
        for path in created:
            with suppress(OSError), open_parent(path) as (parent, name):
                os.rename(name, f"{name}.{time.time_ns()}.refused", src_dir_fd=parent, dst_dir_fd=parent)
        return created

    def _hide_refused(self, folder: SessionFolder) -> None:
        """Hide what the file tools refuse. Of installed packages and caches, only the names are checked."""
        self.server_files |= (server_files := _server_files(folder))
        hidden = [str(path) for path in server_files if not path.is_symlink()]
        # Before any file is opened: closing the database's file would release this process's locks on it.
        known = set(hidden)
        for listing in _walk(folder, include_generated=True):
            hidden += listing.refused
            hidden += [path for path in listing.databases if path not in known and is_backup(Path(path))]
        if folder.secrets:
            files = [path for listing in _walk(folder, include_generated=False) for path in listing.files]
            deadline = time.monotonic() + SEARCH_TIMEOUT
            hidden += [path for path in files if path not in known and _holds_secret(path, folder.secrets, deadline)]
        self.hidden += [folder.root] if folder.is_hidden(folder.root) else map(Path, dict.fromkeys(hidden))


@dataclass(frozen=True)
class _Listing:
    """The paths of a folder's entries, by kind."""

    refused: list[str]
    """The entries with a hidden name, and sockets, which lead outside. For an unreadable folder, the folder itself."""
    folders: list[str]
    files: list[str]
    links: list[str]
    databases: list[str]
    """The files whose size could be that of a database."""

    @cached_property
    def paths(self) -> list[Path]:
        """The files and links."""
        return [*map(Path, self.files), *map(Path, self.links)]


def is_inside(path: Path, folders: Iterable[Path]) -> bool:
    """Whether the path is one of these, or lies in one."""
    text = f"{path}{os.sep}"
    return any(text.startswith(f"{str(folder).rstrip(os.sep)}{os.sep}") for folder in folders)


@lru_cache(1)
def system_folders() -> dict[Path, Path]:
    paths = (path for pattern in _SYSTEM.split() for path in sorted(Path("/").glob(pattern)))
    return {path: real_path(path) for path in paths if path.exists()}


def _server_files(folder: SessionFolder) -> set[Path]:
    """The server's own files in the folder, and the pool's code if that is hidden from the caller."""
    found = {path for path in folder.private if os.path.lexists(path) and path.is_relative_to(folder.root)}
    for listing in _walk(folder, include_generated=False) if folder.code else ():
        found.update(path for path in listing.paths if path in folder.code)
        found.update(link for link in map(Path, listing.links) if link / "__init__.py" in folder.code)  # a package
    return found


def _walk(folder: SessionFolder, *, include_generated: bool) -> Iterator[_Listing]:
    """List the folder and those below it. A generated folder, such as `.git`, is listed even if it is not entered."""
    deadline, private = time.monotonic() + SEARCH_TIMEOUT, set(map(str, folder.private))
    pending = [str(folder.root)]
    while pending:
        if time.monotonic() > deadline:
            raise InvalidRequest(f"{folder.root} is too large to check for private files. Open a smaller folder.")
        parent = pending.pop()
        try:
            yield (listing := _read_listing(parent, _version(parent), folder.hidden))
        except FileNotFoundError:
            continue
        except OSError:  # its files could still be opened by name
            yield _Listing([parent], [], [], [], [])
            continue
        if include_generated or parent == str(folder.root) or parent.rpartition(os.sep)[2] not in _PACKAGE_FOLDERS:
            pending += [path for path in listing.folders if path not in private]


def _toolchains(search_path: str, root: Path, places: tuple[Path, ...]) -> dict[Path, Path]:
    """The system's folders, those on the PATH, and the Python installations behind virtual environments.

    `places` are the server's own and those that commands can write to. No toolchain may contain one.
    """
    # A command can write a `pyvenv.cfg`, so it is believed only if it names a Python that no command can have made.
    homes = filter(None, (_base_python(root / name) for name in (".venv", "venv")))
    pythons = [home for home in homes if not is_inside(real_path(home), places)]
    return _find_toolchains(search_path, tuple(pythons), places, int(time.monotonic() / _TOOLCHAIN_CACHE_SECONDS))


@lru_cache(64)
def _find_toolchains(
    search_path: str, pythons: tuple[Path, ...], places: tuple[Path, ...], period: int
) -> dict[Path, Path]:
    programs = [Path(name) for name in search_path.split(os.pathsep) if Path(name).is_absolute()]
    environments = [
        folder.parent for folder in programs if not is_inside(folder, places) or is_inside(folder, _SERVER_PROGRAMS)
    ]
    home = Path.home()
    paths = [home / part for part in _RUSTUP_PARTS]
    for folder in (*programs, *pythons, *filter(None, map(_base_python, environments))):
        has_parts = folder.name in ("bin", "shims") and folder.parent != home
        paths += [folder, *(folder.parent / part for part in _TOOLCHAIN_PARTS if has_parts)]
    found = {path: real_path(path) for path in dict.fromkeys(paths) if os.path.exists(path)}  # noqa: PTH110
    found = {path: real for path, real in found.items() if not any(is_inside(p, [real]) for p in (*places, home))}
    found |= system_folders()
    return {path: real for path, real in found.items() if found.keys().isdisjoint(path.parents)}


def _base_python(environment: Path) -> Path | None:
    with suppress(InvalidRequest, OSError):
        if found := re.search(r"(?m)^home = (/.*/bin)$", read_text(real_path(environment) / "pyvenv.cfg") or ""):
            home = Path(os.path.normpath(found[1]))
            return home if (home / "python3").exists() else None
    return None


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [path for path in dict.fromkeys(map(real_path, paths)) if os.path.lexists(path)]


def _version(path: str) -> tuple[int, int]:
    """A value that differs once the file or folder has changed. Unlike the time of modification, it cannot be set."""
    status, now = os.lstat(path), time.time_ns()
    return status.st_ino, status.st_ctime_ns if now - status.st_ctime_ns > _SETTLED_NS else now


@lru_cache(20_000)
def _read_listing(folder: str, version: object, hidden: tuple[str, ...]) -> _Listing:
    listing, is_hidden = _Listing([], [], [], [], []), SessionFolder(Path(folder), hidden=hidden).is_hidden_name
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():  # its target is visible or not by its own path
                listing.links.append(entry.path)
            elif is_hidden(entry.name):
                listing.refused.append(entry.path)
            elif entry.is_dir():
                listing.folders.append(entry.path)
            elif entry.is_file():
                listing.files.append(entry.path)
                with suppress(FileNotFoundError):
                    if may_be_backup(entry.stat()):
                        listing.databases.append(entry.path)
            elif stat.S_ISSOCK(entry.stat().st_mode):
                listing.refused.append(entry.path)
    return listing


def _holds_secret(path: str, secrets: tuple[str, ...], deadline: float) -> bool:
    try:
        return search_of(path, secrets).finds_secret(_version(path), deadline)
    except FileNotFoundError:
        return False
    except TimeoutError:
        raise InvalidRequest(_STILL_SEARCHING) from None
    except OSError:  # a command may change its mode, and then read it
        return True
