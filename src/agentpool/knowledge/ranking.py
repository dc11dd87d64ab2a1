"""Ranks chunks by their words, with BM25, and merges that ranking with those by vectors.

The database only proposes candidates. They are scored here, so SQLite and PostgreSQL give the same scores.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, chain, pairwise

from sqlalchemy import Connection

from agentpool.store import knowledge
from agentpool.store.knowledge import MAX_RANKED, StoredChunk

CANDIDATES = 100
MAX_TERMS = 32
"""Of a longer question, the rarest terms count."""

_MAX_COUNTED = 10 * MAX_RANKED
"""The most index entries that the database reads to rank candidates. The commonest terms are left out."""
_K1, _B = 1.5, 0.75
_PAIR_DISTANCE, _PAIR_SHARE = 3, 0.15
_RANK_OFFSET = 60


def rank_by_words(connection: Connection, questions: Mapping[str, Sequence[str]]) -> dict[StoredChunk, float]:
    """Score the best chunks of some bases, as if they were one. `questions` has the question's terms for each base."""
    statistics = {base: knowledge.statistics(connection, base, set(terms)) for base, terms in questions.items()}
    if not (total := sum(each.chunks for each in statistics.values())):
        return {}
    mean_length = sum(each.length for each in statistics.values()) / total
    frequencies = sum((Counter(each.frequencies) for each in statistics.values()), Counter[str]())
    scores: dict[StoredChunk, float] = {}
    for base, (_, _, own) in statistics.items():
        rarest = sorted(own, key=lambda term: (own[term], term))[:MAX_TERMS]
        weights = {term: term_weight(frequencies[term], total) for term in rarest}
        numbers = _candidates(connection, base, {term: own[term] for term in rarest}, weights)
        pairs = {pair for pair in pairwise(questions[base]) if weights.keys() >= set(pair)}
        for chunk in knowledge.load_chunks(connection, numbers):
            scores[chunk] = bm25(chunk.terms.split(" "), weights, mean_length, pairs)
    return scores


def term_weight(frequency: int, total: int) -> float:
    """The inverse document frequency of a term that `frequency` of `total` texts have."""
    return math.log(1 + (total - frequency + 0.5) / (frequency + 0.5))


def bm25(
    terms: Sequence[str], weights: Mapping[str, float], mean_length: float, pairs: Collection[tuple[str, str]] = ()
) -> float:
    """A text's score. `pairs` are the question's neighbouring terms, which add to it where they stand close."""
    saturation = _K1 * (1 - _B + _B * len(terms) / mean_length)
    hits = [(place, term) for place, term in enumerate(terms) if term in weights]
    close = Counter((a, b) for (i, a), (j, b) in pairwise(hits) if j - i <= _PAIR_DISTANCE and (a, b) in pairs)
    weighted = [(weights[term], count) for term, count in Counter(term for _, term in hits).items()]
    weighted += [(_PAIR_SHARE * (weights[a] + weights[b]), count) for (a, b), count in close.items()]
    return sum(weight * count * (_K1 + 1) / (count + saturation) for weight, count in weighted)


def merge(
    rankings: Sequence[Mapping[StoredChunk, float]], embedded: Collection[str]
) -> list[tuple[StoredChunk, float]]:
    """The chunks and their scores, the best first. Several rankings are merged by reciprocal rank.

    A chunk of an `embedded` base is in two rankings, so each counts half.
    """
    if len(rankings) == 1:
        return _in_order(rankings[0])
    merged: dict[StoredChunk, float] = {}
    for ranking in rankings:
        for rank, (chunk, _) in enumerate(_in_order(ranking)):
            share = 0.5 if chunk.base in embedded else 1
            merged[chunk] = merged.get(chunk, 0) + share * _RANK_OFFSET / (_RANK_OFFSET + rank)
    return _in_order(merged)


def _in_order(scores: Mapping[StoredChunk, float]) -> list[tuple[StoredChunk, float]]:
    return sorted(scores.items(), key=lambda item: (-item[1], item[0].source, item[0].number))


def _candidates(
    connection: Connection, base: str, frequencies: Mapping[str, int], weights: Mapping[str, float]
) -> set[int]:
    """The numbers of the chunks that are worth scoring. `frequencies` has the rarest term first.

    Where too many chunks have some term, these are chunks with a rare term, and chunks with all of the next few.
    """
    terms = list(frequencies)

    def rarest(matches: int) -> list[str]:
        return terms[: max(sum(total <= matches for total in accumulate(frequencies.values())), 1)]

    def search(required: list[list[str]]) -> list[int]:
        counted = dict.fromkeys(chain(rarest(_MAX_COUNTED), *required))
        return knowledge.candidates(connection, base, required, {term: weights[term] for term in counted}, CANDIDATES)

    if (rare := rarest(MAX_RANKED)) == terms:
        return set(search([terms]) if terms else ())
    start = min(len(rare), len(terms) - 2)
    return {*search([rare]), *search([[term] for term in terms[start : start + 3]])}
