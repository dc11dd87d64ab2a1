"""Finds and loads the documents of a base. Everything here touches the disk, so call it in a thread."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentpool.decoding import well_formed
from agentpool.environment.folders import GENERATED, is_folder
from agentpool.knowledge.documents import READERS, UnreadableDocument, why_unsupported
from agentpool.manifest.knowledge import KnowledgeBaseConfig

# Documents that have no reader are reported. Other files, such as pictures and code, are ignored.
_OTHER_DOCUMENTS = ".csv .doc .docm .dotx .epub .mht .mhtml .odp .ods .odt .pages .ppt .pptx .rtf .xls .xlsx"
_SUFFIXES = frozenset([*READERS, *_OTHER_DOCUMENTS.split()])
_SKIPPED = {*GENERATED, "__MACOSX"}
_HIDDEN_PREFIXES = (".", "~$")  # the second marks Word's lock files
_MOUNT_PREFIX = ".."  # Kubernetes keeps a mounted ConfigMap's files in such folders, and links to them
_OUTSIDE = "It is a link to something hidden or outside the base. Add its target to `paths`, or copy it in."


class FoundFile(NamedTuple):
    path: str
    stamp: str
    """Changes whenever the file does."""
    problem: str | None = None
    """Why it cannot be read, if that shows without opening it."""

    @property
    def suffix(self) -> str:
        return _suffix(self.path)


class DocumentFolders:
    """The files below a base's `paths`, without hidden files and the server's own."""

    def __init__(self, config: KnowledgeBaseConfig, manifest_folder: Path, private: Iterable[Path]) -> None:
        self._config = config
        self._manifest_folder = manifest_folder
        self._private = tuple(private)

    def scan(self) -> dict[str, FoundFile]:
        """The documents by their source, which is the path from the manifest's folder."""
        # By identity and not by name, so that no link and no other spelling leads to one.
        private = {_identity(status) for path in self._private if (status := _status(path))}
        roots = [Path(path).resolve() for path in self._config.paths]
        found: dict[str, FoundFile] = {}
        for path in self._config.paths:
            for entry in self._walk(path):
                if file := entry if isinstance(entry, FoundFile) else self._inspect(entry, roots, private):
                    source = os.path.relpath(file.path, self._manifest_folder).replace(os.sep, "/")
                    found[well_formed(source)] = file
        return found

    def load(self, file: FoundFile) -> tuple[bytes, str]:
        """The file's content, and the digest of that. Raises `UnreadableDocument`."""
        if file.problem:
            raise UnreadableDocument(file.problem)
        try:
            with Path(file.path).open("rb") as stream:
                if _stamp(os.fstat(stream.fileno())) != file.stamp:  # what the scan checked may have been replaced
                    raise FileChanged
                data = stream.read()
        except FileNotFoundError:
            raise FileChanged from None
        except OSError as error:
            raise UnreadableDocument(_cannot_open(error)) from None
        return data, hashlib.sha256(data).hexdigest()

    def _walk(self, root: str) -> Iterator[str | FoundFile]:
        """The paths of the documents and of links to folders, and a `FoundFile` for a folder that cannot be listed."""
        folders = [root]
        while folders:
            folder = folders.pop()
            try:
                with os.scandir(folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except NotADirectoryError:
                yield folder
                continue
            except OSError as error:
                yield FoundFile(folder, "", _cannot_open(error))
                continue
            for entry in entries:
                if entry.name.startswith(_HIDDEN_PREFIXES) or entry.name in _SKIPPED:
                    continue
                if _is_subfolder(entry):
                    folders.append(entry.path)
                elif _suffix(entry.name) in _SUFFIXES or (entry.is_symlink() and is_folder(Path(entry))):
                    yield entry.path

    def _inspect(self, path: str, roots: list[Path], private: set[tuple[int, int]]) -> FoundFile | None:
        try:
            status = os.lstat(path)
            target = Path(path).resolve(strict=True) if stat.S_ISLNK(status.st_mode) else None
            status = target.stat() if target else status
        except (OSError, RuntimeError) as error:  # the second is a loop of links
            return FoundFile(path, "", _cannot_open(error))
        if _identity(status) in private:
            return None
        if target and not any(_is_visible_in(root, target) for root in roots):
            return FoundFile(path, "", _OUTSIDE)
        if not stat.S_ISREG(status.st_mode):  # a folder inside the base is indexed under its own name
            return None
        if status.st_size > (limit := self._config.max_file_size):
            return FoundFile(path, "", f"It is larger than max_file_size, which is {limit:,} bytes.")
        return FoundFile(path, _stamp(status), why_unsupported(_suffix(path)))


class FileChanged(Exception):
    """The file is no longer the one that the scan found. The next scan will see the change."""


def _is_visible_in(root: Path, path: Path) -> bool:
    if not path.is_relative_to(root):
        return False
    names = path.relative_to(root).parts
    return not any(name.startswith(_HIDDEN_PREFIXES) and not name.startswith(_MOUNT_PREFIX) for name in names)


def _is_subfolder(entry: os.DirEntry[str]) -> bool:
    """Of the links to folders, only those that Kubernetes makes count."""
    if not entry.is_symlink():
        return entry.is_dir()
    with suppress(OSError):
        return Path(entry).readlink() == Path(f"{_MOUNT_PREFIX}data", entry.name) and entry.is_dir()
    return False


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 (a `Path` for each file would double a scan's time)


def _status(path: Path) -> os.stat_result | None:
    with suppress(OSError):
        return path.stat()
    return None


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}.{status.st_size}.{status.st_mtime_ns}.{status.st_ctime_ns}"


def _cannot_open(error: Exception) -> str:
    return f"It cannot be opened: {getattr(error, 'strerror', None) or 'its links form a loop'}."
