"""From a file or a dict to a validated manifest."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.manifest.checks import check_structure, node_names
from agentpool.manifest.dialect import joined, with_own_variables
from agentpool.manifest.discovery import SHARED_MANIFEST, DiscoveredAgent, discover
from agentpool.manifest.document import MAX_DEPTH, DocumentItem, DocumentReader, SourcePosition
from agentpool.manifest.prompts import with_shared_versions
from agentpool.manifest.root import Manifest, ManifestOrigin
from agentpool.manifest.validation import evident_metric_mistakes, explain, normalise
from agentpool.manifest.values import ValidationScope
from agentpool.manifest.variables import as_exported, expand, find_secrets, read_dotenv, redact

ANCHOR_PREFIXES = ("x-", "_", ".")


def load_manifest(path: str | Path, *, allow_unset: bool = False, exported: Collection[str] = ()) -> Manifest:
    """Read and check a manifest file, or a folder that has a subfolder for each agent.

    With `allow_unset`, an unset variable is only a warning. A placeholder then stands in for its value, so the result
    is fit to describe but not to run. `exported` names the variables that came from an earlier reading of `.env`.

    Raises:
        ManifestError: With every problem that was found, warnings included.
    """
    path = Path(path)
    unset = "warning" if allow_unset else "error"
    if path.is_dir():
        return _Loading(path.absolute(), unset, exported).discover(path)
    loading = _Loading(path.absolute().parent, unset, exported)
    return loading.finish(loading.reader.read_file(path, SourcePosition(str(path))), path)


def parse_manifest(data: Mapping[str, Any], folder: str | Path) -> Manifest:
    """Check a manifest that was written in Python, as if it were a file in `folder`.

    Raises:
        ManifestError: With every problem that was found, warnings included.
    """
    loading = _Loading(Path(folder).absolute(), "error")
    return loading.finish(loading.reader.read_data(data), None)


class _Loading:
    def __init__(self, folder: Path, unset: Literal["error", "warning"], exported: Collection[str] = ()) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._unset: Literal["error", "warning"] = unset
        real = {name: value for name, value in os.environ.items() if name not in exported}
        self._problems: list[ManifestProblem] = []
        self._dotenv = read_dotenv(self._folder, real, self._problems)
        self._environment = self._dotenv | real
        self._inherited: set[str] = set()
        self.reader = DocumentReader(self._problems)

    def finish(self, document: DocumentItem, path: Path | None) -> Manifest:
        lineage = (os.path.realpath(path),) if path else ()
        document = self._inherit(document, path.parent if path else self._folder, lineage)
        return self._check(document, self._folder / path.name if path else None, {})

    def discover(self, folder: Path) -> Manifest:
        path, shared = folder / SHARED_MANIFEST, DocumentItem({}, SourcePosition(str(folder)))
        if path.is_file():
            shared = self._inherit(self.reader.read_file(path, shared.place), folder, (os.path.realpath(path),))
        document, homes = discover(folder, shared, self.reader, self._problems)
        return self._check(document, self._folder, homes)

    def _check(self, document: DocumentItem, path: Path | None, homes: Mapping[str, DiscoveredAgent]) -> Manifest:
        if path:
            document = with_shared_versions(document, self._folder, self._problems)
        document = with_own_variables(document, self._folder, self._problems)
        document = expand(document, self._environment, self._problems, self._unset)
        secrets = find_secrets(document, self._environment)
        document = normalise(document, self._problems)
        self._problems.extend(check_structure(document))
        if manifest := self._validate(document):
            mistakes = evident_metric_mistakes(manifest, homes)
            self._problems.extend(document.locate(loc).problem(message) for loc, message in mistakes)
        problems = sorted(
            (replace(problem, message=redact(problem.message, secrets)) for problem in dict.fromkeys(self._problems)),
            key=lambda problem: (problem.file, problem.line, problem.column),
        )
        if manifest is None or any(problem.severity == "error" for problem in problems):
            raise ManifestError(problems)
        files = tuple(dict.fromkeys(self.reader.files))
        added = {as_exported(name): as_exported(value) for name, value in self._dotenv.items()}
        origin = ManifestOrigin(self._folder, path, document, tuple(problems), secrets, added, homes, files)
        return manifest.loaded_from(origin)

    def _validate(self, document: DocumentItem) -> Manifest | None:
        scope = ValidationScope(
            folder=self._folder,
            nodes=node_names(document),
            prompts=document.get("prompts").get("system_prompts").entries,
            variants=document.get("model_variants").entries,
            unexpanded={item.value for item in document.descendants() if item.unexpanded and item.text},
        )
        try:
            return Manifest.model_validate(document.plain(), context=scope)
        except ValidationError as error:
            self._problems.extend(explain(error, document))
            return None

    def _inherit(self, document: DocumentItem, folder: Path, lineage: tuple[str, ...]) -> DocumentItem:
        """The document on top of the files that it inherits. A file that is reached twice counts once."""
        if not document.is_map:
            found = "is empty" if document.value is None else "must be a map of keys"
            example = "start with agents: {hello: {model: scripted}}"
            raise ManifestError([*self._problems, document.place.problem(f"the manifest {found}; {example}")])
        base = document.holding({})
        for name in expand(document.get("INHERIT"), self._environment, self._problems, self._unset).as_list().elements:
            if name.unexpanded or name.reported:
                continue
            if not name.text or "\0" in name.text:
                self._problems.append(name.place.problem("INHERIT takes the path of a file, or a list of them"))
                continue
            path = folder / name.text
            identity = os.path.realpath(path)
            if identity in lineage or len(lineage) > MAX_DEPTH:
                self._problems.append(name.place.problem(f"{name.text} inherits from itself; break the loop"))
            elif identity not in self._inherited:
                self._inherited.add(identity)
                parent = self._inherit(self.reader.read_file(path, name.place), path.parent, (*lineage, identity))
                base = _merge(base, parent)
        anchors = [key for key in document.entries if key.startswith(ANCHOR_PREFIXES)]
        return _merge(base, document.without("INHERIT", *anchors))


def _merge(parent: DocumentItem, child: DocumentItem, key: str = "") -> DocumentItem:
    if key == "mcp_servers" and (servers := joined(parent, child)):
        return servers
    if parent.is_list and child.is_list:
        return child.holding([*parent.elements, *child.elements])
    if parent.is_map and child.is_map:
        return child.holding(
            parent.entries | {key: _merge(parent.get(key), item, key) for key, item in child.entries.items()}
        )
    return child
