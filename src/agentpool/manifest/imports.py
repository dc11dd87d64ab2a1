"""Imports the Python objects that a manifest names, and tracks their source files for reloads.

An agent's folder can be isolated as a package of its own, so that modules with the same name in two folders do not
collide. There, `import config` and `from . import config` give the same module, even long after loading.
"""

from __future__ import annotations

import ast
import builtins
import hashlib
import importlib
import importlib.util
import os
import re
import symtable
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from agentpool.errors import AgentPoolError
from agentpool.manifest.document import SourcePosition
from agentpool.manifest.values import suggest

Stamp = tuple[int, int, int] | None
"""A file's modification time, size and inode. None for a missing file."""
SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_OWN_PACKAGES = ("agentpool", "agentpool_server", "__main__")
# Source, compiled and extension files, and editors' copies of them.
_MODULE_FILE = re.compile(r"[.#]?([^.]+)\.(?:.*\.)?(?:py[cdiow]?|so)\b.*", re.IGNORECASE)
# Code with which a module can have names that its source does not show.
_DYNAMIC_NAMES = re.compile(rb"import[\s\\]*\*|__getattr__|__path__|sys\.modules|\b(globals|locals|vars|exec)\(")

# Isolated agent folders, by the name of their generated package.
_isolated_folders: dict[str, Path] = {}
_lock = threading.RLock()
# Each manifest folder's modules, parked here while another folder's modules of the same names are in sys.modules.
_parked: dict[Path, dict[str, ModuleType]] = {}
# Folders appended to sys.path. They stay there, for tools that import a sibling module only when called.
_appended: set[Path] = set()
# The folder of the latest import. Its modules are not parked, and on sys.path it precedes the other appended folders.
_latest_folder: Path | None = None
_sources: dict[Path, SourceFiles] = {}


class ImportFailed(AgentPoolError):
    """An import path names no object, or its module raised during import."""

    def __init__(self, message: str, position: SourcePosition | None = None) -> None:
        super().__init__(message)
        self.position = position
        """The line of the user's code that raised."""


def import_object(import_path: str, folder: Path) -> Any:
    """The object at `package.module.name` or `package.module:name`, looking in `folder` first.

    Raises:
        ImportFailed: There is no such object, or its module raised.
    """
    found, names = _already_imported(import_path, Path(folder).resolve()) or _import_innermost(import_path, folder)
    for name in names:
        if not hasattr(found, name):
            raise ImportFailed(_no_such_name(import_path, _describe_object(found), name, dir(found)))
        found = getattr(found, name)
    return found


def _already_imported(import_path: str, folder: Path) -> tuple[ModuleType, list[str]] | None:
    """The module and the names after it, if it is a file that is loaded, and the latest import was from `folder`.

    Most tools share a module, and each import would have to copy `sys.modules` several times.
    """
    name, _, attributes = import_path.partition(":" if ":" in import_path else ".")
    with _lock:  # another thread may be halfway through the import
        if folder != _latest_folder or _is_isolated(folder) or not attributes:
            return None
        module, file = sys.modules.get(name), folder / f"{name}.py"
        is_loaded = module_file(module) == file and file in _sources[folder].stamps
        return (module, attributes.split(".")) if module and is_loaded else None


def _import_innermost(import_path: str, folder: Path) -> tuple[ModuleType, list[str]]:
    """Import the last module in an import path. Returns it, and the names after it."""
    module_name, colon, attributes = import_path.partition(":")
    names = attributes.split(".") if colon else []
    resolved = Path(folder).resolve()
    with (
        nullcontext() if _is_isolated(resolved) else _importing_from(resolved),
        _recording_sources(module_name, resolved),
    ):
        while (found := _import_module(module_name, import_path, resolved)) is None:
            if colon or "." not in module_name:
                advice = f"put it in {folder} or install it"
                raise ImportFailed(f"cannot import '{import_path}': there is no module '{module_name}'; {advice}")
            module_name, _, name = module_name.rpartition(".")
            names.insert(0, name)
    return found, names


def import_mistake(import_path: str, top: ModuleSpec) -> str | None:
    """Why `import_object` would fail, as far as the source shows. No code runs. `top` is the top-level module."""
    spec, (name, *_) = _innermost_module(import_path, top)
    if not name or _find_submodule(spec, name):
        return None
    if spec.origin is None:  # a folder without an `__init__.py`
        return f"cannot import '{import_path}': there is no module '{name}' in the folder '{spec.name}'"
    if not isinstance(spec.loader, SourceFileLoader):
        return None
    try:
        source = Path(spec.origin).read_bytes()
        symbols = symtable.symtable(importlib.util.decode_source(source), spec.origin, "exec").get_symbols()
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        return f"cannot import '{import_path}': it raised {type(error).__name__}: {error}"
    defined = sorted(symbol.get_name() for symbol in symbols if symbol.is_local() or symbol.is_declared_global())
    if name in defined or _DYNAMIC_NAMES.search(source):
        return None
    return _no_such_name(import_path, spec.origin, name, defined)


