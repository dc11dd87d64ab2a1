"""The user's own Python files that manifests import: which they are, and whether they have changed since."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

Stamp = tuple[int, int, int] | None

SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")

_OWN_PACKAGES = ("agentpool", "agentpool_server", "__main__")
# Source, compiled and extension files, and editors' copies of them.
_MODULE_FILE = re.compile(r"[.#]?([^.]+)\.(?:.*\.)?(?:py[cdiow]?|so)\b.*", re.IGNORECASE)


@dataclass(slots=True)
class SourceFiles:
    """What was imported for one folder. Import statements are read, so those that have yet to run count too."""

    stamps: dict[Path, Stamp] = field(default_factory=dict[Path, Stamp])
    """Each real file, as it was before it was imported."""
    digests: dict[Path, bytes | None] = field(default_factory=dict[Path, bytes | None])
    """Of what each held then, since a file that was only touched has not changed."""
    modules: set[str] = field(default_factory=set[str])
    """As `module_key` gives them, also for files that would be imported if someone created them."""

    def add_module(self, name: str, roots: Sequence[Path]) -> None:
        """Add what a dotted name can mean under these folders, and all that it imports."""
        self._add(list(_candidates(name, roots)), roots)

    def add_loaded(self, names: Iterable[str], roots: Sequence[Path]) -> None:
        """Add those of these loaded modules that are no installed library's, wherever they were found."""
        for name in names:
            file = file_of(sys.modules.get(name))
            if file and file.suffix == ".py" and file not in self.stamps and _is_users(name, file):
                depth = name.count(".") + (file.name == "__init__.py")
                self._add([file], [*roots, *file.parents[depth : depth + 1]])

    def changed(self) -> list[Path]:
        return [path for path, digest in self.digests.copy().items() if _digest_of(path) != digest]

    def _add(self, pending: list[Path], roots: Sequence[Path]) -> None:
        while pending:
            path = pending.pop()
            real = Path(os.path.realpath(path))
            self.modules.update(filter(None, map(module_key, (path, real))))
            if real not in self.stamps and (stamp := stamp_of(real)):
                self.stamps[real], self.digests[real] = stamp, _digest_of(real)
                pending += _imported_by(path, roots)


def program_sources(config: object, folder: Path) -> SourceFiles:
    """The scripts that an entry's `command` and `args` name, with the Python modules that those import."""
    sources = SourceFiles()
    folder /= getattr(config, "cwd", None) or ""
    for word in (getattr(config, "command", None) or "", *getattr(config, "args", ())):
        if word.endswith(SCRIPT_SUFFIXES) and (stamp := stamp_of(folder / word)):
            script = Path(os.path.realpath(folder / word))
            if script.suffix == ".py":
                sources.add_module(script.stem, [script.parent])
            sources.stamps[script], sources.digests[script] = stamp, _digest_of(script)
    return sources


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def module_key(path: Path) -> str | None:
    """The same text for every file that can hold one module, or None for a file that holds no Python."""
    if not (match := _MODULE_FILE.fullmatch(path.name)):
        return None
    folder = path.parent.parent if path.parent.name.lower() == "__pycache__" else path.parent
    return str(folder if match[1] == "__init__" else folder / match[1]).lower()  # some file systems ignore case


def file_of(module: object) -> Path | None:
    """Without touching an attribute, which would load a lazy module."""
    with suppress(AttributeError):
        if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
            return _real(file)
    return None


def discard_bytecode(path: Path) -> None:
    """Python takes it for current after an edit within the same second that keeps the size."""
    with suppress(OSError, NotImplementedError):
        Path(importlib.util.cache_from_source(str(path))).unlink()


def _digest_of(path: Path) -> bytes | None:
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return None


@cache
def _real(file: str) -> Path:
    return Path(os.path.realpath(file))


def _is_users(name: str, file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & {*file.parts} or file.is_relative_to(_standard_library())
    return not installed and name.partition(".")[0] not in _OWN_PACKAGES


@cache
def _standard_library() -> Path:
    return _real(sysconfig.get_path("stdlib"))


def _candidates(name: str, roots: Iterable[Path]) -> Iterator[Path]:
    parts = [part for part in name.split(".") if part]
    if not parts or parts[0] in _OWN_PACKAGES:
        return
    for stem in roots:
        for part in parts:
            stem /= part
            yield from (Path(f"{stem}.py"), stem / "__init__.py")
            if not os.path.isdir(stem):  # noqa: PTH112 (`Path.is_dir` raises for a name that is too long)
                break


def _imported_by(path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # importing it reports that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            for alias in node.names:
                yield from _candidates(f"{package}.{alias.name}", path.parents[level - 1 : level] if level else roots)
