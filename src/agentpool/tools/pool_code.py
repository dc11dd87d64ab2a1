"""The files that make up the pool's program, which only an admin's tools may see."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from agentpool.manifest import Manifest
from agentpool.manifest.discovery import ENTRIES
from agentpool.manifest.imports import imported_files, imported_modules
from agentpool.manifest.prompts_file import PROMPTS_FILE
from agentpool.manifest.source_files import SCRIPT_SUFFIXES, SourceFiles, Stamp, module_key, program_sources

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