def parameter_names(import_path: str, top: ModuleSpec) -> list[str] | None:
    """The names of the arguments that a function takes as a tool, or None if its source leaves a doubt."""
    spec, names = _innermost_module(import_path, top)
    try:
        module = ast.parse(Path(spec.origin or "").read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    found = [node for node in module.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    function = next((each for each in reversed(found) if [each.name] == names), None)
    if not function or function.decorator_list or function.args.kwarg or "alias" in ast.unparse(function.args):
        return None
    given = (*function.args.posonlyargs, *function.args.args, function.args.vararg, *function.args.kwonlyargs)
    types = {each.arg: ast.unparse(each.annotation) if each.annotation else "" for each in given if each}
    types = {name: text for name, text in types.items() if "RunContext" not in text}
    # A function's only parameter may be a model, whose fields are then the arguments.
    may_be_model = len(types) == 1 and any(re.search("[A-Z]", text) for text in types.values())
    return None if may_be_model else list(types)


def _innermost_module(import_path: str, top: ModuleSpec) -> tuple[ModuleSpec, list[str]]:
    """The last module in an import path, and the names after it. If there are none, the one name is empty."""
    module_name, _, attributes = import_path.partition(":")
    spec, names = top, module_name.split(".")[1:]
    while names and (inner := _find_submodule(spec, names[0])):
        spec, names = inner, names[1:]
    return spec, [*names, *filter(None, attributes.split("."))] or [""]


def _find_submodule(package: ModuleSpec, name: str) -> ModuleSpec | None:
    return PathFinder.find_spec(name, list(package.submodule_search_locations or ()))


def _no_such_name(import_path: str, owner: str, name: str, known: Iterable[str]) -> str:
    advice = suggest(name, (other for other in known if not other.startswith("_")))
    return f"cannot import '{import_path}': {owner} has no '{name}'; {advice}"


def imported_files(folders: Iterable[Path]) -> dict[Path, Stamp]:
    """The user's Python files that were imported for these folders, or will be when a tool runs."""
    return {path: stamp for sources in _recorded_sources(folders) for path, stamp in sources.stamps.copy().items()}


def imported_modules(folders: Iterable[Path]) -> set[str]:
    """The `module_key` of each such file, and of each file that would shadow a module if it were created."""
    return set[str]().union(*(sources.modules for sources in _recorded_sources(folders)))


@contextmanager
def reloading_changed_modules(folders: Iterable[Path]) -> Generator[None]:
    """If any of these folders' files has changed, unload all their modules, which hold each other's objects.

    If the block raises, the old modules are restored.
    """
    earlier = {folder: _sources[folder] for folder in folders if folder in _sources}
    if not (changed := [path for sources in earlier.values() for path in sources.changed()]):
        yield
        return
    files = imported_files(earlier)
    unloaded = _unload_modules(files)
    _sources.update({folder: SourceFiles(modules=set(sources.modules)) for folder, sources in earlier.items()})
    for path in changed:
        discard_bytecode(path)
    importlib.invalidate_caches()
    try:
        yield
    except BaseException:
        _unload_modules(tried := imported_files(earlier))
        for path in tried:
            discard_bytecode(path)
        for folder, sources in earlier.items():  # keep tracking the new files, so that a fix is noticed
            _sources[folder].stamps.update(sources.stamps)
            _sources[folder].digests.update(sources.digests)
        for table, name, module in unloaded:
            table[name] = module
        raise


def _is_isolated(folder: Path) -> bool:
    return _package_of(folder) in _isolated_folders


def isolate(folder: Path) -> None:
    """From now on, import the folder's modules in a generated package whose name is the same in every process."""
    _isolated_folders[_package_of(folder)] = folder
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _qualified_name(name: str, folder: Path) -> str:
    """Resolve a module name in an isolated folder: its own module, then an installed one, then a sibling."""
    top = name.partition(".")[0]
    if name == "__init__":
        return _package_of(folder)
    if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
        return f"{_package_of(folder)}.{name}"
    for root in (folder, folder.parent):
        if ((root / top).is_dir() or (root / f"{top}.py").is_file()) and not _is_installed(top):
            isolate(root)
            return f"{_package_of(root)}.{name}"
    return name


def _package_of(folder: Path) -> str:
    return f"_agent_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"


def _is_installed(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _isolated_import(
    folder: Path,
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """The `__import__` of modules in an isolated folder."""
    qualified = name if level else _qualified_name(name, folder)
    module = builtins.__import__(qualified, globals, locals, fromlist or (), level)
    return module if fromlist or qualified == name else sys.modules[".".join(qualified.split(".")[:2])]


class _IsolatedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        folder = _isolated_folders[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": partial(_isolated_import, folder)}
        super().exec_module(module)


class _IsolatedFinder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = fullname.partition(".")
        if (folder := _isolated_folders.get(package)) is None:
            return None
        if inner:
            spec = PathFinder.find_spec(fullname, path)
        elif (folder / "__init__.py").is_file():
            spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
        else:
            spec = ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _IsolatedLoader(fullname, spec.loader.path)
        return spec


_FINDER = _IsolatedFinder()


@dataclass(slots=True)
class SourceFiles:
    """The source files imported for one folder. Import statements are parsed, so late imports count too."""

    stamps: dict[Path, Stamp] = field(default_factory=dict[Path, Stamp])
    """The stamp of each file before it was imported, by real path."""
    digests: dict[Path, bytes | None] = field(default_factory=dict[Path, bytes | None])
    """A hash of each file's content, so that a file that was only touched does not count as changed."""
    modules: set[str] = field(default_factory=set[str])
    """The `module_key` of each file, including files that would be imported if they existed."""

    def add_module(self, name: str, roots: Sequence[Path]) -> None:
        """Add the files that a dotted name can refer to under these folders, and everything they import."""
        self._add(list(_candidate_files(name, roots)), roots)

    def add_loaded(self, names: Iterable[str], roots: Sequence[Path]) -> None:
        """Add the files of these loaded modules, except those of installed libraries."""
        for name in names:
            file = module_file(sys.modules.get(name))
            if file and file.suffix == ".py" and file not in self.stamps and _is_user_module(name, file):
                depth = name.count(".") + (file.name == "__init__.py")
                self._add([file], [*roots, *file.parents[depth : depth + 1]])

    def changed(self) -> list[Path]:
        return [path for path, digest in self.digests.copy().items() if _content_hash(path) != digest]

    def _add(self, pending: list[Path], roots: Sequence[Path]) -> None:
        while pending:
            path = pending.pop()
            real = Path(os.path.realpath(path))
            self.modules.update(filter(None, map(module_key, (path, real))))
            if real not in self.stamps and (stamp := file_stamp(real)):
                self.stamps[real], self.digests[real] = stamp, _content_hash(real)
                pending += _imported_by(path, roots)


def program_sources(config: object, folder: Path) -> SourceFiles:
    """The scripts that an entry's `command` and `args` name, with the Python modules that those import."""
    sources = SourceFiles()
    folder /= getattr(config, "cwd", None) or ""
    for word in (getattr(config, "command", None) or "", *getattr(config, "args", ())):
        if word.endswith(SCRIPT_SUFFIXES) and (stamp := file_stamp(folder / word)):
            script = Path(os.path.realpath(folder / word))
            if script.suffix == ".py":
                sources.add_module(script.stem, [script.parent])
            sources.stamps[script], sources.digests[script] = stamp, _content_hash(script)
    return sources


def file_stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def module_key(path: Path) -> str | None:
    """A key shared by all files that can define the same module. None if the file is not a Python module."""
    if not (match := _MODULE_FILE.fullmatch(path.name)):
        return None
    folder = path.parent.parent if path.parent.name.lower() == "__pycache__" else path.parent
    return str(folder if match[1] == "__init__" else folder / match[1]).lower()  # some file systems ignore case


def module_file(module: object) -> Path | None:
    """A module's file, found without attribute access, which would load a lazy module."""
    with suppress(AttributeError):
        if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
            return _real_path(file)
    return None


def discard_bytecode(path: Path) -> None:
    """Delete a file's cached bytecode. Python would reuse it after an edit that keeps the second and the size."""
    with suppress(OSError, NotImplementedError):
        Path(importlib.util.cache_from_source(str(path))).unlink()


def _content_hash(path: Path) -> bytes | None:
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return None


@cache
def _real_path(file: str) -> Path:
    return Path(os.path.realpath(file))


def _is_user_module(name: str, file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & {*file.parts} or file.is_relative_to(_standard_library())
    return not installed and name.partition(".")[0] not in _OWN_PACKAGES


@cache
def _standard_library() -> Path:
    return _real_path(sysconfig.get_path("stdlib"))


def _candidate_files(name: str, roots: Iterable[Path]) -> Iterator[Path]:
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
    except (OSError, SyntaxError, ValueError, RecursionError):  # the import itself reports the error
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            for alias in node.names:
                yield from _candidate_files(
                    f"{package}.{alias.name}", path.parents[level - 1 : level] if level else roots
                )


def _recorded_sources(folders: Iterable[Path]) -> list[SourceFiles]:
    return [_sources[folder] for folder in folders if folder in _sources]


def _unload_modules(files: Collection[Path]) -> list[tuple[dict[str, Any], str, ModuleType]]:
    """Remove these files' modules from every table that holds them. Returns each table, name and module."""
    found: list[tuple[dict[str, Any], str, ModuleType]] = []
    with _lock:
        for table in (sys.modules, *_parked.values()):
            leaving = {name: module for name, module in table.copy().items() if module_file(module) in files}
            for name, module in leaving.items():
                found.append((table, name, module))
                package, _, attribute = name.rpartition(".")
                # `from package import module` looks at the package's attribute first.
                if package in table and package not in leaving and vars(table[package]).get(attribute) is module:
                    found.append((vars(table[package]), attribute, module))
        for table, name, _ in found:
            table.pop(name, None)
    return found


@contextmanager
def _recording_sources(name: str, folder: Path) -> Generator[None]:
    """Record the source files of the modules that the block imports."""
    sources, before = _sources.setdefault(folder, SourceFiles()), set(sys.modules)
    roots = [folder, folder.parent] if _is_isolated(folder) else [folder]
    sources.add_module(name, roots)
    if _is_isolated(folder):
        sources.add_module("__init__", [folder])
    try:
        yield
    finally:
        sources.add_loaded({*sys.modules.copy().keys() - before, name, name.rpartition(".")[0]}, roots)


def _describe_object(found: object) -> str:
    return str(getattr(found, "__file__", None) or getattr(found, "__name__", type(found).__name__))


def _import_module(name: str, import_path: str, folder: Path) -> ModuleType | None:
    name = _qualified_name(name, folder) if _is_isolated(folder) else name
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        message = f"cannot import '{import_path}': it raised {type(error).__name__}: {error}"
        raise ImportFailed(message, _last_user_line(folder, error)) from error


def _last_user_line(folder: Path, error: BaseException) -> SourcePosition | None:
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    own = [SourcePosition(file, line or 1) for file, line in lines if Path(file).is_relative_to(folder)]
    return next((position for position in reversed(own) if "site-packages" not in Path(position.file).parts), None)


@contextmanager
def _importing_from(folder: Path) -> Generator[None]:
    """Put a folder first on `sys.path`, and hide the modules of other manifests' folders during the block."""
    global _latest_folder
    with _lock:
        before = dict(sys.modules)
        own = _parked.setdefault(folder, {})
        for other in _parked.keys() - {folder}:
            # A folder that the host program put on the path stays visible, except for names that `folder` also has.
            listed = other if other in _appended else folder
            _park_modules(other, _module_names(listed, file_stamp(listed)))
        sys.modules.update(own)
        own.clear()
        if str(folder) not in sys.path:
            _appended.add(folder)
            sys.path.append(str(folder))
        others = {str(other) for other in _appended - {folder}}
        hidden = [entry for entry in sys.path if entry in others]
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry not in others)]
        importlib.invalidate_caches()
        try:
            yield
        finally:
            _latest_folder = folder
            sys.path.remove(str(folder))
            sys.path.extend(hidden)
            for modules in _parked.values():
                displaced = [name for name, module in modules.items() if before.get(name) is module]
                free = [name for name in displaced if name.partition(".")[0] not in sys.modules]
                sys.modules.update({name: modules.pop(name) for name in free})


@cache
def _module_names(folder: Path, stamp: Stamp) -> set[str]:
    """Cached until the folder's `stamp` changes, since every import consults every earlier manifest's folder."""
    return {entry.stem for entry in folder.glob("*") if entry.suffix == ".py" or entry.is_dir()}


def _park_modules(folder: Path, names: set[str]) -> None:
    """Move a folder's modules with these names, and their submodules, from `sys.modules` to `_parked`."""
    for top in [name for name in names if name in sys.modules]:
        module = sys.modules[top]
        locations = [*getattr(module, "__path__", ()), getattr(module, "__file__", None)]
        if any(location and Path(location).parent == folder for location in locations):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                _parked[folder][name] = sys.modules.pop(name)
