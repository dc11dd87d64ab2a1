"""Reading YAML files, and Python's dicts, into items that know their place.

A document whose every value remembers where it was written.

The text of a file that a person wrote, however their editor saved it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import yaml
from yaml.reader import ReaderError

from agentpool.errors import ManifestError, ManifestProblem

Loc = tuple[str | int, ...]
"""A path into the manifest, such as ("agents", "desk", "tools", 0)."""


class SourcePosition(NamedTuple):
    file: str
    line: int = 1
    column: int = 1

    def problem(self, message: str, severity: Literal["error", "warning"] = "error") -> ManifestProblem:
        return ManifestProblem(self.file, self.line, self.column, " ".join(message.split()), severity)

    def error(self, message: str) -> ManifestError:
        """For a problem that cannot be read past."""
        return ManifestError([self.problem(message)])


@dataclass(frozen=True, slots=True)
class DocumentItem:
    """A scalar, a list of items or a map of items."""

    value: Any = field(repr=False)
    place: SourcePosition
    key_place: SourcePosition | None = None
    spelling: str | None = field(default=None, repr=False)  # of a number or boolean, for fields that want text
    unexpanded: bool = False  # it names a variable that is not set
    reported: bool = False  # its problem is already known, so later stages keep quiet about it

    @property
    def is_map(self) -> bool:
        return isinstance(self.value, dict)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, list)

    @property
    def entries(self) -> dict[str, DocumentItem]:
        """The entries of a map. Anything else has none, so a malformed document is safe to explore."""
        return self.value if self.is_map else {}

    @property
    def elements(self) -> list[DocumentItem]:
        return self.value if self.is_list else []

    @property
    def text(self) -> str | None:
        return self.value if isinstance(self.value, str) else self.spelling

    @property
    def start(self) -> SourcePosition:
        """Where the item begins, counting its key."""
        return self.key_place or self.place

    def get(self, key: str) -> DocumentItem:
        """The entry under a key, or a null in this item's place."""
        return self.entries.get(key) or DocumentItem(None, self.place)

    def holding(self, value: Any) -> DocumentItem:
        """Another value in this item's place."""
        return replace(self, value=value, spelling=None)

    def silenced(self) -> DocumentItem:
        return replace(self, reported=True)

    def with_entries(self, entries: Mapping[str, DocumentItem]) -> DocumentItem:
        return self.holding({**self.entries, **entries})

    def with_default(self, key: str, value: Any) -> DocumentItem:
        """This map, with a value under a key that has none."""
        if not self.is_map or self.get(key).value is not None:
            return self
        return self.with_entries({key: DocumentItem(value, self.start)})

    def without(self, *keys: str) -> DocumentItem:
        return self.holding({key: item for key, item in self.entries.items() if key not in keys})

    def under(self, key: str) -> DocumentItem:
        """A map that holds this item, in its place."""
        return self.holding({key: self})

    def as_list(self) -> DocumentItem:
        return self if self.is_list else self.holding([] if self.value is None else [self])

    def children(self) -> Collection[DocumentItem]:
        return self.entries.values() or self.elements

    def descendants(self) -> Iterator[DocumentItem]:
        yield self
        for child in self.children():
            yield from child.descendants()

    def child(self, step: str | int) -> DocumentItem | None:
        if isinstance(step, int):
            return self.elements[step] if 0 <= step < len(self.elements) else None
        return self.entries.get(step) or self.entries.get(step.removesuffix("_"))

    def locate(self, loc: Loc) -> SourcePosition:
        """The place of the item at `loc`, or of the nearest one above it that was written."""
        if loc and (child := self.child(loc[0])):
            return child.locate(loc[1:])
        return self.start if self.is_map or self.is_list else self.place

    def plain(self) -> Any:
        if self.is_map:
            return {key: item.plain() for key, item in self.entries.items()}
        return [item.plain() for item in self.elements] if self.is_list else self.value


