"""Loads a manifest from a file, a dict or a folder of agents. No user code is imported.

In a folder of agents, each subfolder that defines an agent becomes an entry of `agents`.
"""

from __future__ import annotations

import ast
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.manifest.checks import check_structure, node_names, static_metric_errors
from agentpool.manifest.dialect import ANCHOR_PREFIXES, join_mcp_servers, translate_editor_settings
from agentpool.manifest.document import MAX_DEPTH, DocumentItem, DocumentReader, SourcePosition
from agentpool.manifest.prompts import (
    PROMPTS_FILE,
    VERSIONS_KEY,
    read_prompts_file,
    with_shared_versions,
    with_versions,
)
from agentpool.manifest.root import (
    AGENT_FILES,
    SHARED_MANIFEST,
    SYSTEM_PROMPT,
    DiscoveredAgent,
    Manifest,
    ManifestOrigin,
)
from agentpool.manifest.validation import locate_errors, normalise
from agentpool.manifest.values import ValidationScope
from agentpool.manifest.variables import as_exported, escape_variables, expand, find_secrets, read_dotenv, redact

_AGENT_MODULES = ("agent.py", "__init__.py")


def load_manifest(path: str | Path, *, allow_unset: bool = False, exported: Collection[str] = ()) -> Manifest:
    """Read and check a manifest file, or a folder that has a subfolder for each agent.

    With `allow_unset`, an unset variable is only a warning and gets a placeholder value, so the result can be inspected
    but not run. `exported` names the environment variables that came from an earlier reading of `.env`.

    Raises:
        ManifestError: With every problem that was found, warnings included.
    """
    path = Path(path)
    unset = "warning" if allow_unset else "error"
    if path.is_dir():
        return _ManifestLoader(path.absolute(), unset, exported).load_folder(path)
    loader = _ManifestLoader(path.absolute().parent, unset, exported)
    return loader.load_document(loader.reader.read_file(path, SourcePosition(str(path))), path)


def parse_manifest(data: Mapping[str, Any], folder: str | Path) -> Manifest:
    """Check a manifest that was written in Python, as if it were a file in `folder`.

    Raises:
        ManifestError: With every problem that was found, warnings included.
    """
    loader = _ManifestLoader(Path(folder).absolute(), "error")
    return loader.load_document(loader.reader.read_data(data), None)


