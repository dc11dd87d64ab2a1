"""Users sign in to an MCP server with their own accounts."""

import json
import uuid
from datetime import timedelta

import httpx2
import pytest

from agentpool import AgentPool, ManifestError
from agentpool.errors import Forbidden
from agentpool.store import connected_accounts
from tests.support.daemon import DEADLINE, async_wait_until, write_manifest
from tests.support.oauth_server import OAuthMcpServer, browser, code_on, sign_in
from tests.support.replicas import Replicas
from tests.support.runs import outcome_of, submit
from tests.support.upstream import Call, Calls, Say, script, text_of

MODEL = {"identifier": "openai:alpha", "base_url": "${UPSTREAM_URL}"}
ADMIN, SITE = "admin-key-0123456789", "site-key-0123456789"


def manifest(crm, open_crm):
    def agent(server, **keys):
        entry = {"type": "streamable-http", "name": "crm", "url": server.url, "auth": {"type": "oauth"}}
        return {"model": MODEL, "mcp_servers": [entry | keys]}

    keys = [{"key": ADMIN, "user": "root", "roles": ["admin"]}]
    keys += [{"key": SITE, "user": "site", "can_name_end_users": True, "can_approve": False}]
    agents = {"desk": agent(crm), "lazy": agent(crm, optional=True), "open": agent(open_crm)}
    return {"model_variants": {"house": MODEL}, "agents": agents, "server": {"auth": {"api_keys": keys}}}


@pytest.fixture(scope="module")
def crm():
    with OAuthMcpServer() as server:
        yield server


@pytest.fixture(scope="module")
def open_crm():
    with OAuthMcpServer(lists_openly=True) as server:
        yield server


@pytest.fixture(scope="module")
def daemon(start_module_daemon, crm, open_crm):
    return start_module_daemon(json.dumps(manifest(crm, open_crm)))


class User:
    """A customer behind the site's key, who has no credential for a browser."""

    def __init__(self, daemon, headers=None):
        self.name, self.daemon = uuid.uuid4().hex, daemon
        self.headers = headers or {"Authorization": f"Bearer {SITE}", "X-End-User": self.name}

    async def request(self, method, path, **body):
        async with httpx2.AsyncClient(headers=self.headers, timeout=DEADLINE) as client:
            return await client.request(method, f"{self.daemon.url}/api/v1{path}", json=body or None)

    async def ask(self, agent="desk", prompt=None):
        prompt = prompt or script(Call("whoami"), Say("{result}"))
        return (await self.request("POST", f"/agents/{agent}/invoke", input=prompt)).json()

    async def answer(self, run, **body):
        return (await self.request("POST", f"/interrupts/{run['interrupts'][0]['id']}/answer", **body)).json()

    async def finish(self, run, person=None):
        return await self.answer(run, value=code_on(await sign_in(link_of(run), person or self.name)))

    async def accounts(self):
        return (await self.request("GET", "/connected-accounts")).json()["items"]

    async def outcome(self, run):
        await self.request("GET", f"/runs/{run['run_id']}/events")
        return (await self.request("GET", f"/runs/{run['run_id']}")).json()


def admin_of(daemon):
    return User(daemon, {"Authorization": f"Bearer {ADMIN}"})


@pytest.fixture
def user(daemon):
    return User(daemon)


@pytest.fixture
async def member(user):
    assert (await user.finish(await user.ask()))["output"] == f"you are {user.name}"
    return user


def link_of(run):
    assert run["status"] == "waiting", run
    [asked] = run["interrupts"]
    assert asked["kind"] == "sign_in"
    assert asked["arguments"]["url"] in asked["message"]
    return asked["arguments"]["url"]


def offered(upstream, prompt):
    return [tool["function"]["name"] for tool in upstream.requests_for(prompt)[-1].body.get("tools", ())]


async def test_a_sign_in_lasts_and_is_listed(member):
    assert (await member.ask())["output"] == f"you are {member.name}"
    [account] = await member.accounts()
    assert (account["server"], account["scopes"]) == ("crm", ["crm"])


async def test_a_browser_with_the_users_credential_needs_no_code(user):
    run = await user.ask()
    page = await sign_in(link_of(run), user.name, **user.headers)
    assert "You are signed in to crm" in page.text
    assert (await user.outcome(run))["output"] == f"you are {user.name}"
    assert (await sign_in(link_of(run), user.name)).status_code == 404


