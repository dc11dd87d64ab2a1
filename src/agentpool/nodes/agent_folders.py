"""What an agent's own folder adds to it: its `prompts.json`, `config.py` and `schemas.py`."""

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
from agentpool.nodes.contract import NodeContract


@dataclass(frozen=True, slots=True)
class AgentFolder:
    prompts: Mapping[str, str] = field(default_factory=dict[str, str])
    config: ModuleType | None = None
    contract: NodeContract = field(default_factory=NodeContract)


def load_agent_folder(manifest: Manifest, name: str) -> AgentFolder:
    """An agent without a folder of its own has none. Raises `ManifestError`."""
    if name not in manifest.homes:
        return AgentFolder()
    schemas = import_from_agent_folder(manifest, name, "schemas")
    contract = NodeContract(_model(schemas, "Request"), _model(schemas, "Response")) if schemas else NodeContract()
    if schemas and contract == NodeContract():
        raise mistake_in(schemas, "this defines no schema; name a pydantic model Request or Response")
    return AgentFolder(manifest.homes[name].prompts, import_from_agent_folder(manifest, name, "config"), contract)


def import_from_agent_folder(manifest: Manifest, name: str, module: str) -> ModuleType | None:
    """A module of an agent's own folder, if that has it. Raises `ManifestError`."""
    folder = manifest.homes[name].folder
    isolate(folder)
    return import_for(manifest, name, module) if (folder / f"{module}.py").is_file() else None


def import_for(manifest: Manifest, name: str, import_path: str) -> Any:
    """Import an agent's code. Raises `ManifestError`, at the line of that code that failed if there is one."""
    try:
        return import_object(import_path, manifest.folder_of(name))
    except ImportFailed as error:
        raise ManifestError([manifest.problem(("agents", name, "import_path"), str(error), error.place)]) from error


def mistake_in(module: ModuleType, message: str) -> ManifestError:
    return ManifestError([SourcePosition(str(module.__file__)).problem(message)])


def _model(schemas: ModuleType, role: str) -> type[BaseModel] | None:
    """The model with this name, or else the one whose name ends with it."""
    found = {
        name: value
        for name, value in vars(schemas).items()
        if name.endswith(role) and isinstance(value, type) and issubclass(value, BaseModel)
    }
    if role not in found and hasattr(schemas, role):
        raise mistake_in(schemas, f"{role} must be a pydantic model")
    if role not in found and len(found) > 1:
        raise mistake_in(schemas, f"{' and '.join(found)} could each be the {role.lower()}; name one of them {role}")
    if model := found.get(role) or next(iter(found.values()), None):
        try:
            model.model_json_schema()
        except PydanticUserError as error:
            raise mistake_in(schemas, f"{model.__name__} has no JSON Schema: {error.message}") from error
    return model
