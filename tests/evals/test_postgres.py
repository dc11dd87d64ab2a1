"""The queries of feedback and of a split give the same on PostgreSQL."""

import json

import pytest

from agentpool import AgentPool
from agentpool.service import FeedbackQuery

MANIFEST = {"agents": {"desk": {"model": "scripted", "prompt_versions": {"versions": {"a": "A."}, "split": {"a": 1}}}}}


@pytest.mark.slow
async def test_feedback_is_changed_totalled_and_exported(postgres):
    async with AgentPool(MANIFEST, db=postgres.new_database()) as pool:
        feedback, caller = pool.service.feedback, pool.service.local_caller
        one, two = [await pool["desk"].run(text, session_id="s") for text in ("one", "two")]
        for reply, given in ((one, {"rating": 1}), (two, {"rating": 2}), (one, {"correction": "1\0", "comment": "\0"})):
            await feedback.give(caller, reply.run_id, given)
        (total,) = await feedback.totals(caller, FeedbackQuery(agent="desk"))
        assert (total.prompt_version, total.count, total.mean_rating, total.corrections) == ("a", 2, 1.5, 1)
        assert json.loads(await feedback.export(caller, FeedbackQuery(corrected=True)))["expected_output"] == "1\0"
        assert await feedback.totals(caller, FeedbackQuery(agent="\0")) == []
