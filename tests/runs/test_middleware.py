"""What a run's record and its session's title keep of an input that middleware rewrote or refused."""

import pytest

from agentpool import MessageNode, Middleware, Refused
from tests.support.runs import LOCAL, outcome_of, submit

CARD = "4111 1111 1111 1111"


def redact(message, context):
    return message.text.replace(CARD, "[card]")


def refuse(message, context):
    if CARD in message.text:
        raise Refused("No card numbers.")


def crash(message, context):
    raise ValueError("The filter is down.")


class Echo(MessageNode):
    async def process(self, turn):
        return turn.input.text


class Relay(MessageNode):
    def __init__(self, member):
        super().__init__("desk")
        self.member = member

    async def process(self, turn):
        return await turn.call(self.member, turn.input, "member")


def guarded(*hooks, name="desk"):
    node = Echo(name)
    for hook in hooks:
        node.add_middleware(Middleware(before=hook))
    return node


async def stored_after(pool, text, **fields):
    run = await submit(pool, text, node="desk", **fields)
    await outcome_of(pool, run)
    session = await pool.service.sessions.get(LOCAL, run.session_id)
    return (await pool.service.runs.get(LOCAL, run.id)).prompt, session.title


@pytest.mark.parametrize(
    ("hooks", "stored"),
    [
        ([redact], ("Charge [card]", "Charge [card]")),
        ([lambda message, _: f"{message.text}!", redact], ("Charge [card]!", "Charge [card]!")),
        ([refuse], ("", None)),
        ([lambda message, _: f"{message.text}!", refuse], ("", None)),
        ([crash], ("", None)),
    ],
)
async def test_the_prompt_and_the_title_hold_what_the_hooks_let_through(open_pool, hooks, stored):
    pool = await open_pool(guarded(*hooks), manifest=None)
    assert await stored_after(pool, f"Charge {CARD}") == stored
    assert (await pool.service.sessions.search(LOCAL, CARD)).items == []


async def test_a_session_without_a_title_gets_that_of_the_first_input_that_passes(open_pool):
    pool = await open_pool(guarded(refuse), manifest=None)
    await pool.service.sessions.create(LOCAL, alias="s")
    assert await stored_after(pool, CARD, session="s") == ("", None)
    assert await stored_after(pool, "Hello", session="s") == ("Hello", "Hello")
    assert await stored_after(pool, CARD, session="s") == ("", "Hello")


async def test_the_hook_of_a_member_leaves_the_prompt_of_the_run_alone(open_pool):
    pool = await open_pool(Relay(guarded(redact, name="member")), manifest=None)
    assert await stored_after(pool, CARD) == (CARD, CARD)
