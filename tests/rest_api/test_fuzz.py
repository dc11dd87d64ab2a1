"""schemathesis makes requests, valid and not, for every operation in the OpenAPI document. None may get a 5xx.

It does so once without `server.auth`, and once with it as callers of every kind.
"""

from contextlib import closing
from itertools import cycle
from unittest import SkipTest

import pytest
import requests
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

from agentpool_server.rest_api.operations import PREFIX
from agentpool_server.rest_api.table import OPERATIONS
from tests.rest_api.client import Api
from tests.support.daemon import DEADLINE

pytestmark = pytest.mark.soak

EXAMPLES = 25
MANIFEST = """
model_variants:
  house:
    type: scripted
    rules:
      - {match: refund, call: {tool: refund, arguments: {order_id: 7}}, reply: "{result}"}
      - {reply: Done.}
builder:
  model:
    type: scripted
    rules:
      - reply: {name: a, description: A draft, system_prompt: Go, tools: [], cron: "0 9 * * *", suggested_query: Go}
agents:
  desk:
    model: house
    tools: [{import_path: shop.refund, requires_confirmation: true}]
    triggers: [{type: webhook, secret: a-secret-of-some-length}]
  writer: {model: house}
teams:
  panel: {mode: sequential, members: [writer, desk]}
server:
  drain_timeout: 0
  allow_private_urls: true
"""
AUTH = """
  rate_limits: {failed_auth: 100000/minute}
  auth:
    api_keys:
      - {key: owner-key-0123456789, user: ann, roles: [admin]}
      - {key: plain-key-0123456789, user: ann}
      - {key: narrow-key-0123456789, user: ann, agents: [desk], can_approve: false}
      - {key: other-key-0123456789, user: bob, workspace: elsewhere}
"""
KEYS = [f"{name}-key-0123456789" for name in ("owner", "plain", "narrow", "other")]


@pytest.fixture(scope="module", params=["open", "keyed"])
def keyed(request):
    return request.param == "keyed"


@pytest.fixture(scope="module")
def api(start_module_daemon, keyed):
    daemon = start_module_daemon(MANIFEST + AUTH * keyed, "--protocol", "rest")
    with closing(Api(daemon, {"x-api-key": KEYS[0]})) as api:
        yield api


@pytest.fixture(scope="module")
def schema(api):
    import schemathesis  # here, so that a run without this test does not wait for it

    return schemathesis.openapi.from_dict(api.document)


def things_at(api, path):
    """Real values for a path's parameter, since made-up ones never get past the 404."""
    kind = path.split("/")[1]
    if kind == "agents":
        api.http.post("/agents", json={"name": "kept", "model": "house"})
        return ["desk", "panel", "kept"]
    done = api.invoke("hello", agent="panel")
    if kind == "feedback":
        return [api.post("/feedback", 201, run_id=done["run_id"], rating=3)["id"]]
    runs = [done, api.invoke("refund", 202), api.invoke("refund", 202, agent="panel", breakpoints=["desk"])]
    if kind in ("runs", "sessions"):
        return [run[f"{kind[:-1]}_id"] for run in runs]
    return [asked["id"] for run in runs for asked in api.get("/interrupts", session_id=run["session_id"])["items"]]


def aimed_at(url, value):
    """The daemon looks a webhook's host up, and later posts to it, so none that was made up may reach it."""
    if not isinstance(value, dict):
        return value
    return {
        key: url if key == "webhook" and isinstance(part, str) else aimed_at(url, part) for key, part in value.items()
    }


@pytest.mark.parametrize("route", [f"{operation.method} {operation.path}" for operation in OPERATIONS])
def test_no_request_is_a_server_error(api, schema, keyed, route):
    from schemathesis import GenerationMode

    method, path = route.split()
    operation = schema[PREFIX + path][method]
    real = things_at(api, path) if "{" in path else []
    ended = api.invoke("hello")["run_id"]
    statuses = []
    keys = cycle([*KEYS, "wrong-key-0123456789", *KEYS[:2], ""] if keyed else [""])

    def send(case, thing):
        if thing:
            case.path_parameters = {**dict.fromkeys(case.path_parameters, "webhook"), parameter_of(path): thing}
        if isinstance(case.body, dict):
            case.body = aimed_at(f"{api.daemon.url}/health", case.body)
            if thing and "name" in case.body and method == "PUT":
                case.body["name"] = thing
            if path == "/feedback" and len(statuses) % 2:
                case.body["run_id"] = ended
        request = case.as_transport_kwargs(base_url=api.daemon.url)
        key = next(keys)
        made_up = ("authorization", "x-api-key")
        request["headers"] = {name: value for name, value in request["headers"].items() if name.lower() not in made_up}
        request["headers"]["x-api-key"] = key
        # Streamed, since some responses never end.
        with http.request(**request, stream=True, allow_redirects=False, timeout=DEADLINE) as response:
            assert response.status_code < 500, f"{request}\n{response.text}\n{api.daemon.log[-3000:]}"
            if "/webhooks/" not in path:  # which takes a signature instead
                assert (response.status_code == 401) == (keyed and key not in KEYS), request
            statuses.append(response.status_code)

    with requests.Session() as http:
        http.trust_env = False
        for mode in GenerationMode:
            examples = given(operation.as_strategy(generation_mode=mode), st.sampled_from([*real, None]))(send)
            chosen = settings(
                max_examples=EXAMPLES,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
                database=None,
                deadline=None,
            )
            try:
                seed(13)(chosen(examples))()
            except (Unsatisfiable, SkipTest):  # an operation that takes any text, or nothing, has no invalid request
                assert mode is GenerationMode.NEGATIVE
    assert statuses


def parameter_of(path):
    return path.partition("{")[2].partition("}")[0]