async def test_a_server_that_lists_openly_pauses_only_at_a_call_and_once_for_parallel_calls(user, open_crm):
    assert (await user.ask("open", script(Say("hello"))))["output"] == "hello"
    run = await user.ask("open", script(Calls(Call("whoami"), Call("whoami")), Say("done")))
    assert (await user.finish(run))["output"] == "done"
    assert open_crm.calls.count(user.name) == 2


async def test_an_optional_server_offers_a_tool_that_signs_in(user, upstream):
    assert (await user.ask("lazy", prompt := script(Say("hello"))))["output"] == "hello"
    assert offered(upstream, prompt) == ["sign_in_to_crm"]
    run = await user.ask("lazy", prompt := script(Call("sign_in_to_crm"), Call("whoami"), Say("{result}")))
    assert f"you are {user.name}" in (await user.finish(run))["output"]
    assert offered(upstream, prompt) == ["whoami"]


async def test_a_forwarded_link_connects_nothing(user, daemon, crm):
    run, other = await user.ask(), User(daemon)
    code = code_on(await sign_in(link_of(run), "forwarded", **other.headers))
    assert await user.accounts() == await other.accounts() == []
    for reply in ("done", "AAAAA-AAAAA"):
        run = await user.answer(run, value=reply)
        assert "still needs a sign-in" in run["interrupts"][0]["message"]
    assert link_of(await other.answer(await other.ask(), value=code))
    assert "forwarded" not in crm.calls
    assert (await user.finish(run))["output"] == f"you are {user.name}"


async def test_a_sign_in_ends_only_in_the_browser_that_began_it(user):
    async with browser(user.name) as own:
        started = await own.get(link_of(await user.ask()), headers=user.headers | {"Accept": "application/json"})
        page = await sign_in(started.json()["url"], "forwarded")
        assert (page.status_code, await user.accounts()) == (400, [])
        assert "You are signed in" in (await own.get(started.json()["url"])).text


async def test_users_share_neither_tokens_nor_tool_lists(member, daemon, upstream):
    carol = User(daemon)
    run = await carol.ask(prompt=(hers := script(Call("whoami"), Say("{result}"))))
    assert (await carol.finish(run, "carol"))["output"] == "you are carol"
    assert (await member.ask(prompt=(his := script(Call("whoami"), Say("{result}")))))["output"].endswith(member.name)
    assert (offered(upstream, hers), offered(upstream, his)) == (["whoami", "audit"], ["whoami"])
    [account] = await carol.accounts()
    for other in (member, admin_of(daemon)):
        assert (await other.request("DELETE", f"/connected-accounts/{account['id']}")).status_code == 404


async def test_an_admin_can_neither_answer_a_sign_in_nor_steer_with_a_users_account(member, daemon):
    admin, run = admin_of(daemon), await member.ask("open")
    assert (await admin.answer(run, value="AAAAA-AAAAA"))["status"] == 403
    assert (await admin.request("POST", f"/runs/{run['run_id']}/steer", input="More")).status_code == 403
    assert (await member.request("POST", f"/runs/{run['run_id']}/steer", input="More")).status_code == 202


async def test_a_key_that_names_no_user_cannot_sign_in(daemon):
    run = await User(daemon, {"Authorization": f"Bearer {SITE}"}).ask()
    assert "does not say which user" in json.dumps(run)


async def test_the_model_is_told_of_a_refusal(user, upstream):
    run = await user.ask(prompt=(prompt := script(Say("We open at nine."))))
    assert "was not granted" in (await sign_in(link_of(run), "")).text
    assert (await user.answer(run, value="No, just the hours"))["output"] == "We open at nine."
    assert any("No, just the hours" in text_of(message) for message in upstream.requests_for(prompt)[-1].messages)


async def test_a_token_is_refreshed_and_a_lost_grant_asks_again(member, crm):
    crm.issuer.forget(member.name, refresh=False)
    assert (await member.ask())["output"] == f"you are {member.name}"
    assert crm.issuer.refreshes.count(member.name) == 1
    crm.issuer.forget(member.name)
    assert (await member.finish(await member.ask()))["output"] == f"you are {member.name}"
    assert (len(await member.accounts()), crm.calls.count(member.name)) == (1, 3)


async def test_disconnecting_revokes_the_tokens(member, crm):
    [account] = await member.accounts()
    assert (await member.request("DELETE", f"/connected-accounts/{account['id']}")).status_code == 204
    assert crm.issuer.tokens_of(member.name) == await member.accounts() == []
    assert link_of(await member.ask())


