"""configs/support.yml, used as its page describes: by a site's back end, and by someone in finance."""

import shutil

import httpx2
import openai
import pytest

from tests.support.daemon import DEADLINE, wait_until
from tests.support.upstream import Call, Say, script, text_of
from tests.test_docs import ROOT, blocks, page_named

KEYS = {name: f"{name.lower()}-0123456789abcdef0123456789" for name in ("SITE_KEY", "FINANCE_KEY", "ADMIN_KEY")}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, tmp_path_factory, upstream):
    folder = shutil.copytree(ROOT / "configs", tmp_path_factory.mktemp("support") / "configs")
    config = folder / "support.yml"
    # The scripted provider speaks Chat Completions. At this price a request costs five cents.
    model = f'"openai:house", base_url: "{upstream.url}", price: {{input: 5000, output: 0}}'
    config.write_text(config.read_text().replace('"openai:gpt-6-luna"', model))
    return start_module_daemon(config, "--db", f"sqlite:///{folder}/test.db", env=KEYS)


@pytest.fixture
def ask(daemon):
    def ask(customer, session, prompt):
        messages, headers = [{"role": "user", "content": prompt}], {"X-Session-Id": session}
        reply = client.chat.completions.create(model="desk", user=customer, messages=messages, extra_headers=headers)
        return reply.choices[0].message.content

    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=KEYS["SITE_KEY"]) as client:
        yield ask


def calling(tool, **arguments):
    return script(Call(tool, **arguments), Say("{result}"))


def test_the_manuals_example_runs(daemon, monkeypatch, capsys):
    monkeypatch.setenv("SITE_KEY", KEYS["SITE_KEY"])
    names = {}
    exec(blocks(page_named("support"), "python")[0].replace("http://127.0.0.1:8000", daemon.url), names)
    names["client"].close()
    assert "Can I return the teapot" in capsys.readouterr().out


def test_the_desk_cites_the_handbook_and_remembers_only_this_customer(ask, upstream):
    assert "demo_handbook/returns.md" in ask("reader", "a", calling("search_knowledge", query="return a teapot"))
    ask("reader", "a", calling("remember", text="Prefers oolong."))
    for customer, is_known in (("reader", True), ("stranger", False)):
        ask(customer, "b", prompt := f"What would {customer} like?")
        (request,) = upstream.requests_for(prompt)
        assert ("Prefers oolong." in " ".join(map(text_of, request.messages))) == is_known


def test_a_refund_is_paid_held_or_denied_by_its_amount(ask, daemon):
    assert "has no order 7" in ask("c-1002", "r", calling("refund", order_id=7, amount=48))
    assert ask("c-1001", "r", calling("refund", order_id=7, amount=48)) == "Refunded $48 for order 7."
    assert "go through accounting" in ask("c-1001", "r", calling("refund", order_id=8, amount=620))
    assert "finance" in ask("c-1001", "r", calling("refund", order_id=8, amount=200))
    assert "any news?" in ask("c-1001", "r", "any news?")
    headers = {"Authorization": f"Bearer {KEYS['FINANCE_KEY']}"}
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", headers=headers, timeout=DEADLINE, trust_env=False) as finance:
        (approval,) = finance.get("/approvals").json()["items"]
        assert (approval["requested_by"], approval["arguments"]["amount"]) == ("end-user:site:c-1001", 200)
        finance.post(f"/approvals/{approval['id']}/approve", json={}).raise_for_status()
    # An approver who may not read the run is answered before it goes on.
    headers = {"Authorization": f"Bearer {KEYS['ADMIN_KEY']}"}
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", headers=headers, timeout=DEADLINE, trust_env=False) as admin:
        wait_until(lambda: admin.get(f"/runs/{approval['run_id']}").json()["status"] == "completed")
    assert "$200 has been refunded" in ask("c-1001", "s", calling("find_order", order_id=8))


def test_billing_keeps_the_conversation_after_a_handoff(ask, upstream):
    ask("payer", "h", script(Call("handoff", agent="billing", reason="An invoice."), Say("Billing here.")))
    ask("payer", "h", "Which address is on it?")
    (request,) = upstream.requests_for("Which address is on it?")
    assert "billing department" in text_of(request.messages[0])


def test_a_customer_who_has_spent_their_budget_is_refused_alone(ask):
    with pytest.raises(openai.RateLimitError, match=r"budget of \$1/day is spent"):
        for number in range(25):
            ask("chatty", f"c{number}", "hello")
    assert ask("quiet", "c", "hello") == "house says: hello"
