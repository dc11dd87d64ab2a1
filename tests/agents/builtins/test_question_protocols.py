"""Answering the tool `question` through REST, Chat Completions and the command line."""

import httpx2
import openai
import pytest

from tests.support.daemon import DEADLINE, run_cli
from tests.support.upstream import Call, Calls, Say, script

pytestmark = pytest.mark.slow

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    tools: [{type: question}, {type: bash}]
"""
ASK = Call(
    "question", question="Which\ntea?", options=[{"label": "green"}, {"label": "black", "description": "strong"}]
)
PROMPT = script(ASK, Say("{result}"))


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(MANIFEST, "--protocol", "rest", "--protocol", "openai")


@pytest.fixture
def chat(daemon):
    def say(*texts, **headers):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        completion = client.chat.completions.create(model="desk", messages=messages, extra_headers=headers)
        return completion.choices[0].message.content

    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as client:
        yield say


def test_rest_answers_a_question_but_not_with_nothing(daemon):
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:
        run = rest.post("/agents/desk/invoke", json={"input": PROMPT}).json()
        (asked,) = rest.get("/interrupts", params={"session_id": run["session_id"]}).json()["items"]
        assert rest.post(f"/interrupts/{asked['id']}/answer", json={}).is_client_error
        answered = rest.post(f"/interrupts/{asked['id']}/answer", json={"value": "green"})
    assert answered.json()["output"] == "The user answered: green"


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(("reply", "value"), [("2", "black"), ("1, 2", '["green", "black"]'), ("reject", "reject")])
def test_the_next_chat_message_is_the_answer(chat, reply, value):
    asked = chat(PROMPT)
    assert asked.startswith("desk asks: Which tea? [1] green [2] black: strong")
    assert chat(PROMPT, asked, reply) == f"The user answered: {value}"


def test_a_chat_session_is_asked_for_approvals_first_and_then_the_question(chat):
    session = {"X-Session-Id": "both"}
    assert "Approval needed" in chat(script(Calls(ASK, Call("bash", command="echo hi")), Say("{results}")), **session)
    assert "desk asks" in chat("approve", **session)
    assert chat("mint", **session) == "The user answered: mint | hi"


@pytest.mark.soak
def test_the_chat_command_answers_what_the_run_command_left_waiting(daemon):
    waited = run_cli("run", daemon.config, "desk", PROMPT)
    command = waited.stderr.splitlines()[-1].split()
    assert (waited.returncode, command[:2]) == (1, ["agentpool", "chat"])
    assert "The user answered: green" in run_cli(*command[1:], input="1\n").stdout
