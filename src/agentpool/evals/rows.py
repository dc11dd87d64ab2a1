"""The rows of a dataset's file, each with its line. A row that cannot be read is a `ValueError`."""

from __future__ import annotations

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, cast

import yaml

from agentpool.errors import InvalidRequest

logger = logging.getLogger(__name__)

FIELDS = ("input", "expected_output", "name", "split", "metadata")
ALIASES = {"inputs": "input", "expected": "expected_output", "expectedoutput": "expected_output"}
DELIMITERS = ",;\t|"
HEADER_WITHIN = 50

_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[\w+-]*\s*")
_INPUT_FIELD = re.compile(r"""(?:^|[-{\[,;\t|"'])\s*inputs?["']?\s*(?:[:,;\t|]|$)""", re.IGNORECASE)

Rows = Iterator[tuple[int, object]]


def field_name(header: str) -> str:
    name = re.sub(r"[\s_-]+", "_", header.strip().lower())
    return ALIASES.get(name, name)


def read_rows(path: Path) -> Rows:
    """Raises `InvalidRequest` if the file cannot be read at all."""
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InvalidRequest(f"{path}: a dataset's name must end in one of {', '.join(_READERS)}")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"{path}: cannot read this file: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # what a spreadsheet's plain "CSV" is on Windows
        logger.warning("%s is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", path)
        text = data.decode("cp1252", "replace")
    return reader(_unfenced(re.sub(r"\r+\n|\r", "\n", text)))


def _unfenced(text: str) -> str:
    """What is inside a Markdown fence that opens before the first case. Each line keeps its number."""
    lines = text.split("\n")
    fences = [index for index, line in enumerate(lines) if _FENCE.fullmatch(line) and not line[0].isspace()]
    if not fences:
        return text
    first, *later = fences
    if any(map(_INPUT_FIELD.search, lines[:first])):  # only the closing one was copied, or they are part of a case
        closes = not later and not any(map(str.strip, lines[first + 1 :]))
        return "\n".join(lines[:first]) if closes else text
    return "\n" * (first + 1) + "\n".join(lines[first + 1 : later[-1] if later else None])


def _json(text: str) -> Rows:
    """A list of cases, or a map with one under `cases`."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        yield getattr(error, "lineno", 1), ValueError(f"this is not JSON ({getattr(error, 'msg', error)})")
        return
    cases: Any = cast("dict[str, Any]", document).get("cases") if isinstance(document, dict) else document
    if not isinstance(cases, list):
        yield 1, ValueError("this must be a list of cases, or a map with one under `cases`")
        return
    line, previous = 1, -1
    for case in cast("list[Any]", cases):
        start = _start_of(case, text, previous + 1)
        line, previous = line + text.count("\n", max(previous, 0), start), start
        yield line, case


def _start_of(case: object, text: str, after: int) -> int:
    """Where a case that is a map stands in a JSON text, for the line in an error."""
    decoder = json.JSONDecoder()
    for brace in re.compile("{").finditer(text, after) if isinstance(case, dict) else ():
        with suppress(ValueError):
            if decoder.raw_decode(text, brace.start())[0] == case:
                return brace.start()
    return after


def _jsonl(text: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                yield number, ValueError(f"this is not JSON ({getattr(error, 'msg', error)}); write one case a line")


def _csv(text: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    if not (found := _header(lines)):
        yield 1, ValueError("no row is a header with a column named input")
        return
    skipped, delimiter = found
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    header = [field_name(cell) for cell in _cells(lines[skipped], delimiter)]
    if twice := [name for name in header if name and header.count(name) > 1]:
        yield skipped + 1, ValueError(f"two columns are named {twice[0]}; keep one")
        return
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            yield line, ValueError('a quote is out of place or never closed; inside a quoted cell, write it as ""')
            return
        if cells is None:
            return
        if any(map(str.strip, cells)) and [field_name(cell) for cell in cells] != header:
            yield line, _row(header, cells, delimiter)


def _row(header: list[str], cells: list[str], delimiter: str) -> object:
    if len(cells) == 1 and _FENCE.fullmatch(cells[0]):
        return ValueError("this is a Markdown fence; keep only the rows of one table")
    named = len(header) - next(index for index, name in enumerate(reversed(header)) if name)
    if any(map(str.strip, cells[named:])):
        return ValueError(f"this row has more cells than the header; quote a cell that holds {delimiter!r}")
    return {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}


def _header(lines: list[str]) -> tuple[int, str] | None:
    """How many lines precede the header, and its delimiter: the first reading that names the most fields."""
    known: dict[tuple[int, str], int] = {}
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            if "input" in (names := {field_name(cell) for cell in _cells(line, delimiter)}):
                known[index, delimiter] = len(names.intersection(FIELDS))
    return max(known, key=known.__getitem__, default=None)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


class _Loader(yaml.SafeLoader):
    """Only what JSON would write is a number or a boolean, so that `no`, `007` and `2024-01-02` stay text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # pyright: ignore[reportIncompatibleVariableOverride]
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$"))
            for tag, pattern in {
                "null": "null|~|",
                "bool": "true|false",
                "int": "0|-?[1-9][0-9]*",
                "float": r"-?(?:0|[1-9][0-9]*)\.[0-9]+",
                "merge": "<<",
            }.items()
        ]
    }


def _yaml(text: str) -> Rows:
    try:
        loader: Any = _Loader(text)
        root: Any = loader.get_single_node()
        if isinstance(root, yaml.MappingNode):
            root = next((value for key, value in root.value if field_name(str(key.value)) == "cases"), root)
        if isinstance(root, yaml.SequenceNode):
            for node in root.value:
                yield node.start_mark.line + 1, _constructed(loader, node)
        elif root is not None:
            yield root.start_mark.line + 1, ValueError("this must be a list of cases, or a map with one under `cases`")
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        yield mark.line + 1 if mark else 1, ValueError(f"this is not YAML: {getattr(error, 'problem', error)}")


def _constructed(loader: Any, node: yaml.Node) -> object:
    try:
        return loader.construct_object(node, deep=True)
    except (AttributeError, LookupError, ValueError):  # PyYAML checks no value that has a tag
        return ValueError("a value does not fit its tag, such as !!int; leave the tag out")


_READERS: dict[str, Callable[[str], Rows]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".yml": _yaml,
    ".yaml": _yaml,
}
