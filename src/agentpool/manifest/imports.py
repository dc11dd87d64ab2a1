"""Finding the Python objects that a manifest names."""

from __future__ import annotations

import importlib
import sys
import threading
import traceback
from collections.abc import Collection, Generator, Iterable
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from agentpool.errors import AgentPoolError
from agentpool.manifest.packages import full_name, is_isolated
from agentpool.manifest.source_files import SourceFiles, Stamp, discard_bytecode, file_of
from agentpool.manifest.tree import SourcePosition
from agentpool.manifest.values import suggest

_lock = threading.RLock()
# Each manifest folder's own modules, kept here while another folder's namesakes are in sys.modules.
_shelved: dict[Path, dict[str, ModuleType]] = {}
# Folders that were added to the end of sys.path. They stay, for tools that import a neighbour only when called.
_appended: set[Path] = set()
_sources: dict[Path, SourceFiles] = {}


class ImportFailed(AgentPoolError):
    """An import path leads nowhere, or its module failed while it was imported."""

    def __init__(self, message: str, place: SourcePosition | None = None) -> None:
        super().__init__(message)
        self.place = place
        """The line of the folder's own code that raised."""


def import_object(import_path: str, folder: Path) -> Any:
    """The object at `package.module.name` or `package.module:name`, looking in `folder` first.

    Raises:
        ImportFailed: There is no such object, or its module raised.
    """
    module_name, colon, attributes = import_path.partition(":")
    names = attributes.split(".") if colon else []
    home = Path(folder).resolve()
    with nullcontext() if is_isolated(home) else _importing_from(home), _recording(module_name, home):
        while (found := _import_module(module_name, import_path, home)) is None:
            if colon or "." not in module_name:
                advice = f"put it in {folder} or install it"
                raise ImportFailed(f"cannot import '{import_path}': there is no module '{module_name}'; {advice}")
            module_name, _, name = module_name.rpartition(".")
            names.insert(0, name)
    for name in names:
        if not hasattr(found, name):
            advice = suggest(name, (known for known in dir(found) if not known.startswith("_")))
            raise ImportFailed(f"cannot import '{import_path}': {_describe(found)} has no '{name}'; {advice}")
        found = getattr(found, name)
    return found


def imported_files(folders: Iterable[Path]) -> dict[Path, Stamp]:
    """The user's own Python files that were imported for these folders, or will be when a tool runs."""
    return {path: stamp for sources in _sources_of(folders) for path, stamp in sources.stamps.copy().items()}


def imported_modules(folders: Iterable[Path]) -> set[str]:
    """Their `module_key`s, with those of files that would be imported in place of another module."""
    return set[str]().union(*(sources.modules for sources in _sources_of(folders)))


@contextmanager
def importing_anew(folders: Iterable[Path]) -> Generator[None]:
    """If any of these folders' files has changed, forget all their modules, since those hold each other's objects.

    If the block raises, the old modules come back.
    """
    earlier = {folder: _sources[folder] for folder in folders if folder in _sources}
    if not (changed := [path for sources in earlier.values() for path in sources.changed()]):
        yield
        return
    files = imported_files(earlier)
    forgotten = _forget(files)
    _sources.update({folder: SourceFiles(modules=set(sources.modules)) for folder, sources in earlier.items()})
    for path in changed:
        discard_bytecode(path)
    importlib.invalidate_caches()
    try:
        yield
    except BaseException:
        _forget(tried := imported_files(earlier))
        for path in tried:
            discard_bytecode(path)
        for folder, sources in earlier.items():  # the new files stay known, so that correcting one is noticed
            _sources[folder].stamps.update(sources.stamps)
            _sources[folder].digests.update(sources.digests)
        for table, name, module in forgotten:
            table[name] = module
        raise


def _sources_of(folders: Iterable[Path]) -> list[SourceFiles]:
    return [_sources[folder] for folder in folders if folder in _sources]


def _forget(files: Collection[Path]) -> list[tuple[dict[str, Any], str, ModuleType]]:
    """Take the modules of these files out of every table that holds them. Gives where each one was."""
    found: list[tuple[dict[str, Any], str, ModuleType]] = []
    with _lock:
        for table in (sys.modules, *_shelved.values()):
            leaving = {name: module for name, module in table.copy().items() if file_of(module) in files}
            for name, module in leaving.items():
                found.append((table, name, module))
                package, _, attribute = name.rpartition(".")
                # `from package import module` looks there first.
                if package in table and package not in leaving and vars(table[package]).get(attribute) is module:
                    found.append((vars(table[package]), attribute, module))
        for table, name, _ in found:
            table.pop(name, None)
    return found


@contextmanager
def _recording(name: str, folder: Path) -> Generator[None]:
    sources, before = _sources.setdefault(folder, SourceFiles()), set(sys.modules)
    roots = [folder, folder.parent] if is_isolated(folder) else [folder]
    sources.add_module(name, roots)
    if is_isolated(folder):
        sources.add_module("__init__", [folder])
    try:
        yield
    finally:
        sources.add_loaded({*sys.modules.copy().keys() - before, name, name.rpartition(".")[0]}, roots)


def _describe(found: object) -> str:
    return str(getattr(found, "__file__", None) or getattr(found, "__name__", type(found).__name__))


def _import_module(name: str, import_path: str, folder: Path) -> ModuleType | None:
    name = full_name(name, folder) if is_isolated(folder) else name
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        message = f"cannot import '{import_path}': it raised {type(error).__name__}: {error}"
        raise ImportFailed(message, _last_line_in(folder, error)) from error


def _last_line_in(folder: Path, error: BaseException) -> SourcePosition | None:
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    own = [SourcePosition(file, line or 1) for file, line in lines if Path(file).is_relative_to(folder)]
    return next((place for place in reversed(own) if "site-packages" not in Path(place.file).parts), None)


@contextmanager
def _importing_from(folder: Path) -> Generator[None]:
    """Give a folder's modules their plain names, and hide those of other manifests' folders meanwhile."""
    with _lock:
        before = dict(sys.modules)
        own = _shelved.setdefault(folder, {})
        for other in _shelved.keys() - {folder}:
            # A folder that the host program put on the path stays visible, but for the names that this one uses.
            _shelve(other, _module_names(other if other in _appended else folder))
        sys.modules.update(own)
        own.clear()
        if str(folder) not in sys.path:
            _appended.add(folder)
            sys.path.append(str(folder))
        hidden = [str(other) for other in _appended - {folder} if str(other) in sys.path]
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry not in hidden)]
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(str(folder))
            sys.path.extend(hidden)
            for modules in _shelved.values():
                displaced = [name for name, module in modules.items() if before.get(name) is module]
                free = [name for name in displaced if name.partition(".")[0] not in sys.modules]
                sys.modules.update({name: modules.pop(name) for name in free})


def _module_names(folder: Path) -> set[str]:
    return {entry.stem for entry in folder.glob("*") if entry.suffix == ".py" or entry.is_dir()}


def _shelve(folder: Path, names: set[str]) -> None:
    """Take those of the named modules that came from a folder out of sys.modules, with their submodules."""
    for top in names & sys.modules.keys():
        module = sys.modules[top]
        homes = [*getattr(module, "__path__", ()), getattr(module, "__file__", None)]
        if any(home and Path(home).parent == folder for home in homes):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                _shelved[folder][name] = sys.modules.pop(name)
