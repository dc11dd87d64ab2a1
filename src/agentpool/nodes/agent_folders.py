"""Loads the `prompts.json`, `config.py` and `schemas.py` in an agent's own folder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from pydantic import BaseModel, PydanticUserError

from agentpool.errors import ManifestError
from agentpool.manifest import ImportFailed, Manifest, import_object
from agentpool.manifest.document import SourcePosition
from agentpool.manifest.imports import isolate
from agentpool.nodes.settings import NodeContract


@dataclass(frozen=True, slots=True)
class AgentFolder:
    """What an agent's folder defines."""

    prompts: Mapping[str, str] = field(default_factory=dict[str, str])
    config: ModuleType | None = None
    contract: NodeContract = field(default_factory=NodeContract)


def load_agent_folder(manifest: Manifest, name: str) -> AgentFolder:
    """The result is empty for an agent without a folder. Raises `ManifestError`."""
    if name not in manifest.discovered_agents:
        return AgentFolder()
    schemas = import_from_agent_folder(manifest, name, "schemas")
    contract = (
        NodeContract(_find_model(schemas, "Request"), _find_model(schemas, "Response")) if schemas else NodeContract()
    )
    if schemas and contract == NodeContract():
        raise _module_error(schemas, "this defines no schema; name a pydantic model Request or Response")
    return AgentFolder(
        manifest.discovered_agents[name].prompts, import_from_agent_folder(manifest, name, "config"), contract
    )


def import_from_agent_folder(manifest: Manifest, name: str, module: str) -> ModuleType | None:
    """Import a module of an agent's folder, or return None if it has none of that name. Raises `ManifestError`."""
    folder = manifest.discovered_agents[name].folder
    isolate(folder)
    return import_agent_code(manifest, name, module) if (folder / f"{module}.py").is_file() else None


def import_agent_code(manifest: Manifest, name: str, import_path: str) -> Any:
    """Import an agent's code. Raises `ManifestError`, at the line of that code that failed if there is one."""
    try:
        return import_object(import_path, manifest.folder_of(name))
    except ImportFailed as error:
        problem = manifest.problem(("agents", name, "import_path"), str(error), error.position)
        raise ManifestError([problem]) from error


def _module_error(module: ModuleType, message: str) -> ManifestError:
    """The error for a problem with a user's module as a whole."""
    return ManifestError([SourcePosition(str(module.__file__)).problem(message)])


def _find_model(schemas: ModuleType, role: str) -> type[BaseModel] | None:
    """The model that is named `role`, or else the only one whose name ends with `role`."""
    models = {
        name: value
        for name, value in vars(schemas).items()
        if name.endswith(role) and isinstance(value, type) and issubclass(value, BaseModel)
    }
    if role not in models and hasattr(schemas, role):
        raise _module_error(schemas, f"{role} must be a pydantic model")
    if role not in models and len(models) > 1:
        raise _module_error(
            schemas, f"{' and '.join(models)} could each be the {role.lower()}; name one of them {role}"
        )
    if model := models.get(role) or next(iter(models.values()), None):
        try:
            model.model_json_schema()
        except PydanticUserError as error:
            raise _module_error(schemas, f"{model.__name__} has no JSON Schema: {error.message}") from error
    return model
