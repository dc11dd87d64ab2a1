"""Finding the Python objects that a manifest names."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from agentpool.errors import AgentPoolError
from agentpool.manifest.values import suggest

_lock = threading.RLock()
# Each manifest folder's own modules, kept here while another folder's namesakes are in sys.modules.
_shelved: dict[Path, dict[str, ModuleType]] = {}


class ImportFailed(AgentPoolError):
    """An import path leads nowhere, or its module failed while it was imported."""


def import_object(import_path: str, folder: Path) -> Any:
    """The object at `package.module.name` or `package.module:name`, looking in `folder` first.

    Raises:
        ImportFailed: There is no such object, or its module raised.
    """
    module_name, colon, attributes = import_path.partition(":")
    names = attributes.split(".") if colon else []
    with _importing_from(Path(folder).resolve()):
        while (found := _import_module(module_name, import_path)) is None:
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


def _describe(found: object) -> str:
    return str(getattr(found, "__file__", None) or getattr(found, "__name__", type(found).__name__))


def _import_module(name: str, import_path: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        raise ImportFailed(f"cannot import '{import_path}': it raised {type(error).__name__}: {error}") from error


@contextmanager
def _importing_from(folder: Path) -> Generator[None]:
    """Give a folder's modules their plain names, so that they can import each other and the host program's."""
    with _lock:
        own = _shelved.setdefault(folder, {})
        for other in _shelved.keys() - {folder}:
            _shelve(other, in_favour_of=folder)
        sys.modules.update(own)
        own.clear()
        # The folder stays on the path, last, for tools that import a neighbour only when they are called.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(str(folder))


def _shelve(folder: Path, in_favour_of: Path) -> None:
    """Set aside those modules of a folder whose names another folder uses too."""
    rivals = {entry.stem for entry in in_favour_of.glob("*") if entry.suffix == ".py" or entry.is_dir()}
    for top in rivals & sys.modules.keys():
        module = sys.modules[top]
        homes = [*getattr(module, "__path__", ()), getattr(module, "__file__", None)]
        if any(home and Path(home).parent == folder for home in homes):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                _shelved[folder][name] = sys.modules.pop(name)
