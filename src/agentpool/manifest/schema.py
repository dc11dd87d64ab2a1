"""The manifest's JSON Schema for editors: the models' schema, extended with the dialect's spellings."""

from __future__ import annotations

import re
from typing import Any, cast

from agentpool.manifest.dialect import (
    ANCHOR_PREFIXES,
    HTTP_TYPES,
    KEY_ALIASES,
    NOTE_KEYS,
    ONE_OR_MORE,
    PROVIDER_TYPES,
    SHORTHANDS,
    WORKER_TYPES,
    WRAPPER_KEYS,
)
from agentpool.manifest.models import ProviderModelConfig
from agentpool.manifest.responses import ResponseConfig
from agentpool.manifest.root import Manifest
from agentpool.manifest.tools import StdioMcpServerConfig

Schema = dict[str, Any]


def manifest_schema() -> Schema:
    """A JSON Schema for manifests as users write them, shorthands included."""
    schema = _loosen(Manifest.model_json_schema())
    definitions: dict[str, Schema] = schema["$defs"]
    for model, keys in ONE_OR_MORE.items():
        properties = definitions[model.__name__]["properties"]
        properties |= {key: _any_of(properties[key], properties[key]["items"]) for key in keys}
    _add_alternative_spellings(schema["properties"], definitions)
    _add_mcp_json_spellings(schema["properties"], definitions)
    for model in (*SHORTHANDS, ProviderModelConfig, ResponseConfig, StdioMcpServerConfig):
        definitions[model.__name__] = _any_of(definitions[model.__name__], {"type": "string"})
    schema["patternProperties"] = {f"^{re.escape(prefix)}".replace(r"\-", "-"): {} for prefix in ANCHOR_PREFIXES}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _add_alternative_spellings(root: Schema, definitions: dict[str, Schema]) -> None:
    def properties(name: str) -> Schema:
        return definitions[name]["properties"]

    def listing(items: Schema, description: str) -> Schema:
        return {"type": "array", "items": items, "description": description}

    text = {"type": "string"}
    root["INHERIT"] = _any_of(listing(text, "Manifests that this one extends."), text)
    root["graph"] = {"$ref": "#/$defs/GraphConfig", "description": "One graph; `graphs` takes several."}
    root["skills"] = _any_of(root["skills"], listing(text, "Its paths."))
    for node in definitions.values():
        if handlers := node["properties"].get("event_handlers"):
            handlers["items"] = _any_of(handlers["items"], {"type": "object"})
    agent = properties("AgentConfig")
    functions = listing({"$ref": "#/$defs/FunctionToolConfig"}, "Several functions.")
    agent["tools"]["items"]["anyOf"].append(
        {"type": "object", "properties": {"type": {"const": "import_tools"}, "tools": functions}, "required": ["tools"]}
    )
    agent["toolsets"] = agent["tools"] | {"description": "Added to `tools`."}
    agent["system_prompts"] = agent["system_prompt"] | {"description": "Added to `system_prompt`."}
    acp = properties("AcpAgentConfig")
    acp["env_vars"] = acp["env"] | {"description": "Added to `env`."}
    for name in ("AcpAgentConfig", "A2aAgentConfig", "AguiAgentConfig", "PythonAgentConfig"):
        definitions[name]["required"] = ["type", *definitions[name].get("required", ())]
    agent["inherits"] = text | {"description": "An agent whose keys this one has, unless it sets them itself."}
    definitions["AgentConfig"]["if"] = {"not": {"required": ["inherits"]}}
    definitions["AgentConfig"]["then"] = {"required": definitions["AgentConfig"].pop("required")}
    properties("ProviderModelConfig")["type"] = {"enum": ["provider", *PROVIDER_TYPES], "description": "The provider."}
    properties("WorkerConfig")["type"] = {"enum": list(WORKER_TYPES), "description": "The kind of worker."}
    properties("ResponseFieldConfig")["constraints"] = {"type": "object", "description": "The field's limits."}
    properties("StorageConfig")["providers"] = listing({"type": "object"}, "One provider, of type sql or memory.")


def _add_mcp_json_spellings(root: Schema, definitions: dict[str, Schema]) -> None:
    for properties in (root, *(definition["properties"] for definition in definitions.values())):
        if servers := properties.get("mcp_servers"):
            by_name = {"type": "object", "additionalProperties": servers["items"]}
            files = [{"type": "object", "properties": {key: by_name}, "required": [key]} for key in WRAPPER_KEYS]
            properties["mcp_servers"] = _any_of(servers, {"anyOf": [by_name, *files]})
    stdio, http = definitions["StdioMcpServerConfig"], definitions["HttpMcpServerConfig"]
    http["properties"]["type"] = _any_of(http["properties"]["type"], {"enum": list(HTTP_TYPES)})
    http["if"] = {"not": {"anyOf": [{"required": [alias]} for alias, key in KEY_ALIASES.items() if key == "url"]}}
    http["then"] = {"required": http.pop("required")}
    stdio["properties"]["envFile"] = {"type": "string", "description": "A file of variables that join `env`."}
    for properties in (stdio["properties"], http["properties"]):
        properties |= {alias: properties[key] for alias, key in KEY_ALIASES.items() if key in properties}
        properties |= {key: {"description": "A note for editors."} for key in NOTE_KEYS}
        properties["disabled"] = {"type": "boolean", "description": "The opposite of `enabled`."}


def _any_of(schema: Schema, other: Schema) -> Schema:
    return {"anyOf": [schema, other]} | {key: schema[key] for key in ("description",) if key in schema}


def _loosen(node: Any) -> Any:
    """Make `type` optional, accept `${VARIABLE}` for any scalar, and accept numbers where text is expected."""
    if isinstance(node, list):
        return [_loosen(element) for element in cast("list[Any]", node)]
    if not isinstance(node, dict):
        return node
    schema = {
        "anyOf" if key == "oneOf" else key: _loosen(value)
        for key, value in cast(Schema, node).items()
        if key != "discriminator"
    }
    if schema == {"type": "string"}:
        return {"type": ["string", "number", "boolean"]}
    if schema.get("type") in ("integer", "number", "boolean") or "enum" in schema or "minimum" in schema:
        return _any_of(schema, {"type": "string", "pattern": r"\$\{"})
    return schema
