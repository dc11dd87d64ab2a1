"""Cases, and their division into a train and a test split.

The rows of a dataset's file, each with its line. A row that cannot be read is a `ValueError`.

A case's input that is a list of chat messages, as in OpenAI's evals.
"""

from __future__ import annotations

import csv
import hashlib
import io
import json
import logging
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
from agentpool.manifest.values import nearest
from agentpool.messages import Message, Text, as_json, parsed, well_formed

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


@dataclass(frozen=True, slots=True)
class CaseConversation:
    instructions: str | None
    messages: tuple[Message, ...]

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """None for any other input. Raises `ValueError` for messages that cannot be sent."""
        value = parsed(value)
        items = cast("list[Any]", value) if isinstance(value, list) else []
        if not any(map(_is_message, items)):
            return None
        instructions: list[str] = []
        messages: list[Message] = []
        for number, item in enumerate(items, 1):
            role = item["role"] if _is_message(item) and not item.get("tool_calls") else None
            if role in ("system", "developer"):
                instructions.append(_text_of(item["content"], number))
            elif role in ("user", "assistant"):
                messages.append(Message(role, (Text(_text_of(item["content"], number)),)))
            else:
                raise ValueError(f"message {number} must be a text with the role system, developer, user or assistant")
        if not messages:  # some datasets put the whole task into a system message
            return cls(None, (Message.user(*instructions),))
        if messages[-1].role != "user":
            raise ValueError("the last message must be the user's; put the answer in expected_output")
        return cls("\n\n".join(instructions) or None, tuple(messages))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and "content" in item


def _text_of(content: Any, number: int) -> str:
    texts: list[str] = []
    for part in cast("list[Any]", content) if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(well_formed(text))
            case _:
                raise ValueError(f"the content of message {number} must be text")
    return "\n\n".join(texts)


Split = Literal["train", "test"]

TEST_SHARE = 0.3
MISTAKES_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Case:
    input: Any
    expected_output: Any = None
    name: str = ""
    split: Split | None = None
    metadata: dict[str, Any] = field(default_factory=dict[str, Any])

    @classmethod
    def of(cls, row: object) -> Self:
        """A case from a row of a file. Further keys join its metadata. Raises `ValueError`."""
        if not isinstance(row, Mapping):
            raise ValueError('a case is a map, such as {"input": "2+2", "expected_output": "4"}')
        given = _by_field(cast("Mapping[object, Any]", row))
        known = {key: value for key in FIELDS if not _is_blank(value := given.pop(key, None))}
        if "input" not in known:
            raise ValueError("this case has no input")
        CaseConversation.of(known["input"])
        if "expected_output" not in known and not _is_blank(ideal := given.pop("ideal", None)):
            answers = cast("list[Any]", ideal) if isinstance(ideal, list) else [ideal]
            known["expected_output"] = next(iter(answers), None)
            given["alternatives"] = answers[1:] or None
        split = str(known["split"]).strip().lower() if "split" in known else None
        if split not in ("train", "test", None):
            raise ValueError(f"the split must be train, test or empty, not {known['split']!r}")
        further = {key: value for key, value in given.items() if not _is_blank(value)}
        metadata = _metadata(known.get("metadata", {})) | further
        return cls(known["input"], known.get("expected_output"), str(known.get("name", "")).strip(), split, metadata)

    @property
    def right_answers(self) -> list[Any]:
        """The expected output, and any that `metadata.alternatives` lists as equally right."""
        others = decoded(self.metadata.get("alternatives"))
        alternatives = cast("list[Any]", others) if isinstance(others, list) else []
        return [] if self.expected_output is None else [self.expected_output, *alternatives]

    @property
    def key(self) -> bytes:
        """The same for cases with the same input, in whichever format they were written."""
        value = as_json(decoded(self.input))
        text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, sort_keys=True)
        return hashlib.sha256(unicodedata.normalize("NFC", text).encode()).digest()


class Dataset:
    """Cases, each with a name and a split.

    A case without a split gets one from a hash of its input. So it stays there however the dataset grows or is
    sorted, and cases with the same input stay together.
    """

    def __init__(self, cases: Iterable[Case | Mapping[str, Any]], *, test_share: float = TEST_SHARE) -> None:
        """Raises `InvalidRequest`."""
        if not 0 <= test_share <= 1:
            raise InvalidRequest(f"The test share must be between 0 and 1, not {test_share}.")
        given = _cases((f"case {number}", case) for number, case in enumerate(cases, 1))
        chosen: dict[bytes, Split] = {case.key: case.split for case in given if case.split}

        def split_of(key: bytes) -> Split:
            return chosen.get(key) or ("test" if int.from_bytes(key[:4]) < test_share * 2**32 else "train")

        self.cases = tuple(
            replace(case, name=case.name or f"case {number}", split=case.split or split_of(case.key))
            for number, case in enumerate(given, 1)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, test_share: float = TEST_SHARE) -> Self:
        """Read a JSONL, CSV or YAML file. Raises `InvalidRequest`, which names each bad row by its line."""
        if not (cases := _cases((f"{path}:{line}", row) for line, row in read_rows(Path(path)))):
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


def decoded(value: Any) -> Any:
    """The value that a text holds as JSON, or else the text without the space around it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_constant=str)
    except (ValueError, RecursionError):
        return value.strip()


def _cases(rows: Iterable[tuple[str, object]]) -> list[Case]:
    cases: list[Case] = []
    mistakes: list[str] = []
    for place, row in rows:
        try:
            if isinstance(row, ValueError):
                raise row
            cases.append(row if isinstance(row, Case) else Case.of(row))
        except ValueError as error:
            mistakes.append(f"{place}: {error}")
    if len(mistakes) > MISTAKES_SHOWN:
        mistakes[MISTAKES_SHOWN:] = [f"and {len(mistakes) - MISTAKES_SHOWN} more"]
    if mistakes:
        raise InvalidRequest("\n".join(mistakes))
    return cases


def _by_field(row: Mapping[object, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in row.items():
        if (name := field_name(str(key))) in given:
            raise ValueError(f"{name} is given twice; keep one")
        given[name] = value
    for name in given.keys() - FIELDS:
        if (meant := nearest(name, ["input", "expected_output", "split"])) and meant not in given:
            raise ValueError(f"{name!r} is not a field of a case; did you mean {meant!r}?")
    return given


def _metadata(value: Any) -> dict[str, Any]:
    if not isinstance(value := decoded(value), dict):
        raise ValueError('metadata must be a map, such as {"topic": "refunds"}')
    return cast("dict[str, Any]", value)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
