"""Cases, and their division into a train and a test split."""

from __future__ import annotations

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, cast

from agentpool.errors import InvalidRequest
from agentpool.evals.conversations import CaseConversation
from agentpool.evals.rows import FIELDS, field_name, read_rows
from agentpool.manifest.values import nearest
from agentpool.messages import as_json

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
        others = parsed(self.metadata.get("alternatives"))
        alternatives = cast("list[Any]", others) if isinstance(others, list) else []
        return [] if self.expected_output is None else [self.expected_output, *alternatives]

    @property
    def key(self) -> bytes:
        """The same for cases with the same input, in whichever format they were written."""
        value = as_json(parsed(self.input))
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


def parsed(value: Any) -> Any:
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
    if not isinstance(value := parsed(value), dict):
        raise ValueError('metadata must be a map, such as {"topic": "refunds"}')
    return cast("dict[str, Any]", value)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
