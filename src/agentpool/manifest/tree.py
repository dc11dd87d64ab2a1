"""A document whose every value remembers where it was written."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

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