def read_written(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, without a byte order mark and with `\\n` ending each line.

    Raises:
        OSError: The file cannot be read.
        UnicodeDecodeError: It has another encoding.
    """
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    if "\0" in text:  # as when UTF-16 has no mark to be known by
        raise UnicodeDecodeError("utf-8", content, content.index(0), content.index(0) + 1, "a null character")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def line_of(error: UnicodeDecodeError) -> int:
    return error.object.count(b"\n", 0, error.start) + 1


MAX_DEPTH = 64
MAX_VALUES = 100_000

_NOT_TEXT = "this is not text; remove control characters, and save the file as UTF-8"
_TAG = "tag:yaml.org,2002:"
_MERGE = _TAG + "merge"
_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    _TAG + "null": (r"~|null|Null|NULL|", lambda _: None),
    _TAG + "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    _TAG + "int": (
        r"[-+]?[0-9]{1,100}|0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100}",
        lambda text: int(text, 0 if text.startswith(("0o", "0x")) else 10),
    ),
    _TAG + "float": (r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", float),
    _MERGE: (r"<<", str),
    _TAG + "str": (r"(?s:.*)", str),
}


class _Loader(yaml.SafeLoader):
    """Resolves scalars as YAML 1.2 does, so `off`, `no` and `1:30` are text."""

    depth = 0

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is not yaml.ScalarNode:
            return _TAG + ("map" if kind is yaml.MappingNode else "seq")
        if not implicit[0]:
            return _TAG + "str"
        return next(tag for tag, (pattern, _) in _SCALARS.items() if re.fullmatch(pattern, value))

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            mark = parent.start_mark if parent else None
            raise yaml.MarkedYAMLError(problem=f"it is nested more than {MAX_DEPTH} deep", problem_mark=mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class DocumentReader:
    """Reads the files of one manifest. It collects the problems that it can read past, and raises the others."""

    def __init__(self, problems: list[ManifestProblem]) -> None:
        self._problems = problems
        self._values = 0
        self.files: list[Path] = []
        """Those that were read, absolute."""

    def read_file(self, path: Path, named_at: SourcePosition, depth: int = 0) -> DocumentItem:
        try:
            content = read_written(path)
        except UnicodeDecodeError as error:
            raise SourcePosition(str(path), line_of(error)).error(_NOT_TEXT) from None
        except (OSError, ValueError) as error:
            raise named_at.error(_unreadable(path, error)) from None
        self.files.append(path.absolute())
        try:
            node = cast("yaml.Node | None", cast(Any, yaml).compose(content, _Loader))
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise ManifestError([*self._problems, _syntax_problem(path, content, error)]) from None
        return self._item(node, path, depth) if node else DocumentItem(None, SourcePosition(str(path)))

    def read_data(self, data: Any, names: tuple[str, ...] = ()) -> DocumentItem:
        """Data has no lines, so the path to each value stands in for a file name."""
        place = SourcePosition(f"<{'.'.join(names) or 'manifest'}>")
        self._count(1, len(names), place)
        if isinstance(data, Mapping):
            entries = cast("Mapping[Any, Any]", data).items()
            return DocumentItem({str(key): self.read_data(value, (*names, str(key))) for key, value in entries}, place)
        if isinstance(data, list | tuple):
            elements = enumerate(cast("list[Any]", data))
            return DocumentItem([self.read_data(value, (*names, str(index))) for index, value in elements], place)
        if isinstance(data, Path):
            return DocumentItem(str(data), place)
        return DocumentItem(data, place, spelling=str(data).lower() if isinstance(data, int | float) else None)

    def _count(self, values: int, depth: int, place: SourcePosition) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise place.error(f"this is nested more than {MAX_DEPTH} deep; does an alias or !include contain itself?")
        if self._values > MAX_VALUES:
            raise place.error(f"the manifest grows past {MAX_VALUES} values; use fewer aliases")

    def _item(self, node: yaml.Node, path: Path, depth: int) -> DocumentItem:
        place = SourcePosition(str(path), node.start_mark.line + 1, node.start_mark.column + 1)
        self._count(1 + len(node.value) // 100, depth, place)
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            return DocumentItem(self._entries(node, path, depth + 1), place)
        if node.tag == _TAG + "seq" and isinstance(node, yaml.SequenceNode):
            return DocumentItem([self._item(element, path, depth + 1) for element in node.value], place)
        if isinstance(node, yaml.ScalarNode):
            if re.search("[\ud800-\udfff]", node.value):
                return self._refuse(place, r"a \u escape names half a character; write \U and eight digits")
            if node.tag == "!include":
                return self.read_file(path.parent / node.value, place, depth + 1)
            if node.tag == "!ENV":
                return DocumentItem(f"${{{node.value}}}", place)
            if node.tag in _SCALARS and re.fullmatch(_SCALARS[node.tag][0], node.value):
                value = _SCALARS[node.tag][1](node.value)
                return DocumentItem(value, place, spelling=node.value if isinstance(value, int | float) else None)
        elif node.tag == "!ENV" and len(node.value) == 2 and all(isinstance(n, yaml.ScalarNode) for n in node.value):
            return DocumentItem(f"${{{node.value[0].value}:-{node.value[1].value}}}", place)
        return self._refuse(place, "this tag cannot be used here; put text that starts with '!' in quotes")

    def _entries(self, node: yaml.MappingNode, path: Path, depth: int) -> dict[str, DocumentItem]:
        merged: dict[str, DocumentItem] = {}
        own: dict[str, DocumentItem] = {}
        for key_node, value_node in node.value:
            key, value = self._item(key_node, path, depth), self._item(value_node, path, depth)
            if key.is_map or key.is_list:
                self._refuse(key.place, "a key must be text; put a value that starts with '{{' in quotes")
            elif key_node.tag == _MERGE:
                for source in value.as_list().elements:
                    if not source.is_map:
                        self._refuse(key.place, "'<<' merges maps; give it an alias of a map, or a list of them")
                    merged = source.entries | merged
            elif first := own.get(name := key.text or ""):
                self._refuse(key.place, f"'{name}' is already set on line {first.start.line}; keep one of them")
            else:
                own[name] = replace(value, key_place=key.place)
        return merged | own

    def _refuse(self, place: SourcePosition, message: str) -> DocumentItem:
        self._problems.append(place.problem(message))
        return DocumentItem("", place, reported=True)


def _unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, IsADirectoryError):
        return f"{path} is a folder; name the YAML file in it"
    if isinstance(error, FileNotFoundError):
        return f"there is no file {path}; check the path"
    return f"cannot read {path}: {error.strerror if isinstance(error, OSError) else error}"


def _syntax_problem(path: Path, content: str, error: Exception) -> ManifestProblem:
    """Says what PyYAML found, without its excerpt of the file, which could hold a secret."""
    if isinstance(error, ReaderError):
        return SourcePosition(str(path), content.count("\n", 0, error.position) + 1).problem(_NOT_TEXT)
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return SourcePosition(str(path)).problem("this is not valid YAML: an escape or a directive is out of range")
    mark, found = error.problem_mark, error.problem or ""
    unclosed = "end of stream" in found or "stream end" in found or "could not find" in found
    if unclosed and error.context_mark:
        mark = error.context_mark
    lines = content.splitlines()
    line = lines[mark.line] if mark.line < len(lines) else ""
    place = SourcePosition(str(path), mark.line + 1, mark.column + 1)
    if "'\\t'" in found or "\t" in line[: len(line) - len(line.lstrip())]:
        return place.problem("YAML does not allow a tab here; use spaces")
    for number, earlier in enumerate(lines[: mark.line + 1], 1):
        if space := re.match(r" *(-|[\w-]+:)?\xa0", earlier):
            return SourcePosition(str(path), number, space.end()).problem("this is a no-break space; type a plain one")
    if line.startswith("```"):
        advice = "remove the ``` lines around it"
    elif "another document" in found:
        advice = "remove this '---'"
    elif "undefined alias" in found:
        found, advice = "this alias has no anchor", "define the anchor above it, or quote text that starts with '*'"
    elif "unknown escape" in found:
        advice = "use single quotes around text with backslashes"
    elif "${" in line and "flow" in (error.context or ""):
        advice = "inside {...} or [...], put ${NAME} in quotes"
    elif unclosed:
        advice = "look for a missing quote, bracket or colon"
    else:
        advice = "check the indentation, and quote text that holds ': ' or starts with a symbol"
    return place.problem(f"this is not valid YAML: {found.removeprefix('but ')}; {advice}")
