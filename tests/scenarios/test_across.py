"""Sessions and approvals belong to no protocol."""

from itertools import permutations

import pytest

from tests.scenarios.stage import DRIVERS, unique


def pairs():
    """Without `--soak`, each protocol raises an approval for the next, and so answers one too."""
    names = list(DRIVERS)
    ring = set(zip(names, [*names[1:], names[0]], strict=True))
    for pair in permutations(names, 2):
        yield pytest.param(*pair, id="-to-".join(pair), marks=() if pair in ring else pytest.mark.soak)


@pytest.mark.parametrize("named_by", ["id", pytest.param("alias", marks=pytest.mark.soak)])
async def test_one_session_goes_through_every_protocol_and_each_turn_is_seen_once(stage, backend, named_by):
    alias, said = unique(), []
    session = alias
    for name in [*DRIVERS, *DRIVERS]:  # twice, so that each client comes back to turns that it has not seen
        prompt = f"{name} {unique()}"
        outcome = await (await stage.driver(name)).send(backend.agent, prompt, session)
        assert (outcome.status, outcome.text) == ("completed", f"desk says: {prompt}"), outcome
        assert stage.seen_with(prompt) == [*said, ("user", prompt)]
        said += [("user", prompt), ("assistant", outcome.text)]
        if named_by == "id":
            session = await stage.session_id(alias)
    assert await stage.stored(alias) == said


@pytest.mark.parametrize(("raised_on", "answered_on"), list(pairs()))
async def test_an_approval_from_one_protocol_is_answered_on_another(stage, backend, raised_on, answered_on):
    asker, answerer = await stage.driver(raised_on), await stage.driver(answered_on)
    refund = await stage.raise_refund(asker, backend.agent)
    outcome = await refund.answer_on(answerer)
    assert (outcome.status, outcome.text) == ("completed", refund.result), outcome
    if asker.holds_questions:
        outcome = await asker.rest_of_turn(refund.session)
        assert (outcome.status, outcome.text) == ("completed", refund.result), outcome
    assert (stage.times_run(refund), await stage.statuses(refund.session)) == (1, ["completed"])
