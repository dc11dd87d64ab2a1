"""`prompts.json`: reading it into items that know their place, and adding its versions to those in YAML."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.manifest.document import MAX_DEPTH
from agentpool.manifest.encoding import read_written
from agentpool.manifest.prompt_versions import VERSIONS_KEY
from agentpool.manifest.tree import DocumentItem, SourcePosition

PROMPTS_FILE = "prompts.json"

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|[^][{}\s,:]+')


def read_prompts_file(path: Path) -> DocumentItem:
    """Its JSON, or an empty map if there is no such file. Raises `ManifestError`."""
    if not path.is_file():
        return DocumentItem({}, SourcePosition(str(path)))
    try:
        text = read_written(path)
        json.dumps(json.loads(text), ensure_ascii=False).encode()  # an escape may name half a character
    except json.JSONDecodeError as error:
        raise SourcePosition(str(path), error.lineno, error.colno).error(f"this is not JSON: {error.msg}") from None
    except (OSError, ValueError, RecursionError):
        raise SourcePosition(str(path)).error("cannot read this file; it must be readable JSON, in UTF-8") from None
    tokens = _tokens(text, path)
    return _item(*next(tokens), tokens, depth=0)


def _tokens(text: str, path: Path) -> Iterator[tuple[str, SourcePosition]]:
    """The scalars and brackets of valid JSON. `json` itself does not say where it found them."""
    for number, line in enumerate(text.split("\n"), 1):
        yield from ((token[0], SourcePosition(str(path), number, token.start() + 1)) for token in _TOKEN.finditer(line))


def _item(token: str, place: SourcePosition, rest: Iterator[tuple[str, SourcePosition]], depth: int) -> DocumentItem:
    if token not in ("[", "{"):
        value = json.loads(token)
        return DocumentItem(value, place, spelling=token if isinstance(value, int | float) else None)
    if depth > MAX_DEPTH:
        raise place.error(f"this is nested more than {MAX_DEPTH} deep")
    children: list[DocumentItem] = []
    while (following := next(rest))[0] not in ("]", "}"):
        children.append(_item(*following, rest, depth + 1))
    if token == "[":
        return DocumentItem(children, place)
    entries: dict[str, DocumentItem] = {}
    for key, entry in zip(children[::2], children[1::2], strict=True):
        if key.value in entries:
            raise key.place.error(f"'{key.value}' is set twice; keep one of them")
        entries[key.value] = replace(entry, key_place=key.place)
    return DocumentItem(entries, place)


def literal(item: DocumentItem) -> DocumentItem:
    """The file's texts are used as they are, so nothing in them is a variable."""
    if item.is_map:
        return item.holding({key: literal(entry) for key, entry in item.entries.items()})
    if item.is_list:
        return item.holding([literal(element) for element in item.elements])
    return item.holding(item.value.replace("${", "$${")) if isinstance(item.value, str) else item


def with_versions(agent: DocumentItem, added: DocumentItem, problems: list[ManifestProblem]) -> DocumentItem:
    """An agent's entry with a prompts file's versions too. The file's `default` and `split` win."""
    own, added = agent.get(VERSIONS_KEY), literal(added)
    if added.value is None or not agent.is_map or not (own.is_map or own.value is None):
        return agent
    if added.is_map:
        earlier, later = own.get("versions"), added.get("versions")
        for name in earlier.entries.keys() & later.entries.keys():
            problems.append(earlier.get(name).start.problem(f"{added.place.file} has a version '{name}' too; keep one"))
        if earlier.is_map and later.is_map:
            added = added.with_entries({"versions": earlier.with_entries(later.entries)})
        added = added.holding(own.entries | added.entries)
    return agent.with_entries({VERSIONS_KEY: added})


def with_shared_versions(document: DocumentItem, folder: Path, problems: list[ManifestProblem]) -> DocumentItem:
    """The document with the versions of the prompts file in its folder, which lists them by agent."""
    path, agents = folder / PROMPTS_FILE, document.get("agents")
    try:
        added = read_prompts_file(path).get(VERSIONS_KEY)
    except ManifestError as error:
        problems += error.problems
        return document
    if not (added.is_map or added.value is None):
        problems.append(added.place.problem(f"{VERSIONS_KEY} must map agents' names to their versions"))
    for name, versions in added.entries.items():
        if name in agents.entries:
            agents = agents.with_entries({name: with_versions(agents.get(name), versions, problems)})
            document = document.with_entries({"agents": agents})
        else:  # it may be an agent of another manifest in this folder
            problems.append(versions.start.problem(f"no agent is named '{name}', so its versions go unused", "warning"))
    return document
