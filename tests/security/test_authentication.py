"""From credentials to callers. The app is called in this process, so that a peer's address can be made up."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.responses import JSONResponse
from starlette.routing import Route

from agentpool import AgentPool, ManifestError
from agentpool.messages import as_json
from agentpool_server.app import assemble
from agentpool_server.security import tokens
from agentpool_server.shared.web import ProtocolRoutes, caller_of
from tests.security.team import JWT_SECRET, unique
from tests.support.daemon import free_port

US = {"issuer": "us", "audience": "agentpool"}
SHARED = {"jwt": {"secret": JWT_SECRET, **US}}

CUSTOM = """
from agentpool import Caller

async def who(credential, request):
    if credential == "trips-it-up":
        raise LookupError(credential)
    if credential == "roles-as-text":
        return Caller("eve", roles="not-admin")
    return Caller("carl", request.headers["x-team"]) if credential == "good" else None
"""


def daemon_with(auth, **server):
    """Return a function that identifies the caller of a credential."""

    async def whoami(request):
        return JSONResponse(as_json(caller_of(request)))

    protocol = ProtocolRoutes(
        prefixes=("/me",),
        routes=[Route("/me", whoami)],
        error=lambda status, message: JSONResponse(message, status),
        addresses=lambda base: [],
    )
    pool = AgentPool({"agents": {"a": {"model": "scripted"}}, "server": {"auth": auth, **server}})
    app = assemble(pool, [protocol], allow_anonymous=False)

    async def ask(credential, peer="127.0.0.1", **headers):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app, client=(peer, 50000))) as client:
            return await client.get("http://localhost/me", headers={"authorization": f"Bearer {credential}", **headers})

    return ask


def token(key=JWT_SECRET, algorithm="HS256", kid=None, **claims):
    claims = {"sub": "ann", "iss": "us", "aud": "agentpool", "exp": time.time() + 600, **claims}
    given = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(given, key, algorithm, headers={"kid": kid} if kid else None)


@contextmanager
def provider(keys):
    """Publishes whatever keys the dict holds when it is asked. Gives the URL and a list of the fetches."""
    fetches = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetches.append(self.path)
            to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
            published = [{**to_jwk(key.public_key(), as_dict=True), "kid": kid} for kid, key in keys.items()]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"keys": published}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/keys", fetches
        finally:
            server.shutdown()


async def test_a_tokens_claims_say_who_the_caller_is():
    ask = daemon_with({"jwt": {**SHARED["jwt"], "claims": {"roles": "realm.roles"}}})
    claims = {"workspace": "shop", "realm": {"roles": ["finance"]}, "agents": "a b", "can_approve": False}
    assert (await ask(token(**claims, exp=4102444800))).json() == {
        "user": "ann",
        "workspace": "shop",
        "roles": ["finance"],
        "agents": ["a", "b"],
        "can_approve": False,
        "prompt_version": None,
        "can_name_end_users": False,
        "key_id": None,
        "budget": None,
        "participant_in": None,
        "maker_budgets": [],
        "roles_expire_at": "2100-01-01T00:00:00Z",
    }


@pytest.mark.parametrize(
    "fault",
    [
        {"exp": 1},
        {"exp": None},
        {"nbf": 2**33},
        {"iss": "them"},
        {"aud": "another"},
        {"sub": None},
        {"roles": 7},
        {"key": "another-secret-of-at-least-32-bytes"},
        {"key": None, "algorithm": "none"},
    ],
    ids=str,
)
async def test_a_faulty_token_is_refused(fault):
    assert (await daemon_with(SHARED)(token(**fault))).status_code == 401


async def test_published_keys_are_fetched_once_and_again_when_they_change(monkeypatch):
    old, new = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    monkeypatch.setattr(tokens, "MIN_FETCH_INTERVAL", 3600)
    with provider(keys := {"old": old}) as (url, fetches):
        ask = daemon_with({"jwt": {"jwks_url": url, **US}})
        tried = [token(old, "ES256", "old"), token(new, "ES256", "old"), token(new, "ES256", "new"), token(kid="old")]
        assert [(await ask(each)).status_code for each in tried] == [200, 401, 401, 401]
        assert len(fetches) == 1
        keys["new"] = new
        monkeypatch.setattr(tokens, "MIN_FETCH_INTERVAL", 0)
        assert (await ask(tried[2])).status_code == 200
    monkeypatch.setattr(tokens, "KEY_SET_TTL", 0)
    assert (await ask(tried[2])).status_code == 200, "the last keys stay in use while the provider is down"


async def test_no_token_is_accepted_while_the_keys_cannot_be_fetched():
    ask = daemon_with({"jwt": {"jwks_url": f"http://127.0.0.1:{free_port()}/keys", **US}})
    assert (await ask(token(ec.generate_private_key(ec.SECP256R1()), "ES256"))).status_code == 503


async def test_a_custom_function_names_the_caller_and_lets_no_one_in_when_it_fails(tmp_path, monkeypatch, caplog):
    module = f"auth_{unique()}"
    (tmp_path / f"{module}.py").write_text(CUSTOM)
    monkeypatch.chdir(tmp_path)
    ask = daemon_with({"custom": f"{module}.who"})
    assert (await ask("good", **{"x-team": "red"})).json()["workspace"] == "red"
    assert [(await ask(each)).status_code for each in ("bad", "trips-it-up", "roles-as-text")] == [401, 503, 503]
    assert "LookupError" in caplog.text and "trips-it-up" not in caplog.text
    with pytest.raises(ManifestError, match="nobody"):
        daemon_with({"custom": f"{module}.nobody"})


async def test_an_address_that_keeps_failing_gets_no_more_guesses_but_keeps_what_worked():
    keys = [{"key": "in-use", "user": "ann"}, {"key": "unused", "user": "bob"}]
    ask = daemon_with({"api_keys": keys}, rate_limits={"failed_auth": "2/hour"})
    answers = [await ask(each) for each in ("in-use", "guess", "guess", "guess", "unused", "in-use")]
    assert [answer.status_code for answer in answers] == [200, 401, 401, 429, 429, 200]
    assert 0 < int(answers[3].headers["retry-after"]) <= 3600
    assert (await ask("unused", peer="192.0.2.7")).json()["user"] == "bob"


async def test_a_strangers_guesses_behind_the_same_proxy_lock_out_no_strong_credential():
    ask = daemon_with(
        {"api_keys": [{"key": (key := "k3y-" * 8), "user": "ann"}]}, rate_limits={"failed_auth": "1/hour"}
    )
    answers = [await ask(each) for each in ("guess", "guess", "long guess" * 4, key)]
    assert [answer.status_code for answer in answers] == [401, 429, 429, 200]


@pytest.mark.filterwarnings("ignore:The HMAC key")
@pytest.mark.parametrize(("secret", "status"), [("short", 429), (JWT_SECRET, 200)], ids=["short", "long"])
async def test_an_address_that_keeps_failing_cannot_go_on_guessing_the_secret_of_tokens(secret, status):
    ask = daemon_with({"jwt": {"secret": secret, **US}}, rate_limits={"failed_auth": "1/hour"})
    signed = token(secret)
    assert [(await ask(each)).status_code for each in ("guess", signed)] == [401, status]
    assert (await ask(signed, peer="192.0.2.7")).status_code == 200


@pytest.mark.parametrize(
    ("server", "complaint"),
    [
        ({"auth": {}}, "api_keys"),
        ({"auth": {"api_keys": [{"key": "", "user": "a"}]}}, "not empty"),
        ({"auth": {"api_keys": [{"key": "k", "user": "a"}, {"key": "k", "user": "b"}]}}, "the same"),
        ({"auth": {"api_keys": [{"key": "k", "user": "a", "agents": ["nobody"]}]}}, "nobody"),
        ({"auth": {"jwt": US}}, "either"),
        ({"auth": {"jwt": {**US, "jwks_url": "http://127.0.0.1/keys", "algorithms": ["HS256"]}}}, "go with"),
        ({"cors_origins": ["*"]}, "wildcard"),
        ({"rate_limits": {"per_user": "often"}}, "60/minute"),
    ],
)
def test_a_mistake_in_the_server_section_stops_the_start(server, complaint):
    with pytest.raises(ManifestError, match=complaint):
        AgentPool({"agents": {"a": {"model": "scripted"}}, "server": server})
