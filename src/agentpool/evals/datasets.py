"""Evaluation cases, their train and test splits, and the readers for JSONL, JSON, CSV and YAML files."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

import yaml

from agentpool.errors import InvalidRequest
from agentpool.manifest.document import read_text_file
from agentpool.manifest.values import closest_match
from agentpool.messages import Message, Text, as_json, as_list, parse_if_json

Split = Literal["train", "test"]
TEST_SHARE = 0.3
_MAX_ERRORS = 20
_FIELDS = ("input", "expected_output", "name", "split", "metadata")
_ALIASES = {"inputs": "input", "expected": "expected_output", "expectedoutput": "expected_output"}
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
"""How many lines of a CSV file are searched for its header."""

_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[\w+-]*\s*")
_INPUT_FIELD = re.compile(r"""(?:^|[-{\[,;\t|"'])\s*inputs?["']?\s*(?:[:,;\t|]|$)""", re.IGNORECASE)

Rows = Iterator[tuple[int, object]]
"""A file's rows with their line numbers. An unreadable row is a `ValueError`, so that all can be reported at once."""


@dataclass(frozen=True, slots=True)
class Case:
    """One input, with its expected output."""

    input: Any
    expected_output: Any = None
    name: str = ""
    split: Split | None = None
    metadata: dict[str, Any] = field(default_factory=dict[str, Any])

    @classmethod
    def parse(cls, row: object) -> Self:
        """Build a case from a file's row. Unknown keys go into `metadata`. Raises `ValueError`."""
        if not isinstance(row, Mapping):
            raise ValueError('a case is a map, such as {"input": "2+2", "expected_output": "4"}')
        given = _normalise_keys(cast("Mapping[object, Any]", row))
        known = {key: value for key in _FIELDS if not _is_blank(value := given.pop(key, None))}
        if "input" not in known:
            raise ValueError("this case has no input")
        CaseConversation.parse(known["input"])
        if "expected_output" not in known and not _is_blank(ideal := given.pop("ideal", None)):
            answers = cast("list[Any]", ideal) if isinstance(ideal, list) else [ideal]
            known["expected_output"] = next(iter(answers), None)
            given["alternatives"] = answers[1:] or None
        split = str(known["split"]).strip().lower() if "split" in known else None
        if split not in ("train", "test", None):
            raise ValueError(f"the split must be train, test or empty, not {known['split']!r}")
        extra = {key: value for key, value in given.items() if not _is_blank(value)}
        metadata = _parse_metadata(known.get("metadata", {})) | extra
        return cls(known["input"], known.get("expected_output"), str(known.get("name", "")).strip(), split, metadata)

    @property
    def right_answers(self) -> list[Any]:
        """The expected output, followed by those in `metadata.alternatives`."""
        alternatives = as_list(parse_cell(self.metadata.get("alternatives")))
        return [] if self.expected_output is None else [self.expected_output, *alternatives]

    @property
    def key(self) -> bytes:
        """A hash of the input that does not depend on the file format or on whitespace."""
        value = as_json(parse_cell(self.input))
        text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, sort_keys=True)
        return hashlib.sha256(unicodedata.normalize("NFC", text).encode()).digest()


class Dataset:
    """Cases, each with a name and a split.

    A case without a split gets one from the hash of its input. It keeps that split as the dataset grows or is
    reordered, and cases with the same input share a split.
    """

    def __init__(self, cases: Iterable[Case | Mapping[str, Any]], *, test_share: float = TEST_SHARE) -> None:
        """Raises `InvalidRequest`."""
        if not 0 <= test_share <= 1:
            raise InvalidRequest(f"The test share must be between 0 and 1, not {test_share}.")
        given = _parse_cases((f"case {number}", case) for number, case in enumerate(cases, 1))
        chosen: dict[bytes, Split] = {case.key: case.split for case in given if case.split}

        def split_of(key: bytes) -> Split:
            return chosen.get(key) or ("test" if int.from_bytes(key[:4]) < test_share * 2**32 else "train")

        self.cases = tuple(
            replace(case, name=case.name or f"case {number}", split=case.split or split_of(case.key))
            for number, case in enumerate(given, 1)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, test_share: float = TEST_SHARE) -> Self:
        """Read a JSONL, JSON, CSV or YAML file. Raises `InvalidRequest`, which gives the line of each bad row."""
        if not (cases := _parse_cases((f"{path}:{line}", row) for line, row in _read_rows(Path(path)))):
            raise InvalidRequest(f"{path}: there are no cases in this file")
        return cls(cases, test_share=test_share)

    @property
    def train(self) -> Dataset:
        return Dataset(case for case in self if case.split == "train")

    @property
    def test(self) -> Dataset:
        return Dataset(case for case in self if case.split == "test")

    def __iter__(self) -> Iterator[Case]:
        return iter(self.cases)

    def __len__(self) -> int:
        return len(self.cases)


@dataclass(frozen=True, slots=True)
class CaseConversation:
    """A case's input that is a list of chat messages, as in OpenAI's evals."""

    instructions: str | None
    messages: tuple[Message, ...]

    @classmethod
    def parse(cls, value: Any) -> Self | None:
        """Returns None for any other input. Raises `ValueError` for messages that cannot be sent."""
        items = as_list(parse_if_json(value))
        if not any(map(_is_message, items)):
            return None
        instructions: list[str] = []
        messages: list[Message] = []
        for number, item in enumerate(as_json(items), 1):
            role = item["role"] if _is_message(item) and not item.get("tool_calls") else None
            if role in ("system", "developer"):
                instructions.append(_message_text(item["content"], number))
            elif role in ("user", "assistant"):
                messages.append(Message(role, (Text(_message_text(item["content"], number)),)))
            else:
                raise ValueError(f"message {number} must be a text with the role system, developer, user or assistant")
        if not messages:  # some datasets put the whole task into a system message
            return cls(None, (Message.user(*instructions),))
        if messages[-1].role != "user":
            raise ValueError("the last message must be the user's; put the answer in expected_output")
        return cls("\n\n".join(instructions) or None, tuple(messages))


def parse_cell(value: Any) -> Any:
    """Parse a string as JSON if possible, or else strip it. Other values are returned unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_constant=str)
    except (ValueError, RecursionError):
        return value.strip()


def _parse_cases(rows: Iterable[tuple[str, object]]) -> list[Case]:
    cases: list[Case] = []
    errors: list[str] = []
    for place, row in rows:
        try:
            if isinstance(row, ValueError):
                raise row
            cases.append(row if isinstance(row, Case) else Case.parse(row))
        except ValueError as error:
            errors.append(f"{place}: {error}")
    if len(errors) > _MAX_ERRORS:
        errors[_MAX_ERRORS:] = [f"and {len(errors) - _MAX_ERRORS} more"]
    if errors:
        raise InvalidRequest("\n".join(errors))
    return cases


def _normalise_keys(row: Mapping[object, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in row.items():
        if (name := _field_name(str(key))) in given:
            raise ValueError(f"{name} is given twice; keep one")
        given[name] = value
    for name in given.keys() - _FIELDS:
        if (intended := closest_match(name, ["input", "expected_output", "split"])) and intended not in given:
            raise ValueError(f"{name!r} is not a field of a case; did you mean {intended!r}?")
    return given


def _parse_metadata(value: Any) -> dict[str, Any]:
    if not isinstance(value := parse_cell(value), dict):
        raise ValueError('metadata must be a map, such as {"topic": "refunds"}')
    return cast("dict[str, Any]", value)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and "content" in item


def _message_text(content: Any, number: int) -> str:
    texts: list[str] = []
    for part in cast("list[Any]", content) if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError(f"the content of message {number} must be text")
    return "\n\n".join(texts)


def _field_name(header: str) -> str:
    name = re.sub(r"[\s_-]+", "_", header.strip().lower())
    return _ALIASES.get(name, name)


def _read_rows(path: Path) -> Rows:
    """Raises `InvalidRequest` if the file cannot be read at all."""
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InvalidRequest(f"{path}: a dataset's name must end in one of {', '.join(_READERS)}")
    try:
        text = read_text_file(path)
    except OSError as error:
        raise InvalidRequest(f"{path}: cannot read this file: {error.strerror}") from None
    except UnicodeError:
        raise InvalidRequest(f"{path}: this is not text; save it as UTF-8") from None
    return reader(_strip_code_fence(text))


def _strip_code_fence(text: str) -> str:
    """Remove a Markdown code fence around the cases, keeping the line numbers."""
    lines = text.split("\n")
    fences = [index for index, line in enumerate(lines) if _FENCE.fullmatch(line) and not line[0].isspace()]
    if not fences:
        return text
    first, *later = fences
    if any(map(_INPUT_FIELD.search, lines[:first])):  # only a closing fence, or fences inside a case
        closes = not later and not any(map(str.strip, lines[first + 1 :]))
        return "\n".join(lines[:first]) if closes else text
    return "\n" * (first + 1) + "\n".join(lines[first + 1 : later[-1] if later else None])


def _read_json(text: str) -> Rows:
    """Read a list of cases, or a map with such a list under `cases`."""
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
        start = _find_offset(case, text, previous + 1)
        line, previous = line + text.count("\n", max(previous, 0), start), start
        yield line, case


def _find_offset(case: object, text: str, after: int) -> int:
    """The offset of a case's object in the JSON text, from which its line number is computed."""
    decoder = json.JSONDecoder()
    for brace in re.compile("{").finditer(text, after) if isinstance(case, dict) else ():
        with suppress(ValueError):
            if decoder.raw_decode(text, brace.start())[0] == case:
                return brace.start()
    return after


def _read_jsonl(text: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # concatenated files keep their byte order marks
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                yield number, ValueError(f"this is not JSON ({getattr(error, 'msg', error)}); write one case a line")


def _read_csv(text: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    if not (found := _find_header(lines)):
        yield 1, ValueError("no row is a header with a column named input")
        return
    skipped, delimiter = found
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    header = [_field_name(cell) for cell in _split_cells(lines[skipped], delimiter)]
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        yield skipped + 1, ValueError(f"two columns are named {duplicates[0]}; keep one")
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
        if any(map(str.strip, cells)) and [_field_name(cell) for cell in cells] != header:
            yield line, _csv_row(header, cells, delimiter)


def _csv_row(header: list[str], cells: list[str], delimiter: str) -> object:
    if len(cells) == 1 and _FENCE.fullmatch(cells[0]):
        return ValueError("this is a Markdown fence; keep only the rows of one table")
    named = len(header) - next(index for index, name in enumerate(reversed(header)) if name)
    if any(map(str.strip, cells[named:])):
        return ValueError(f"this row has more cells than the header; quote a cell that holds {delimiter!r}")
    return {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The index and delimiter of the header line: the first candidate that names the most known fields."""
    known: dict[tuple[int, str], int] = {}
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        for delimiter in _DELIMITERS:
            if "input" in (names := {_field_name(cell) for cell in _split_cells(line, delimiter)}):
                known[index, delimiter] = len(names.intersection(_FIELDS))
    return max(known, key=known.__getitem__, default=None)


def _split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


class _JsonScalarLoader(yaml.SafeLoader):
    """Resolves only JSON's spellings as numbers and booleans, so that `no`, `007` and `2024-01-02` stay text."""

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


def _read_yaml(text: str) -> Rows:
    try:
        loader: Any = _JsonScalarLoader(text)
        root: Any = loader.get_single_node()
        if isinstance(root, yaml.MappingNode):
            root = next((value for key, value in root.value if _field_name(str(key.value)) == "cases"), root)
        if isinstance(root, yaml.SequenceNode):
            for node in root.value:
                yield node.start_mark.line + 1, _construct_row(loader, node)
        elif root is not None:
            yield root.start_mark.line + 1, ValueError("this must be a list of cases, or a map with one under `cases`")
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        yield mark.line + 1 if mark else 1, ValueError(f"this is not YAML: {getattr(error, 'problem', error)}")


def _construct_row(loader: Any, node: yaml.Node) -> object:
    try:
        return loader.construct_object(node, deep=True)
    except (AttributeError, LookupError, ValueError):  # PyYAML does not validate tagged values
        return ValueError("a value does not fit its tag, such as !!int; leave the tag out")


_READERS: dict[str, Callable[[str], Rows]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".yml": _read_yaml,
    ".yaml": _read_yaml,
}
