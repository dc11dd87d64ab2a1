"""Reads YAML files and Python dicts into a tree in which every value has its source position."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import yaml
from yaml.reader import ReaderError

from agentpool.decoding import decode_text
from agentpool.errors import ManifestError, ManifestProblem

logger = logging.getLogger(__name__)

Loc = tuple[str | int, ...]
"""A path into the manifest, such as ("agents", "desk", "tools", 0)."""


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


class SourcePosition(NamedTuple):
    """A file, line and column, counted from 1."""

    file: str
    line: int = 1
    column: int = 1

    def problem(self, message: str, severity: Literal["error", "warning"] = "error") -> ManifestProblem:
        return ManifestProblem(self.file, self.line, self.column, " ".join(message.split()), severity)

    def error(self, message: str) -> ManifestError:
        """An exception for a problem that stops loading."""
        return ManifestError([self.problem(message)])


@dataclass(frozen=True, slots=True)
class DocumentItem:
    """An immutable node of the tree: a scalar, a list of items or a map of items."""

    value: Any = field(repr=False)
    position: SourcePosition
    key_position: SourcePosition | None = None
    spelling: str | None = field(default=None, repr=False)  # a number or boolean as written, for text fields
    unexpanded: bool = False  # refers to a variable that is not set
    reported: bool = False  # already has a problem, so later stages report no other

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
        """The position of the item's key, or of the item if it has no key."""
        return self.key_position or self.position

    def get(self, key: str) -> DocumentItem:
        """The entry under a key. A missing entry is a null at this item's position."""
        return self.entries.get(key) or DocumentItem(None, self.position)

    def with_value(self, value: Any) -> DocumentItem:
        """A copy at the same position, with another value."""
        return replace(self, value=value, spelling=None)

    def as_reported(self) -> DocumentItem:
        return replace(self, reported=True)

    def with_entries(self, entries: Mapping[str, DocumentItem]) -> DocumentItem:
        return self.with_value({**self.entries, **entries})

    def with_default(self, key: str, value: Any) -> DocumentItem:
        """A copy of this map in which a missing or null key has the given value."""
        if not self.is_map or self.get(key).value is not None:
            return self
        return self.with_entries({key: DocumentItem(value, self.start)})

    def without(self, *keys: str) -> DocumentItem:
        return self.with_value({key: item for key, item in self.entries.items() if key not in keys})

    def wrapped_in(self, key: str) -> DocumentItem:
        """A map with this item as its only entry, at the same position."""
        return self.with_value({key: self})

    def as_list(self) -> DocumentItem:
        return self if self.is_list else self.with_value([] if self.value is None else [self])

    def map_strings(self, change: Callable[[str], str]) -> DocumentItem:
        """A copy with `change` applied to every string value, at any depth."""
        if self.is_map:
            return self.with_value({key: entry.map_strings(change) for key, entry in self.entries.items()})
        if self.is_list:
            return self.with_value([element.map_strings(change) for element in self.elements])
        return self.with_value(change(self.value)) if isinstance(self.value, str) else self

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
        """The position of the item at `loc`, or of its nearest ancestor that exists."""
        if loc and (child := self.child(loc[0])):
            return child.locate(loc[1:])
        return self.start if self.is_map or self.is_list else self.position

    def to_python(self) -> Any:
        """The value as ordinary dicts, lists and scalars."""
        if self.is_map:
            return {key: item.to_python() for key, item in self.entries.items()}
        return [item.to_python() for item in self.elements] if self.is_list else self.value


