"""A folder of agents as a manifest: each subfolder that holds an agent becomes an entry of `agents`."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.manifest.document import DocumentItem, DocumentReader, SourcePosition
from agentpool.manifest.prompts import PROMPTS_FILE, VERSIONS_KEY, literal, read_prompts_file, with_versions

SHARED_MANIFEST = "agents.yml"
SYSTEM_PROMPT = "system"
ENTRIES = ("agent.yml", "agent.yaml")

_MODULES = ("agent.py", "__init__.py")


@dataclass(frozen=True, slots=True)
class DiscoveredAgent:
    """The subfolder in which an agent was found."""

    folder: Path
    """Absolute."""
    prompts: Mapping[str, str]


def discover(
    folder: Path, shared: DocumentItem, reader: DocumentReader, problems: list[ManifestProblem]
) -> tuple[DocumentItem, dict[str, DiscoveredAgent]]:
    """The shared manifest with every subfolder's agent added, and their homes. No code is imported."""
    agents, homes = dict(shared.get("agents").entries), dict[str, DiscoveredAgent]()
    for home in _subfolders(folder):
        try:
            prompts, versions = _read_prompts(home / PROMPTS_FILE)
            entry = _at_home(with_versions(_read_entry(home, prompts, reader), versions, problems), home, prompts)
            for module in sorted(home.glob("*.py")):
                _check_syntax(module)
        except ManifestError as error:
            problems += error.problems
            entry, prompts = DocumentItem(None, SourcePosition(str(home)), reported=True), {}
        if home.name in agents:
            problems.append(agents[home.name].start.problem(f"the folder {home} has this name too; rename one"))
        agents[home.name], homes[home.name] = entry, DiscoveredAgent(home.resolve(), prompts)
    if not homes:
        advice = "give each agent a subfolder with an agent.yml, an agent.py or an __init__.py"
        raise ManifestError([*problems, SourcePosition(str(folder)).problem(f"this folder holds no agents; {advice}")])
    return shared.with_entries({"agents": shared.get("agents").holding(agents)}), homes


def _subfolders(folder: Path) -> list[Path]:
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))
        return [path for path in visible if _first(path, *ENTRIES, *_MODULES)]
    except OSError as error:
        raise SourcePosition(str(error.filename or folder)).error(f"cannot read this: {error.strerror}") from None


def _first(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read_entry(home: Path, prompts: Mapping[str, str], reader: DocumentReader) -> DocumentItem:
    file, module = _first(home, *ENTRIES), _first(home, *_MODULES)
    entry = reader.read_file(file, SourcePosition(str(file))) if file else DocumentItem({}, SourcePosition(str(module)))
    if entry.value is None:
        entry = entry.holding({})
    if module and not entry.entries.keys() & {"model", "inherits"}:
        entry = entry.with_default("type", "python")
    kind = entry.get("type").text
    if module and kind == "python" and entry.get("import_path").value is None:
        return entry.with_entries({"import_path": DocumentItem(f"{module.stem}:agent", SourcePosition(str(module)))})
    if not entry.is_map or kind not in (None, "native"):
        return entry
    parts = [_prompt(part, home, prompts) for part in entry.get("system_prompt").as_list().elements]
    if not parts and SYSTEM_PROMPT in prompts:
        parts = [literal(entry.holding(prompts[SYSTEM_PROMPT]))]
    return entry.with_entries({"system_prompt": entry.get("system_prompt").holding(parts)}) if parts else entry


def _at_home(entry: DocumentItem, home: Path, prompts: Mapping[str, str]) -> DocumentItem:
    """Let the parts of an agent's prompt versions name its folder's prompts and files too."""
    config = entry.get(VERSIONS_KEY)
    for name, version in config.get("versions").entries.items():
        if "system_prompt" in version.entries:
            parts = version.get("system_prompt").as_list()
            parts = parts.holding([_prompt(part, home, prompts) for part in parts.elements])
            versions = config.get("versions").with_entries({name: version.with_entries({"system_prompt": parts})})
            config = config.with_entries({"versions": versions})
            entry = entry.with_entries({VERSIONS_KEY: config})
    return entry


def _prompt(part: DocumentItem, home: Path, prompts: Mapping[str, str]) -> DocumentItem:
    """Let a part of a system prompt name the folder's own prompts and files."""
    if (name := part.get("reference").text) and name in prompts:
        return literal(part.holding(prompts[name]))
    if (path := part.get("path")).text and not path.text.startswith("${"):
        return part.with_entries({"path": path.holding(str(home.resolve() / path.text))})
    return part


def _read_prompts(path: Path) -> tuple[dict[str, str], DocumentItem]:
    """The file's texts by name, and its prompt versions."""
    prompts = read_prompts_file(path)
    texts = prompts.without(VERSIONS_KEY)
    wrong = [text for text in texts.children() if not isinstance(text.value, str)] if prompts.is_map else [prompts]
    if wrong:
        raise wrong[0].place.error('this must map names to texts, as in {"system": "Be brief."}')
    return texts.plain(), prompts.get(VERSIONS_KEY)


def _check_syntax(path: Path) -> None:
    try:
        ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        place = SourcePosition(str(path), error.lineno or 1, error.offset or 1)
        raise place.error(f"this is not valid Python: {error.msg}") from None
    except (OSError, ValueError, RecursionError):
        raise SourcePosition(str(path)).error("cannot read this file as Python") from None
