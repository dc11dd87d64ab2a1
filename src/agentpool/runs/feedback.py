"""Users' ratings and corrections of runs, and their export as an evaluation dataset."""

from __future__ import annotations

import json
from typing import Any

from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store import feedback
from agentpool.store.database import Database
from agentpool.store.feedback import Feedback, FeedbackQuery, FeedbackTotals

GOOD_RATING = 4
"""With at least this rating, an uncorrected answer is exported as the expected output."""


class FeedbackService:
    """An admin sees all feedback in the workspace. Anyone else sees only their own."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def give(self, caller: Caller, run_id: str, fields: dict[str, Any]) -> tuple[Feedback, bool]:
        """Create or update the caller's feedback on a run. Returns it, and whether it is new."""
        given = {name: value for name, value in fields.items() if name in feedback.EDITABLE_FIELDS}
        return await self._database.write(feedback.save, caller, run_id, given)

    async def get(self, caller: Caller, feedback_id: str) -> Feedback:
        return await self._database.read(feedback.get, caller, feedback_id)

    async def delete(self, caller: Caller, feedback_id: str) -> None:
        await self._database.write(feedback.delete, caller, feedback_id)

    async def recent(self, caller: Caller, query: FeedbackQuery, *, after: str | None, limit: int) -> Page[Feedback]:
        return await self._database.read(feedback.recent, caller, query, after=after, limit=limit)

    async def totals(self, caller: Caller, query: FeedbackQuery) -> list[FeedbackTotals]:
        return await self._database.read(feedback.totals, caller, query)

    async def export(self, caller: Caller, query: FeedbackQuery) -> str:
        """JSONL with a case for each run whose expected output is known, oldest first. The latest correction wins."""
        chosen: dict[str, Feedback] = {}
        after = None
        while True:
            page = await self.recent(caller, query, after=after, limit=500)
            for item in filter(_has_expected_output, page.items):
                if chosen.setdefault(item.run_id, item).correction is None and item.correction is not None:
                    chosen[item.run_id] = item
            if (after := page.next) is None:
                return "".join(json.dumps(_as_case(item)) + "\n" for item in reversed(chosen.values()))


def _has_expected_output(item: Feedback) -> bool:
    confirmed = item.output is not None and (item.rating or 0) >= GOOD_RATING
    return bool(item.input.strip()) and (item.correction is not None or confirmed)


def _as_case(item: Feedback) -> dict[str, Any]:
    metadata = {
        "agent": item.agent,
        "prompt_version": item.prompt_version,
        "rating": item.rating,
        "comment": item.comment,
    }
    return {
        "name": item.run_id,
        "input": item.input,
        "expected_output": item.output if item.correction is None else item.correction,
        "metadata": {key: value for key, value in metadata.items() if value is not None},
    }
