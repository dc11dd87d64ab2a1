"""A tiny soak holds, and its checks notice evidence that has been tampered with."""

from copy import copy, deepcopy

import pytest

from tests.soak.__main__ import soak
from tests.soak.checks import violations

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    return soak(tmp_path_factory.mktemp("soak"), faults=8, seed=1, databases=["sqlite", "postgres"], pools_each=1)


def test_a_few_faults_on_each_database_violate_nothing(evidence):
    assert [line for each in evidence for line in violations(each)] == []
    assert all(each.runs for each in evidence)


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda seen, run, order: seen.runs.pop(run["prompt"]), "it has 0 runs"),
        (lambda seen, run, order: run.update(status="queued"), "still queued"),
        (lambda seen, run, order: run.update(output="half"), "which the model did not say"),
        (lambda seen, run, order: seen.effects[order].append(("receipt-2", 0)), "was paid 2 times"),
        (lambda seen, run, order: seen.effects.pop(order), "its receipts are []"),
        (lambda seen, run, order: seen.endings[run["prompt"]].append("failed"), "its events end it as"),
        (lambda seen, run, order: seen.charges.clear(), "the ledger lacks"),
        (lambda seen, run, order: seen.budgets.update(ann={"spent": 2, "limit": 1}), "ann spent $2 of $1"),
    ],
)
def test_the_checks_can_fail(evidence, tamper, complaint):
    original, name, order = next(
        (each, name, order.name)
        for each in evidence
        for name, (run, *_) in each.runs.items()
        for order in each.pool.jobs[name].orders
        if f"{order.name}=receipt" in (run["output"] or "")
    )
    seen = copy(original)
    vars(seen).update({key: deepcopy(value) for key, value in vars(original).items() if key != "pool"})
    tamper(seen, seen.runs[name][0], order)
    assert any(complaint in line for line in violations(seen))
