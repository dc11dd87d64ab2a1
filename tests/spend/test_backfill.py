"""The runs that the first release stored appear in the ledger."""

import json
from functools import partial

import pytest
from sqlalchemy import select

from agentpool.store import balances, ledger
from agentpool.store.ledger import UsageQuery
from agentpool.store.schema import EPOCH
from tests.store.test_migrations import connected, insert, released

pytestmark = pytest.mark.sample("new_store")

__all__ = ["released"]


async def test_past_runs_are_charged_to_their_members_and_models(released):
    with connected(released) as (connection, metadata):
        session, run, message = (
            dict(connection.execute(select(metadata.tables[name])).mappings().first())
            for name in ("sessions", "runs", "messages")
        )
    del run["number"], message["number"]

    def usage(requests, cost):
        return {"requests": requests, "input_tokens": 10 * requests, "output_tokens": 5 * requests, "cost": cost}

    def response(run_id, node, cost, text="Hello"):
        body = {"role": "assistant", "parts": [{"type": "text", "text": text}], "node": node, "model": "big"}
        return {
            **message,
            "session_id": "ses_x",
            "run_id": run_id,
            "body": json.dumps({**body, "usage": usage(1, cost)}),
        }

    ended = {
        **run,
        "session_id": "ses_x",
        "node": "team",
        "status": "completed",
        "ended_at": 1,
        "idempotency_key": None,
    }
    insert(released, "sessions", {**session, "id": "ses_x", "workspace": "shop", "user": "ada", "parent_id": None})
    insert(
        released,
        "runs",
        {**ended, "id": "run_a", "usage": json.dumps(usage(3, 0.75))},  # its third request was a summary
        {**ended, "id": "run_b", "usage": json.dumps(usage(2, None))},
    )
    insert(
        released,
        "messages",
        response("run_a", "clerk", 0.25, "NUL \0 and \\u0000"),
        response("run_a", "writer", 0.125),
        response("run_b", "clerk", 1e-06),
        response("run_b", "writer", None),
        response(None, "clerk", 0.25),  # a fork's copy
    )
    async with released.open() as database:
        report = partial(database.read, ledger.report, "shop")
        found = await report(UsageQuery(group_by=("user", "agent", "model")))
        assert [(i.user, i.agent, i.model, i.requests, i.input_tokens, i.cost, i.unpriced_requests) for i in found] == [
            ("ada", "team", None, 1, 10, 0.375, 0),
            ("ada", "clerk", "big", 2, 20, 0.250001, 0),
            ("ada", "writer", "big", 2, 20, 0.125, 1),
        ]
        assert await database.read(balances.spent_by_name, "shop", "user", EPOCH) == {"ada": 750_001_000}
        assert await database.read(ledger.report, "default", UsageQuery())
