"""Turns a folder of agents into a manifest: each subfolder that defines an agent becomes an entry of `agents`."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from pathlib import Path

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.manifest.document import DocumentItem, DocumentReader, SourcePosition
from agentpool.manifest.prompts import PROMPTS_FILE, VERSIONS_KEY, read_prompts_file, with_versions
from agentpool.manifest.root import ENTRIES, SYSTEM_PROMPT, DiscoveredAgent
from agentpool.manifest.variables import escape_variables

_AGENT_MODULES = ("agent.py", "__init__.py")


def discover_agents(
    folder: Path, shared: DocumentItem, reader: DocumentReader, problems: list[ManifestProblem]
) -> tuple[DocumentItem, dict[str, DiscoveredAgent]]:
    """Add every subfolder's agent to the shared manifest. Returns the document and the agents by name."""
    agents, discovered = dict(shared.get("agents").entries), dict[str, DiscoveredAgent]()
    for subfolder in _agent_subfolders(folder):
        try:
            prompts, versions = _read_prompts(subfolder / PROMPTS_FILE)
            entry = _resolve_version_prompts(
                with_versions(_read_entry(subfolder, prompts, reader), versions, problems), subfolder, prompts
            )
            for module in sorted(subfolder.glob("*.py")):
                _check_python_syntax(module)
        except ManifestError as error:
            problems += error.problems
            entry, prompts = DocumentItem(None, SourcePosition(str(subfolder)), reported=True), {}
        if subfolder.name in agents:
            problems.append(
                agents[subfolder.name].start.problem(f"the folder {subfolder} has this name too; rename one")
            )
        agents[subfolder.name], discovered[subfolder.name] = entry, DiscoveredAgent(subfolder.resolve(), prompts)
    if not discovered:
        advice = "give each agent a subfolder with an agent.yml, an agent.py or an __init__.py"
        raise ManifestError([*problems, SourcePosition(str(folder)).problem(f"this folder holds no agents; {advice}")])
    return shared.with_entries({"agents": shared.get("agents").with_value(agents)}), discovered


def _agent_subfolders(folder: Path) -> list[Path]:
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))
        return [path for path in visible if _first_file(path, *ENTRIES, *_AGENT_MODULES)]
    except OSError as error:
        raise SourcePosition(str(error.filename or folder)).error(f"cannot read this: {error.strerror}") from None


def _first_file(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read_entry(subfolder: Path, prompts: Mapping[str, str], reader: DocumentReader) -> DocumentItem:
    file, module = _first_file(subfolder, *ENTRIES), _first_file(subfolder, *_AGENT_MODULES)
    entry = reader.read_file(file, SourcePosition(str(file))) if file else DocumentItem({}, SourcePosition(str(module)))
    if entry.value is None:
        entry = entry.with_value({})
    if module and not entry.entries.keys() & {"model", "inherits"}:
        entry = entry.with_default("type", "python")
    kind = entry.get("type").text
    if module and kind == "python" and entry.get("import_path").value is None:
        return entry.with_entries({"import_path": DocumentItem(f"{module.stem}:agent", SourcePosition(str(module)))})
    if not entry.is_map or kind not in (None, "native"):
        return entry
    parts = [_resolve_prompt(part, subfolder, prompts) for part in entry.get("system_prompt").as_list().elements]
    if not parts and SYSTEM_PROMPT in prompts:
        parts = [escape_variables(entry.with_value(prompts[SYSTEM_PROMPT]))]
    return entry.with_entries({"system_prompt": entry.get("system_prompt").with_value(parts)}) if parts else entry


def _resolve_version_prompts(entry: DocumentItem, subfolder: Path, prompts: Mapping[str, str]) -> DocumentItem:
    """Resolve the prompt parts of an agent's versions against the agent's own folder."""
    config = entry.get(VERSIONS_KEY)
    for name, version in config.get("versions").entries.items():
        if "system_prompt" in version.entries:
            parts = version.get("system_prompt").as_list()
            parts = parts.with_value([_resolve_prompt(part, subfolder, prompts) for part in parts.elements])
            versions = config.get("versions").with_entries({name: version.with_entries({"system_prompt": parts})})
            config = config.with_entries({"versions": versions})
            entry = entry.with_entries({VERSIONS_KEY: config})
    return entry


def _resolve_prompt(part: DocumentItem, subfolder: Path, prompts: Mapping[str, str]) -> DocumentItem:
    """Resolve one part of a system prompt against the prompts and files of the agent's folder."""
    if (name := part.get("reference").text) and name in prompts:
        return escape_variables(part.with_value(prompts[name]))
    if (path := part.get("path")).text and not path.text.startswith("${"):
        return part.with_entries({"path": path.with_value(str(subfolder.resolve() / path.text))})
    return part


def _read_prompts(path: Path) -> tuple[dict[str, str], DocumentItem]:
    """The named texts and the prompt versions in a `prompts.json`."""
    prompts = read_prompts_file(path)
    texts = prompts.without(VERSIONS_KEY)
    wrong = [text for text in texts.children() if not isinstance(text.value, str)] if prompts.is_map else [prompts]
    if wrong:
        raise wrong[0].position.error('this must map names to texts, as in {"system": "Be brief."}')
    return texts.to_python(), prompts.get(VERSIONS_KEY)


def _check_python_syntax(path: Path) -> None:
    try:
        ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        position = SourcePosition(str(path), error.lineno or 1, error.offset or 1)
        raise position.error(f"this is not valid Python: {error.msg}") from None
    except (OSError, ValueError, RecursionError):
        raise SourcePosition(str(path)).error("cannot read this file as Python") from None
