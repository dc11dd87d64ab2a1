"""An agent's folder as a package of its own, so that equally named modules of two folders never meet.

`import config` and `from . import config` give the same module there, also when they run long after loading.
"""

from __future__ import annotations

import builtins
import hashlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_folders: dict[str, Path] = {}


def isolate(folder: Path) -> None:
    """From now on, import the folder's modules under a name that is the same in every process."""
    _folders[_package_of(folder)] = folder
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def is_isolated(folder: Path) -> bool:
    return _package_of(folder) in _folders


def full_name(name: str, folder: Path) -> str:
    """What a module's name means in an isolated folder: its own module, an installed one, or one beside the folder."""
    top = name.partition(".")[0]
    if name == "__init__":
        return _package_of(folder)
    if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
        return f"{_package_of(folder)}.{name}"
    for place in (folder, folder.parent):
        if ((place / top).is_dir() or (place / f"{top}.py").is_file()) and not _is_installed(top):
            isolate(place)
            return f"{_package_of(place)}.{name}"
    return name


def _package_of(folder: Path) -> str:
    return f"_agent_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"


def _is_installed(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _import(
    folder: Path,
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    meant = name if level else full_name(name, folder)
    module = builtins.__import__(meant, globals, locals, fromlist or (), level)
    return module if fromlist or meant == name else sys.modules[".".join(meant.split(".")[:2])]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        folder = _folders[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": partial(_import, folder)}
        super().exec_module(module)


class _Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = fullname.partition(".")
        if (folder := _folders.get(package)) is None:
            return None
        if inner:
            spec = PathFinder.find_spec(fullname, path)
        elif (folder / "__init__.py").is_file():
            spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
        else:
            spec = ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(fullname, spec.loader.path)
        return spec


_FINDER = _Finder()