async def test_erasing_a_user_revokes_the_tokens(member, daemon, crm):
    assert (await admin_of(daemon).request("DELETE", f"/users/end-user:site:{member.name}")).status_code == 204
    assert crm.issuer.tokens_of(member.name) == await member.accounts() == []


async def test_the_tokens_of_an_unconfirmed_sign_in_are_revoked(crm, open_crm, monkeypatch):
    monkeypatch.setattr("agentpool.accounts.connected.CLEANUP_INTERVAL", 0.05)
    monkeypatch.setattr(connected_accounts, "CODE_LIFETIME", timedelta(0))
    async with AgentPool(manifest(crm, open_crm), db="memory") as pool:
        accounts, issued = pool.service.connected_accounts, len(crm.issuer.issued)
        [asked] = (await outcome_of(pool, await submit(pool, "Hi"))).interrupts
        started = await accounts.start_sign_in(asked.id, None, "http://127.0.0.1:8000")
        async with browser("hesitant") as client:
            callback = (await client.get(started.url, follow_redirects=False)).headers["location"]
        assert (await accounts.finish_sign_in(callback, started.cookie)).code
        assert len(crm.issuer.issued) > issued
        await async_wait_until(lambda: not crm.issuer.tokens_of("hesitant"))


async def test_no_token_is_readable_in_the_daemons_folder(member, daemon, crm):
    stored = b"".join(path.read_bytes() for path in daemon.folder.rglob("*") if path.is_file())
    assert member.name.encode() in stored
    assert [token for token in crm.issuer.issued if token.encode() in stored] == []


async def test_the_default_key_is_private_and_hidden_from_tools(tmp_path, monkeypatch, crm, open_crm):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    async with AgentPool(write_manifest(tmp_path, json.dumps(manifest(crm, open_crm)))) as pool:
        key = tmp_path / "state/agentpool/encryption/key"
        assert key.stat().st_mode & 0o077 == 0
        with pytest.raises(Forbidden, match="is private"):
            (await pool.service.session_folder(pool.service.local_caller, str(tmp_path))).resolve(str(key))


async def test_a_stored_agent_uses_its_callers_account(user, daemon):
    created = await admin_of(daemon).request("POST", "/agents", name="stored", tools=["whoami"])
    assert created.status_code == 201, created.text
    assert (await user.finish(await user.ask("stored")))["output"] == f"you are {user.name}"


async def test_a_sign_in_survives_a_kill_at_each_step(member, daemon):
    user = User(daemon)
    run = await user.ask()
    async with browser(user.name) as client:
        at_issuer = (await client.get(link_of(run), follow_redirects=False)).headers["location"]
        daemon.kill()
        daemon.restart()
        code = code_on(await client.get(at_issuer))
    daemon.kill()
    daemon.restart()
    assert (await user.answer(run, value=code.lower()))["output"] == f"you are {user.name}"
    assert (await member.ask())["output"] == f"you are {member.name}"


@pytest.mark.soak
async def test_replicas_share_sign_ins_and_need_a_key(tmp_path, postgres, crm, open_crm):
    config, db = manifest(crm, open_crm), postgres.new_database()
    with pytest.raises(ManifestError, match=r"set storage\.encryption_key"):
        async with AgentPool(config, db=db):
            pass
    config["storage"] = {"encryption_key": uuid.uuid4().hex}
    with Replicas(write_manifest(tmp_path, json.dumps(config)), db) as replicas:
        user = User(replicas[0])
        run = await user.ask()
        link = httpx2.URL(link_of(run)).copy_with(port=replicas[1].port)
        replicas[0].kill()
        user.daemon = replicas[1]
        assert (await user.answer(run, value=code_on(await sign_in(link, user.name))))["output"].endswith(user.name)
        replicas[0].restart()
        user.daemon = replicas[0]
        assert (await user.ask())["output"].endswith(user.name)
        await user.request("DELETE", f"/connected-accounts/{(await user.accounts())[0]['id']}")
        user.daemon = replicas[1]
        assert link_of(await user.ask())


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"auth": {"type": "oauth", "client_id": "desk"}}, "needs the issuer"),
        ({"auth": {"type": "oauth"}, "headers": {"authorization": "Bearer shared"}}, "remove it from headers"),
    ],
)
def test_a_mistake_in_auth_is_named(keys, problem):
    with pytest.raises(ManifestError, match=problem):
        AgentPool({"mcp_servers": [{"type": "http", "url": "http://127.0.0.1:1/mcp", **keys}]})
