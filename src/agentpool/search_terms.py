"""Turns text into the words that full-text indexes hold, alike for SQLite and PostgreSQL.

A word has only letters, digits and combining marks, so no text becomes query syntax. Indexes store these words:
after a change here, what was indexed must be indexed again.
"""

from __future__ import annotations

import re
import unicodedata
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

MAX_WORD_LENGTH = 64

_HAN = "\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# Scripts without spaces between words: Han, kana, Thai, Lao, Myanmar and Khmer. Hangul joins particles to its words.
_UNSPACED = (
    f"{_HAN}\u3041-\u3096\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece"
    "\u1000-\u103f\u1780-\u17d3\uac00-\ud7a3"
)
_IS_HAN = re.compile(f"[{_HAN}]")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_ASCII_WORD = re.compile("[a-z0-9]+")
_OPTIONAL = re.compile(
    "(?<=[a-z\u0370-\u03ff])[\u0300-\u036f]+"  # Latin and Greek accents
    "|[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f]"  # Hebrew and Arabic vowel marks
    "|[\u00ad\u200c\u200d\u2060\ufe00-\ufe0f]"  # soft hyphens, joiners and variation selectors
)

_ENGLISH_STOP_WORDS = """
    a about above after again against all also am an and any anyone anything are as at be because been before being
    below between both but by can could d did do does doing don down during each few for from further had has have
    having he her here hers him his how i if in into is it its itself just ll m may me might more most must my no nor
    not of off on once only or other our ours out over own please re s same shall she should so some such t than that
    the their theirs them then there these they this those through to too under until up ve very was we were what when
    where whether which while who whom why will with would you your yours
"""
_STOP_WORDS = {"english": frozenset(_ENGLISH_STOP_WORDS.split())}


def fold(text: str) -> str:
    """The text without the differences that a search ignores: case, width, ligatures and most accents."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", text).casefold())
    return unicodedata.normalize("NFC", _OPTIONAL.sub("", decomposed))


def words(text: str) -> list[str]:
    """The folded words in order. In a script without spaces each character is a word, so a phrase finds any part."""
    if text.isascii():
        return [run[:MAX_WORD_LENGTH] for run in _runs(text)]
    return [word for run in _runs(text) for word in (run if _IS_UNSPACED.match(run) else [run[:MAX_WORD_LENGTH]])]


def terms(text: str, language: str = "english") -> list[str]:
    """The terms that a text is ranked by: the stems of its words, and pairs of characters in unspaced scripts."""
    return [term for run in _runs(text) for term in _terms_of(run, language)]


def question_terms(question: str, language: str = "english") -> list[str]:
    """The terms of a question, without its stop words unless it has no others."""
    runs = _runs(question)
    meaningful = [run for run in runs if run not in _STOP_WORDS.get(language, ())]
    return [term for run in meaningful or runs for term in _terms_of(run, language)]


def languages() -> list[str]:
    """The languages that have a stemmer."""
    return sorted(_snowball().algorithms())


def _runs(text: str) -> list[str]:
    """The folded words, with each run of an unspaced script as one."""
    return (_ASCII_WORD if text.isascii() else _run_pattern()).findall(fold(text))


@cache
def _run_pattern() -> re.Pattern[str]:
    marks = "".join(mark for mark in map(chr, range(0x300, 0x10000)) if unicodedata.category(mark)[0] == "M")
    letter = rf"[^\W_{_UNSPACED}]"
    return re.compile(f"[{_UNSPACED}]+|{letter}(?:{letter}|[{marks}])*")


def _terms_of(run: str, language: str) -> list[str]:
    if run.isascii() or not _IS_UNSPACED.match(run):
        return [_stem(run[:MAX_WORD_LENGTH], language)]
    # A Han character is often a word by itself.
    return [*map("".join, pairwise(run)), *_IS_HAN.findall(run)] if len(run) > 1 else [run]


@lru_cache(maxsize=50_000)
def _stem(word: str, language: str) -> str:
    if not word.isalpha():
        return word
    return _snowball().stemmer(language).stemWord(word) or word  # a stemmer cannot be shared between threads


def _snowball() -> Any:
    import snowballstemmer  # slow to import  # pyright: ignore[reportMissingTypeStubs]

    return snowballstemmer
