import json

import pytest

from agentpool import AgentPool, AnswerNeeded, ManifestError, RunError, events
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import events_of, outcome_of, submit
from tests.support.upstream import Call, Hold, Output, Say, script

CODE = """
import json
from pathlib import Path

def noted(line):
    with Path(__file__).with_name("ledger.txt").open("a") as file:
        print(line, file=file)

def same(value): return value
def double(value): return value * 2
async def inc(value): return value + 1
def total(value): return sum(value.values())
def big(value): return value > 5
def broken(value): raise ValueError("no very-secret-key here")
def none(): pass

def deal(prompts):
    noted("deal")
    return prompts

def unpack(text):
    noted("unpack")
    return json.loads(text)

def again(value):
    noted("again")
    return Path(__file__).with_name("ledger.txt").read_text().count("again") < 2
"""


def graph(edges, keys="", **steps):
    """A graph `g`. A step is the name of a function in `CODE`, or its keys."""
    listed = [f"{{id: {name}, {step if ':' in step else f'function: own.{step}'}}}" for name, step in steps.items()]
    return f"graph: {{name: g, {keys} steps: [{', '.join(listed)}], edges: [{edges}]}}\n"


@pytest.fixture
def answer(start):
    async def answer(manifest, value):
        return (await (await start(manifest, CODE))["g"].run(value)).content

    return answer


async def test_steps_without_edges_run_in_order(answer):
    assert await answer(graph("", a="inc", b="double"), 1) == 4


async def test_a_join_waits_for_its_longer_branch_and_keeps_declared_order(answer):
    edges = "{from: start, to: [a, b]}, {from: a, to: c}, {from: [c, b], to: d}, {from: d, to: end}"
    joined = await answer(graph(edges, a="inc", b="double", c="inc", d="same"), 5)
    assert list(joined.items()) == [("c", 7), ("b", 10)]


@pytest.mark.parametrize(("value", "joined"), [(1, {"a": 2}), (5, {"a": 6, "b": 10}), (9, {"b": 18})])
async def test_a_join_does_not_wait_for_a_branch_that_was_not_taken(answer, value, joined):
    edges = """{from: start, to: a, condition: input < 7}, {from: start, to: b, condition: input > 3},
        {from: [a, b], to: end}"""
    assert await answer(graph(edges, a="inc", b="double"), value) == joined


async def test_branches_that_end_apart_all_reach_the_answer(answer):
    edges = "{from: start, to: [a, b]}, {from: a, to: end}, {from: b, to: end, transform: own.inc}"
    assert await answer(graph(edges, a="inc", b="double"), 5) == {"a": 6, "b": 11}


async def test_a_loop_around_a_fork_joins_anew_each_time(answer):
    edges = """{from: start, to: top}, {from: top, to: [a, b]}, {from: [a, b], to: sum},
        {from: sum, to: top, condition: output < 20}, {from: sum, to: end, condition: output >= 20}"""
    assert await answer(graph(edges, top="same", a="inc", b="double", sum="total"), 1) == 40


MAP = graph("{from: start, to: a, map: true}, {from: a, to: b}, {from: b, to: end}", a="inc", b="same")


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(
    ("items", "result"), [([], []), (list(range(25)), list(range(1, 26))), ("[1]", [2]), ({"n": 1, "of": [4]}, [5])]
)
async def test_a_map_gives_a_list_in_the_order_of_its_items(answer, items, result):
    assert await answer(MAP, items) == result


async def test_a_map_works_on_ten_items_at_once(start, upstream):
    pool = await start(graph("{from: start, to: a, map: true}, {from: a, to: end}", a="agent: alpha"))
    holds = [Hold(str(number), "") for number in range(11)]
    run = await submit(pool, json.dumps([script(hold) for hold in holds]), "g")
    await async_wait_until(lambda: sum(map(upstream.is_holding, holds)) >= 10)
    for hold in reversed(holds):
        upstream.release(hold)
    seen = await events_of(pool, run)
    kinds = [event.type for event in seen]
    assert kinds[: kinds.index("step_finished")].count("step_started") == 10
    assert seen[-1].reply.content == list(map(str, range(11)))


def guarded(condition):
    return graph(f"{{from: start, to: a}}, {{from: a, to: end, condition: {condition}}}", a="same")


