"""ACP programs behind a real daemon."""

import json

import httpx2
import openai
import psutil
import pytest

from tests.adapters.acp_programs.pools import desk, doing, is_alive, received
from tests.support import opencode, shop
from tests.support.daemon import DEADLINE, child_env, wait_until
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.soak

PROTOCOLS = ("--protocol", "openai", "--protocol", "rest")


def rest_of(daemon):
    return httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE)


def invoke(rest, prompt, **fields):
    return rest.post("agents/desk/invoke", json={"input": prompt, **fields}).json()


def ending_of(rest, run_id):
    def ended():
        run = rest.get(f"runs/{run_id}").json()
        return run if run["status"] in ("completed", "failed", "cancelled") else None

    return wait_until(ended)


def test_no_child_is_left_after_fifty_turns_and_a_shutdown_nor_after_a_crash(start_daemon, upstream):
    daemon = start_daemon(json.dumps({"agents": {"desk": desk(max_processes=1)}}), *PROTOCOLS)
    assert psutil.Process(daemon.pid).children() == []
    with rest_of(daemon) as rest:
        for turn in range(50):
            assert invoke(rest, f"turn {turn}", session_id=f"s{turn % 7}")["output"] == f"desk says: turn {turn}"
        sleepers = invoke(rest, doing(Call("spawn")))["output"].split()
        children = [child.pid for child in psutil.Process(daemon.pid).children(recursive=True)]
        assert set(map(int, sleepers)) < set(children)
        daemon.terminate()
        wait_until(lambda: not any(map(is_alive, children)))

        daemon.restart()
        run = invoke(rest, doing(Call("refund", order_id=7)))
        cut_off = invoke(rest, prompt := script(hold := Hold()), wait=False)
        wait_until(lambda: upstream.is_holding(hold))
        daemon.kill()
        wait_until(lambda: not is_alive(received(daemon.folder, "prompt")[-1]["pid"]))
        daemon.restart()
        assert rest.post(f"approvals/{run['approvals'][0]['id']}/approve", json={}).status_code == 409
        assert "the call did not run" in ending_of(rest, run["run_id"])["error"]["message"]
        assert ending_of(rest, cut_off["run_id"])["error"]["code"] == "interrupted"
    assert (shop.ledger(daemon.folder), len(upstream.requests_for(prompt))) == ([], 1)


def test_opencode_is_used_from_the_openai_sdk_and_its_command_is_approved_over_rest(start_daemon, upstream, tmp_path):
    (work := tmp_path / "work").mkdir()
    offline = opencode.offline_env(tmp_path / "home", provider_url=upstream.url)
    settings = json.loads(offline["OPENCODE_CONFIG_CONTENT"])
    settings["permission"] = {"bash": {"touch *": "deny"}}  # the preset must keep this, and make it ask about the rest
    offline["OPENCODE_CONFIG_CONTENT"] = json.dumps(settings)
    env = {name: str(value) for name, value in offline.items() if child_env().get(name) != value}
    coder = {"type": "acp", "provider": "opencode", "command": str(opencode.program()), "env": env, "cwd": str(work)}
    server = {"type": "stdio", "name": "shop", "command": "${PYTHON}", "args": ["mcp_server.py"]}
    daemon = start_daemon(json.dumps({"agents": {"coder": coder}, "mcp_servers": [server]}), *PROTOCOLS)
    options = {"api_key": "unused", "timeout": DEADLINE, "max_retries": 0, "default_headers": {"X-Session-Id": "s"}}
    with openai.OpenAI(base_url=f"{daemon.url}/v1", **options) as client, rest_of(daemon) as rest:

        def say(prompt):
            messages = [{"role": "user", "content": prompt}]
            with client.chat.completions.create(model="coder", messages=messages, stream=True) as stream:
                return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)

        first, last = script(Say("Hello from OpenCode.")), script(Say("Still here."))
        assert say(first) == "Hello from OpenCode."
        assert say(doing(Call("shop_add", a=40, b=2))) == "42"
        say(doing(Call("bash", command="touch denied.txt", description="Make it")))
        assert (rest.get("approvals").json()["items"], (work / "denied.txt").exists()) == ([], False)
        command = "echo ran | tee -a ledger.txt"
        question = say(script(Call("bash", command=command, description="Note it"), Say("It said: {result}")))
        [approval] = rest.get("approvals").json()["items"]
        assert (approval["tool"], approval["arguments"]["command"], shop.ledger(work)) == ("bash", command, [])
        assert approval["id"] in question
        rest.post(f"approvals/{approval['id']}/approve", json={}).raise_for_status()
        run = ending_of(rest, approval["run_id"])
        assert (run["status"], run["output"].strip(), shop.ledger(work)) == ("completed", "It said: ran", ["ran"])

        children = [child.pid for child in psutil.Process(daemon.pid).children(recursive=True)]
        daemon.restart()
        assert children
        assert not any(map(is_alive, children))
        assert say(last) == "Still here."
    request = upstream.requests_for(last)[-1]
    assert (request.prompt, first in json.dumps(request.messages)) == (last, True)
