"""The files that make up the pool's program, which only an admin's tools may see."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

from agentpool.manifest import Manifest
from agentpool.manifest.discovery import ENTRIES
from agentpool.manifest.imports import imported_modules
from agentpool.manifest.prompts_file import PROMPTS_FILE
from agentpool.manifest.source_files import SourceFiles, module_key

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_HOME_FILES = (*ENTRIES, PROMPTS_FILE)
_HOME_MODULES = ("config", "schemas", "api")


class PoolCode:
    """Modules that the manifest imports, in any form, and the scripts that it starts."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def __contains__(self, path: Path) -> bool:
        """For a real path, which need not exist."""
        if self._defines_an_agent(path) or (path.suffix.lower() in _SCRIPTS and str(path).lower() in self._scripts):
            return True
        return (key := module_key(path)) is not None and key in self._modules

    def _defines_an_agent(self, path: Path) -> bool:
        """In a folder of agents, a reload would also load those of a new subfolder."""
        manifest, name = self._manifest, path.name.lower()
        if name == PROMPTS_FILE and path.parent == manifest.folder:
            return True
        in_subfolder = bool(manifest.homes) and path.parent.parent == manifest.folder
        return in_subfolder and name in (*_HOME_FILES, "agent.py", "__init__.py")

    @cached_property
    def _script_paths(self) -> list[Path]:
        manifest = self._manifest
        servers = [server for name in manifest.agents for server in manifest.mcp_servers_of(name).values()]
        programs = [*servers, *manifest.mcp_servers, *manifest.catalogue.mcp_servers, *manifest.agents.values()]
        words = [word for each in programs for word in (getattr(each, "command", None), *getattr(each, "args", ()))]
        folders = [manifest.folder, *(home.folder for home in manifest.homes.values())]
        scripts = [word for word in words if word and word.endswith(_SCRIPTS) and "\0" not in word]
        return [Path(os.path.realpath(folder / script)) for script in scripts for folder in folders]

    @cached_property
    def _scripts(self) -> set[str]:
        return {str(path).lower() for path in self._script_paths}

    @cached_property
    def _modules(self) -> set[str]:
        others = SourceFiles()
        for script in self._script_paths:
            if script.suffix == ".py":
                others.add_module(script.stem, [script.parent])
        homes = [home.folder for home in self._manifest.homes.values()]
        in_homes = {str(home / name).lower() for home in homes for name in _HOME_MODULES}
        return imported_modules([self._manifest.folder, *homes]) | others.modules | in_homes