@pytest.mark.sample(size=4)
@pytest.mark.parametrize(
    ("manifest", "value", "code", "words"),
    [
        (MAP, "words", "invalid_input", "from start to a failed: `map` needs a list"),
        (MAP, list(range(101)), "limit_exceeded", "max_steps of 100"),
        (guarded("output > 1"), 1, "misconfigured", "dead end after a"),
        (guarded("output.ok"), "text", "misconfigured", "`output.ok` cannot be evaluated"),
        (guarded("output"), "text", "misconfigured", "neither true nor false"),
        (guarded("{type: match, field: ok, value: 1}"), "text", "misconfigured", "no field 'ok'"),
        (graph("", a="broken"), 1, "internal", "In g, a failed: own.broken raised ValueError"),
        (graph("", a="agent: alpha, prompt_template: '{{ inptu }}'"), 1, "misconfigured", "'inptu' is undefined"),
        (graph("", a="agent: alpha, prompt_template: '{{ input.__class__ }}'"), 1, "misconfigured", "unsafe"),
        (
            graph("{from: start, to: a}, {from: a, to: [a, end]}", "max_steps: 3,", a="inc"),
            1,
            "limit_exceeded",
            "max_steps of 3",
        ),
        (
            graph(
                "{from: start, to: end}, {from: start, to: a, condition: 'false'}, {from: a, to: end}",
                "output: a,",
                a="inc",
            ),
            1,
            "misconfigured",
            "without running a",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
async def test_a_graph_that_cannot_answer_says_why(answer, manifest, value, code, words):
    with pytest.raises(RunError, match=words) as raised:
        await answer(manifest, value)
    assert raised.value.failure.code == code
    assert "very-secret-key" not in str(raised.value)


@pytest.mark.parametrize(
    ("condition", "passes", "fails"),
    [
        ("{type: match, field: a.b, value: 1}", {"a": {"b": 1}}, {"a": {"b": 2}}),
        ("{type: word_match, words: [red, Blue], mode: all}", "RED and blue", "red"),
        ("{type: jinja2, template: '{{ output.items > 1 }}'}", {"items": 2}, {"items": 1}),
        ("{type: and, conditions: [output < 9, {type: callable, predicate: own.big}]}", 6, 5),
        ("{type: or, conditions: [steps.a == 1, {type: time, duration: 1h}, {type: cost, max_cost: 1}]}", 1, 2),
    ],
)
async def test_each_kind_of_condition_tells_outputs_apart(start, condition, passes, fails):
    pool = await start(guarded(condition), CODE)
    assert (await pool["g"].run(passes)).content == passes
    with pytest.raises(RunError, match="dead end"):
        await pool["g"].run(fails)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (graph("", a="gone"), "has no 'gone'"),
        (graph("", a="none"), "must be a function of one value"),
        (guarded("{type: or, conditions: [{type: callable, predicate: own.gone}]}"), "has no 'gone'"),
        (graph("{from: start, to: a}, {from: a, to: end, map: true}", a="inc"), "'end' is no step"),
    ],
)
def test_a_graph_that_could_not_run_is_refused_at_its_line(write, manifest, words):
    config = write(manifest, CODE)
    with pytest.raises(ManifestError, match=words) as raised:
        AgentPool(config)
    (problem,) = raised.value.problems
    assert config.read_text().splitlines()[problem.line - 1] == manifest.splitlines()[-1]


async def test_a_draft_is_revised_until_the_critic_accepts_it(start):
    pool = await start("""
        teams: {brief: {mode: sequential, members: [alpha, beta]}}
        graph:
          name: polish
          max_steps: 12
          output: draft
          steps:
            - id: draft
              agent: brief
              prompt_template: "{% if steps.check %}Mend: {{ steps.check.notes }} {% endif %}{{ input }}"
            - {id: check, agent: critic}
          edges:
            - {from: start, to: draft}
            - {from: draft, to: check}
            - {from: check, to: draft, condition: "!output.ok"}
            - {from: check, to: end, condition: output.ok}
    """)
    notes = script(critic=[Output({"ok": True, "notes": ""})])
    prompt = script(critic=[Output({"ok": False, "notes": notes})])
    reply = await pool["polish"].run(prompt)
    assert (reply.content, reply.usage.requests) == (f"beta says: alpha says: Mend: {notes} {prompt}", 6)


async def test_a_loop_around_a_map_around_a_team_resumes_in_new_pools(write, tmp_path):
    edges = """{from: start, to: deal}, {from: deal, to: work, map: true, transform: own.unpack},
        {from: work, to: deal, condition: {type: callable, predicate: own.again}}, {from: work, to: end}"""
    manifest = graph(edges, deal="function: own.deal, prompt_template: '{{ input }}'", work="agent: panel")
    config = write(manifest + "teams: {panel: {mode: parallel, members: [alpha, beta]}}", CODE)
    prompts = [
        script(alpha=[Call("refund", order_id=n), Say("{result}")], beta=[Call("pay", order_id=-n), Say("paid")])
        for n in (1, 2)
    ]
    async with AgentPool(config) as pool:
        run = await submit(pool, json.dumps(prompts), "g")
        waiting = (await outcome_of(pool, run)).interrupts
    reply, approved = None, []
    while reply is None:
        async with AgentPool(config) as pool:
            approved.append(waiting[-1].arguments["order_id"])
            try:
                reply = await pool.approve(waiting[-1].id)
                seen = await events_of(pool, run, until=events.Ending)
            except AnswerNeeded as needed:
                waiting = needed.interrupts
    assert sorted(approved) == [1, 1, 2, 2]
    assert reply.content == [f"## alpha\n\nrefunded order {n}\n\n## beta\n\npaid" for n in (1, 2)]
    each_time = ["deal", "unpack", "refund 1", "refund 2", "refund -1", "refund -2", "again"]
    assert sorted(shop.ledger(tmp_path)) == sorted(each_time * 2)
    done = [e.path for e in seen if isinstance(e, events.StepFinished) and e.status == "completed"]
    assert len(done) == len(set(done)) == 14
    assert reply.usage.requests == 16


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(
    "edges",
    [
        "{from: start, to: [a, b]}, {from: [a, b], to: end}",
        "{from: start, to: [a, b]}, {from: a, to: end}, {from: b, to: end}",
        "{from: start, to: b}, {from: b, to: a}, {from: a, to: end, transform: own.same}",
        "{from: start, to: b}, {from: b, to: a, transform: own.listed, map: true}, {from: a, to: end}",
    ],
)
async def test_a_graph_reports_the_stop_reason_of_a_truncated_step(start, edges):
    pool = await start(graph(edges, a="agent: alpha", b="same"), CODE + "def listed(value): return [value]")
    assert (await pool["g"].run(script(Say("half", finish_reason="length")))).stop_reason == "max_tokens"