class _ManifestLoader:
    """The state of one load: the environment, the files read and the problems found so far."""

    def __init__(self, folder: Path, unset: Literal["error", "warning"], exported: Collection[str] = ()) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._unset: Literal["error", "warning"] = unset
        real = {name: value for name, value in os.environ.items() if name not in exported}
        self._problems: list[ManifestProblem] = []
        self._dotenv = read_dotenv(self._folder, real, self._problems)
        self._environment = self._dotenv | real
        self._inherited: set[str] = set()
        self.reader = DocumentReader(self._problems)

    def load_document(self, document: DocumentItem, path: Path | None) -> Manifest:
        ancestry = (os.path.realpath(path),) if path else ()
        document = self._inherit(document, path.parent if path else self._folder, ancestry)
        return self._build(document, self._folder / path.name if path else None, {})

    def load_folder(self, folder: Path) -> Manifest:
        path, shared = folder / SHARED_MANIFEST, DocumentItem({}, SourcePosition(str(folder)))
        if path.is_file():
            shared = self._inherit(self.reader.read_file(path, shared.position), folder, (os.path.realpath(path),))
        document, discovered = _discover_agents(folder, shared, self.reader)
        return self._build(document, self._folder, discovered)

    def _build(self, document: DocumentItem, path: Path | None, discovered: Mapping[str, DiscoveredAgent]) -> Manifest:
        if path:
            document = with_shared_versions(document, self._folder, self._problems)
        document = translate_editor_settings(document, self._folder, self.reader)
        document = expand(document, self._environment, self._problems, self._unset)
        secrets = find_secrets(document, self._environment)
        document = normalise(document, self._problems)
        self._problems.extend(check_structure(document))
        if manifest := self._validate(document):
            mistakes = static_metric_errors(manifest, discovered)
            self._problems.extend(document.locate(loc).problem(message) for loc, message in mistakes)
        problems = sorted(
            (replace(problem, message=redact(problem.message, secrets)) for problem in dict.fromkeys(self._problems)),
            key=lambda problem: (problem.file, problem.line, problem.column),
        )
        if manifest is None or any(problem.severity == "error" for problem in problems):
            raise ManifestError(problems)
        files = tuple(dict.fromkeys(self.reader.files))
        added = {as_exported(name): as_exported(value) for name, value in self._dotenv.items()}
        origin = ManifestOrigin(self._folder, path, document, tuple(problems), secrets, added, discovered, files)
        return manifest.with_origin(origin)

    def _validate(self, document: DocumentItem) -> Manifest | None:
        scope = ValidationScope(
            folder=self._folder,
            nodes=node_names(document),
            prompts=document.get("prompts").get("system_prompts").entries,
            variants=document.get("model_variants").entries,
            bases=document.get("knowledge").entries,
            unexpanded={item.value for item in document.descendants() if item.unexpanded and item.text},
        )
        try:
            return Manifest.model_validate(document.to_python(), context=scope)
        except ValidationError as error:
            self._problems.extend(locate_errors(error, document))
            return None

    def _inherit(self, document: DocumentItem, folder: Path, ancestry: tuple[str, ...]) -> DocumentItem:
        """Merge the document over the files that its `INHERIT` names. A file that is reached twice counts once."""
        if not document.is_map:
            found = "is empty" if document.value is None else "must be a map of keys"
            example = "start with agents: {hello: {model: scripted}}"
            raise ManifestError([*self._problems, document.position.problem(f"the manifest {found}; {example}")])
        base = document.with_value({})
        for name in expand(document.get("INHERIT"), self._environment, self._problems, self._unset).as_list().elements:
            if name.unexpanded or name.reported:
                continue
            if not name.text or "\0" in name.text:
                self._problems.append(name.position.problem("INHERIT takes the path of a file, or a list of them"))
                continue
            path = folder / name.text
            identity = os.path.realpath(path)
            if identity in ancestry or len(ancestry) > MAX_DEPTH:
                self._problems.append(name.position.problem(f"{name.text} inherits from itself; break the loop"))
            elif identity not in self._inherited:
                self._inherited.add(identity)
                parent = self._inherit(self.reader.read_file(path, name.position), path.parent, (*ancestry, identity))
                base = _merge(base, parent)
        anchors = [key for key in document.entries if key.startswith(ANCHOR_PREFIXES)]
        return _merge(base, document.without("INHERIT", *anchors))


def _merge(parent: DocumentItem, child: DocumentItem, key: str = "") -> DocumentItem:
    if key == "mcp_servers" and (servers := join_mcp_servers(parent, child)):
        return servers
    if parent.is_list and child.is_list:
        return child.with_value([*parent.elements, *child.elements])
    if parent.is_map and child.is_map:
        return child.with_value(
            parent.entries | {key: _merge(parent.get(key), item, key) for key, item in child.entries.items()}
        )
    return child


def _discover_agents(
    folder: Path, shared: DocumentItem, reader: DocumentReader
) -> tuple[DocumentItem, dict[str, DiscoveredAgent]]:
    """Add every subfolder's agent to the shared manifest. Returns the document and the agents by name."""
    problems = reader.problems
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
        return [path for path in visible if _first_file(path, *AGENT_FILES, *_AGENT_MODULES)]
    except OSError as error:
        raise SourcePosition(str(error.filename or folder)).error(f"cannot read this: {error.strerror}") from None


def _first_file(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _read_entry(subfolder: Path, prompts: Mapping[str, str], reader: DocumentReader) -> DocumentItem:
    file, module = _first_file(subfolder, *AGENT_FILES), _first_file(subfolder, *_AGENT_MODULES)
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
