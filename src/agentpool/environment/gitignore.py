"""What the `.gitignore` files around a folder leave out of a search."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from agentpool.environment.files import lines_of, read_text
from agentpool.errors import InvalidRequest


@dataclass(frozen=True, slots=True)
class IgnoreRules:
    specs: tuple[tuple[Path, GitIgnoreSpec], ...] = ()
    """Each with the folder that it is for. The first that names a path decides."""

    @classmethod
    def above(cls, start: Path, root: Path) -> IgnoreRules:
        """Those of the folders above `start`, up to its repository's top or, outside one, to `root`.

        A file that ignores `start` itself does not count, since that folder was asked for.
        """
        folders = [start, *start.parents]
        top = next((folder for folder in folders if os.path.lexists(folder / ".git")), root)
        rules = cls()
        for folder in reversed(folders[1 : folders.index(top) + 1]):
            rules = rules.entering(folder)
        return cls(tuple(spec for spec in rules.specs if not cls((spec,)).ignores(start, is_folder=True)))

    def entering(self, folder: Path) -> IgnoreRules:
        lines = [line for name in (".git/info/exclude", ".gitignore") for line in _patterns_in(folder / name)]
        return IgnoreRules(((folder, GitIgnoreSpec.from_lines(lines)), *self.specs)) if lines else self

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        for folder, spec in self.specs:
            if (verdict := spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include) is not None:
                return verdict
        return False


def _patterns_in(file: Path) -> list[str]:
    """Git, too, passes over a file that it cannot read and a line that is no pattern."""
    patterns: list[str] = []
    with suppress(InvalidRequest):
        for line in lines_of(read_text(file) or ""):
            with suppress(ValueError):
                GitIgnoreSpec.from_lines([line])
                patterns.append(line)
    return patterns
