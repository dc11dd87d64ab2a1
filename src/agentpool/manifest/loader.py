"""Loads a manifest from a file, a folder of agents or a dict. No user code is imported."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.manifest.checks import check_structure, node_names, static_metric_mistakes
from agentpool.manifest.dialect import ANCHOR_PREFIXES, join_mcp_servers, translate_editor_settings
from agentpool.manifest.discovery import discover_agents
from agentpool.manifest.document import MAX_DEPTH, DocumentItem, DocumentReader, SourcePosition
from agentpool.manifest.prompts import with_shared_versions
from agentpool.manifest.root import SHARED_MANIFEST, DiscoveredAgent, Manifest, ManifestOrigin
from agentpool.manifest.validation import locate_errors, normalise
from agentpool.manifest.values import ValidationScope
from agentpool.manifest.variables import as_exported, expand, find_secrets, read_dotenv, redact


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
        document, discovered = discover_agents(folder, shared, self.reader, self._problems)
        return self._build(document, self._folder, discovered)

    def _build(self, document: DocumentItem, path: Path | None, discovered: Mapping[str, DiscoveredAgent]) -> Manifest:
        if path:
            document = with_shared_versions(document, self._folder, self._problems)
        document = translate_editor_settings(document, self._folder, self._problems)
        document = expand(document, self._environment, self._problems, self._unset)
        secrets = find_secrets(document, self._environment)
        document = normalise(document, self._problems)
        self._problems.extend(check_structure(document))
        if manifest := self._validate(document):
            mistakes = static_metric_mistakes(manifest, discovered)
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