def read_text_file(path: Path) -> str:
    """Read a text file, with `\\n` ending each line.

    Raises:
        OSError: The file cannot be read.
        UnicodeError: The file is not text.
    """
    if (decoded := decode_text(path.read_bytes())) is None:
        raise UnicodeError(f"{path} is not text; save it as UTF-8")
    if encoding := decoded.guessed_encoding:
        logger.warning("%s is not UTF-8, and is read as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return re.sub(r"\r+\n|\r", "\n", decoded.text)


class DocumentReader:
    """Reads the files of one manifest. Recoverable problems are added to `problems`; others are raised."""

    def __init__(self, problems: list[ManifestProblem]) -> None:
        self.problems = problems
        self._values = 0
        self.files: list[Path] = []
        """The absolute path of each file that was read."""

    def read_file(self, path: Path, named_at: SourcePosition, depth: int = 0) -> DocumentItem:
        try:
            content = read_text_file(path)
        except UnicodeError:
            raise SourcePosition(str(path)).error(_NOT_TEXT) from None
        except (OSError, ValueError) as error:
            raise named_at.error(_describe_read_error(path, error)) from None
        self.files.append(path.absolute())
        try:
            node = cast("yaml.Node | None", cast(Any, yaml).compose(content, _Yaml12Loader))
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise ManifestError([*self.problems, _syntax_problem(path, content, error)]) from None
        return self._read_node(node, path, depth) if node else DocumentItem(None, SourcePosition(str(path)))

    def read_data(self, data: Any, names: tuple[str, ...] = ()) -> DocumentItem:
        """Convert Python data. It has no lines, so each value's key path serves as its file name."""
        position = SourcePosition(f"<{'.'.join(names) or 'manifest'}>")
        self._check_size(1, len(names), position)
        if isinstance(data, Mapping):
            entries = cast("Mapping[Any, Any]", data).items()
            return DocumentItem(
                {str(key): self.read_data(value, (*names, str(key))) for key, value in entries}, position
            )
        if isinstance(data, list | tuple):
            elements = enumerate(cast("list[Any]", data))
            return DocumentItem([self.read_data(value, (*names, str(index))) for index, value in elements], position)
        if isinstance(data, Path):
            return DocumentItem(str(data), position)
        return DocumentItem(data, position, spelling=str(data).lower() if isinstance(data, int | float) else None)

    def _check_size(self, values: int, depth: int, position: SourcePosition) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise position.error(
                f"this is nested more than {MAX_DEPTH} deep; does an alias or !include contain itself?"
            )
        if self._values > MAX_VALUES:
            raise position.error(f"the manifest grows past {MAX_VALUES} values; use fewer aliases")

    def _read_node(self, node: yaml.Node, path: Path, depth: int) -> DocumentItem:
        position = SourcePosition(str(path), node.start_mark.line + 1, node.start_mark.column + 1)
        self._check_size(1 + len(node.value) // 100, depth, position)
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            return DocumentItem(self._read_map(node, path, depth + 1), position)
        if node.tag == _TAG + "seq" and isinstance(node, yaml.SequenceNode):
            return DocumentItem([self._read_node(element, path, depth + 1) for element in node.value], position)
        if isinstance(node, yaml.ScalarNode):
            if re.search("[\ud800-\udfff]", node.value):
                return self._report(position, r"a \u escape names half a character; write \U and eight digits")
            if node.tag == "!include":
                return self.read_file(path.parent / node.value, position, depth + 1)
            if node.tag == "!ENV":
                return DocumentItem(f"${{{node.value}}}", position)
            if node.tag in _SCALARS and re.fullmatch(_SCALARS[node.tag][0], node.value):
                value = _SCALARS[node.tag][1](node.value)
                return DocumentItem(value, position, spelling=node.value if isinstance(value, int | float) else None)
        elif node.tag == "!ENV" and len(node.value) == 2 and all(isinstance(n, yaml.ScalarNode) for n in node.value):
            return DocumentItem(f"${{{node.value[0].value}:-{node.value[1].value}}}", position)
        return self._report(position, "this tag cannot be used here; put text that starts with '!' in quotes")

    def _read_map(self, node: yaml.MappingNode, path: Path, depth: int) -> dict[str, DocumentItem]:
        merged: dict[str, DocumentItem] = {}
        own: dict[str, DocumentItem] = {}
        for key_node, value_node in node.value:
            key, value = self._read_node(key_node, path, depth), self._read_node(value_node, path, depth)
            if key.is_map or key.is_list:
                self._report(key.position, "a key must be text; put a value that starts with '{{' in quotes")
            elif key_node.tag == _MERGE:
                for source in value.as_list().elements:
                    if not source.is_map:
                        self._report(key.position, "'<<' merges maps; give it an alias of a map, or a list of them")
                    merged = source.entries | merged
            elif first := own.get(name := key.text or ""):
                self._report(key.position, f"'{name}' is already set on line {first.start.line}; keep one of them")
            else:
                own[name] = replace(value, key_position=key.position)
        return merged | own

    def _report(self, position: SourcePosition, message: str) -> DocumentItem:
        self.problems.append(position.problem(message))
        return DocumentItem("", position, reported=True)


class _Yaml12Loader(yaml.SafeLoader):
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


def _describe_read_error(path: Path, error: Exception) -> str:
    if isinstance(error, IsADirectoryError):
        return f"{path} is a folder; name the YAML file in it"
    if isinstance(error, FileNotFoundError):
        return f"there is no file {path}; check the path"
    return f"cannot read {path}: {error.strerror if isinstance(error, OSError) else error}"


def _syntax_problem(path: Path, content: str, error: Exception) -> ManifestProblem:
    """Describe a PyYAML error, leaving out its excerpt of the file, which could contain a secret."""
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
    position = SourcePosition(str(path), mark.line + 1, mark.column + 1)
    if "'\\t'" in found or "\t" in line[: len(line) - len(line.lstrip())]:
        return position.problem("YAML does not allow a tab here; use spaces")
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
    return position.problem(f"this is not valid YAML: {found.removeprefix('but ')}; {advice}")
