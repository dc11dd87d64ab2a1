"""A manifest in which every scripted reply costs one cent, and what its ledger holds."""

from agentpool.requests import Caller
from agentpool.spend.reports import parse_groups
from agentpool.store.ledger import UsageQuery
from tests.support.runs import LOCAL

CENT = 0.01
PRICE = {"input": 0, "output": 2000}
ADA, BOB = Caller("ada"), Caller("bob")


def model(name, **settings):
    return {"identifier": f"openai:{name}", "base_url": "${UPSTREAM_URL}", "price": PRICE, "max_tokens": 5, **settings}


def manifest(budgets=None, **more):
    return {
        "server": {"drain_timeout": 0},
        "limits": {"budgets": budgets or {}},
        "resilience": {"retry": {"attempts": 2, "initial_delay": 0}, "circuit_breaker": {"failures": 1000}},
        "agents": {"desk": {"model": model("desk")}},
        **more,
    }


async def usage(pool, group_by, *fields, caller=LOCAL, **query):
    """The report as a map from each group to some of its fields."""
    groups = parse_groups(group_by)
    page = await pool.service.usage.totals(caller, UsageQuery(group_by=groups, **query))
    return {
        " ".join(str(getattr(item, name)) for name in groups): tuple(getattr(item, name) for name in fields)
        for item in page.items
    }
