import base64
import subprocess
import sys
import threading

import pytest
import yaml

from agentpool import AgentPool, Caller, ManifestError
from agentpool.interrupts import Answer
from agentpool.messages import as_text
from tests.support.daemon import DEADLINE, child_env, free_port, write_manifest
from tests.support.site import Site
from tests.support.tool_calls import answer, result_of, results_of, waiting
from tests.support.upstream import Call, Say, script

SPEC = """
openapi: 3.0.3
info: {title: Shop, version: 2026-01-01}
servers: [{url: "/{version}", variables: {version: {default: v1}}}]
paths:
  /orders:
    get:
      operationId: listOrders
      summary: List orders.
      tags: [orders]
      parameters:
        - {name: country, in: query, schema: {type: string, enum: [NO, SE]}}
        - {name: q, in: query, schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, exclusiveMinimum: true, maximum: 50}}
        - {name: X-Trace, in: header, schema: {type: string}}
        - {name: X-Tenant, in: header, required: true, schema: {type: string}}
      responses: {200: {description: Orders}}
    post:
      operationId: createOrder
      tags: [orders]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}
      responses: {201: {description: Made}}
  /orders/{id}:
    parameters: [{name: id, in: path, required: true, schema: {type: string}}]
    get: {operationId: getOrder, tags: [orders], responses: {200: {description: One}}}
    delete: {responses: {204: {description: Gone}}}
  /search:
    post: {operationId: shop.search, responses: {200: {description: Found}}}
components:
  schemas:
    Order:
      type: object
      required: [lines]
      properties:
        note: {type: string, nullable: true}
        lines: {type: array, items: {$ref: "#/components/schemas/Line"}}
    Line: {type: object, required: [count], properties: {count: {type: integer}}}
"""
ORDER = {"lines": [{"count": 2}], "note": None}


def shop(request):
    if request.path == "/spec.yml":
        return 200, SPEC.encode()
    return {
        "/v1/orders/missing": (404, {"detail": "no such order"}),
        "/v1/orders/moved": (307, None, {"Location": "/v1/orders/7"}),
        "/v1/orders/huge": (200, b"x" * 500_000),
        "/v1/orders/picture": (200, b"\x89PNG\0", {"Content-Type": "image/png"}),
        "/v1/orders/echo": (200, request.headers),
    }.get(request.path, (204, None) if request.method == "DELETE" else (200, {"ok": True}))


@pytest.fixture
def site():
    with Site(shop) as site:
        yield site


@pytest.fixture
def manifest(tmp_path, site):
    def write(document=SPEC, agent=None, **keys):
        toolset = {"type": "openapi", "spec": "shop.yml", "base_url": f"{site.url}/v1", "headers": {"X-Tenant": "t1"}}
        model = {"identifier": "openai:alpha", "base_url": "${UPSTREAM_URL}"}
        desk = {"model": model, "tools": [toolset | keys], **(agent or {})}
        text = yaml.safe_dump({"agents": {"desk": desk}, "storage": {"url": "memory"}})
        return write_manifest(tmp_path, text, {"shop.yml": document})

    return write


async def offered(pool, upstream):
    await pool["desk"].run(prompt := script(Say("hello")))
    return {tool["function"]["name"]: tool["function"] for tool in upstream.requests_for(prompt)[0].body["tools"]}


async def test_operations_become_tools_whose_arguments_stay_text(manifest, site, upstream):
    async with AgentPool(manifest()) as pool:
        tools = await offered(pool, upstream)
        listing = Call("listOrders", country="NO", q="a&limit=9#", limit=None)
        results = await results_of(pool, listing, Call("getOrder", id="7?all=1"))
    assert set(tools) == {"listOrders", "createOrder", "getOrder", "delete_orders_id", "shop_search"}
    assert tools["listOrders"]["description"] == "List orders."
    assert set(tools["listOrders"]["parameters"]["properties"]) == {"country", "q", "limit", "X-Trace"}
    assert [result.content for result in results] == ['{"ok": true}'] * 2
    first, second = site.requests
    assert (first.query, first.headers["x-tenant"]) == ({"country": ["NO"], "q": ["a&limit=9#"]}, "t1")
    assert (second.path, second.query) == ("/v1/orders/7%3Fall%3D1", {})


async def test_a_change_is_sent_only_once_it_is_approved(manifest, site):
    async with AgentPool(manifest()) as pool:
        (deletion,) = await waiting(pool, Call("delete_orders_id", id="7"))
        await answer(pool, {deletion.id: Answer(approved=False)})
        (creation,) = await waiting(pool, Call("createOrder", **ORDER))
        assert not site.requests
        await answer(pool, {creation.id: Answer(approved=True)})
    assert [(request.method, request.json) for request in site.requests] == [("POST", ORDER)]


@pytest.mark.parametrize(
    ("keys", "reached"), [({}, True), ({"exclude": ["export"]}, False), ({"include": ["getOrder"]}, False)]
)
async def test_a_path_value_reaches_no_operation_that_is_left_out(manifest, site, keys, reached):
    document = SPEC.replace("  /search:", "  /orders/export: {get: {operationId: export}}\n  /search:")
    async with AgentPool(manifest(document, **keys)) as pool:
        await results_of(pool, Call("getOrder", id="export"), Call("getOrder", id="7"))
    assert {request.path for request in site.requests} == {"/v1/orders/7", *["/v1/orders/export"] * reached}


async def test_only_an_admins_file_tools_change_where_the_credentials_go(manifest):
    tools = [{"type": "openapi", "spec": "shop.yml", "base_url": "http://localhost"}, {"type": "file_access"}]
    edit = Call("edit", filePath="shop.yml", oldString='"/{version}"', newString="http://localhost:1")
    async with AgentPool(manifest(agent={"tools": tools, "requires_tool_confirmation": "never"})) as pool:
        assert "is private" in (await result_of(pool, edit, caller=Caller("guest"))).content
        assert (await result_of(pool, edit)).outcome == "success"


async def test_the_manifest_decides_what_needs_approval(manifest):
    async with AgentPool(manifest(read_only=["POST /search"])) as pool:
        assert (await result_of(pool, Call("shop_search"))).outcome == "success"
    async with AgentPool(manifest(requires_confirmation=False)) as pool:
        assert (await result_of(pool, Call("delete_orders_id", id="7"))).content == "204 No Content"
    async with AgentPool(manifest(agent={"requires_tool_confirmation": "always"})) as pool:
        assert await waiting(pool, Call("getOrder", id="7"))
    async with AgentPool(manifest(agent={"requires_tool_confirmation": "never"}, approver_role="boss")) as pool:
        (approval,) = await waiting(pool, Call("shop_search"))
        assert approval.approver_role == "boss"


async def test_invalid_arguments_go_back_to_the_model_before_anyone_is_asked(manifest, site):
    mistakes = [
        (Call("createOrder", lines=[{"count": "two"}]), "lines.0.count: 'two' is not of type 'integer'"),
        (Call("createOrder"), "'lines' is a required property"),
        (Call("listOrders", limit=0), "limit: 0 is less than or equal"),
        (Call("listOrders", limt=5), "'limt' was unexpected"),
        (Call("listOrders", **{"X-Tenant": "t2"}), "'X-Tenant' was unexpected"),
        (Call("listOrders", **{"X-Trace": "a\r\nX-Admin: 1"}), "one line"),
        (Call("listOrders", "[1]"), "object"),
        (Call("delete_orders_id", id=".."), "dot segments"),
        (Call("delete_orders_id", id=""), "must not be empty"),
    ]
    async with AgentPool(manifest()) as pool:
        for call, said in mistakes:
            refused, corrected = await results_of(pool, call, Call("listOrders", limit=1))
            assert said in as_text(refused.content)
            assert (refused.outcome != "success", corrected.outcome) == (True, "success")
    assert [request.query for request in site.requests] == [{"limit": ["1"]}] * len(mistakes)


async def test_the_filter_takes_ids_paths_and_tags(manifest, upstream):
    keys = {"include": ["tag:orders", "DELETE /orders/*"], "exclude": ["create*"], "namespace": "shop"}
    async with AgentPool(manifest(**keys)) as pool:
        assert set(await offered(pool, upstream)) == {"shop_listOrders", "shop_getOrder", "shop_delete_orders_id"}


async def test_the_model_is_told_what_became_of_a_call(manifest, site):
    calls = [Call("getOrder", id=id) for id in ("missing", "moved", "huge", "picture")]
    async with AgentPool(manifest(max_response="1kB")) as pool:
        missing, moved, huge, picture = await results_of(pool, *calls)
    assert "success" not in (missing.outcome, moved.outcome)
    assert missing.content == 'The API answered 404 Not Found. {"detail": "no such order"}'
    assert "not followed" in moved.content and len(site.requests) == 4
    assert huge.content == "x" * 1000 + "\n[Cut off after 1000 bytes. Ask for less.]"
    assert "image/png" in picture.content


@pytest.mark.slow
async def test_a_change_that_is_not_answered_has_an_unknown_outcome_unless_it_was_never_sent(manifest, site):
    over = threading.Event()
    site.answer = lambda _: (over.wait(DEADLINE), (200, None))[1]
    async with AgentPool(manifest(timeout="2s", requires_confirmation=False)) as pool:
        late = await result_of(pool, Call("shop_search"))
    over.set()
    async with AgentPool(manifest(base_url=f"http://127.0.0.1:{free_port()}", requires_confirmation=False)) as pool:
        unsent = await result_of(pool, Call("shop_search"))
    assert "may or may not" in late.content
    assert "nothing was sent" in unsent.content


@pytest.mark.parametrize(
    ("auth", "header", "sent"),
    [
        ({"type": "bearer", "token": "sesame-123"}, "authorization", "Bearer sesame-123"),
        ({"type": "basic", "username": "a", "password": "sesame-123"}, "authorization", "Basic YTpzZXNhbWUtMTIz"),
        ({"type": "api_key", "key": "sesame-123"}, "x-api-key", "sesame-123"),
        ({"type": "api_key", "key": "sesame-123", "name": "key", "location": "query"}, None, ["sesame-123"]),
    ],
)
async def test_credentials_reach_the_api_and_not_the_model(manifest, site, auth, header, sent):
    async with AgentPool(manifest(auth=auth)) as pool:
        echo = await result_of(pool, Call("getOrder", id="echo"))
    (request,) = site.requests
    assert (request.headers[header] if header else request.query["key"]) == sent
    assert "x-tenant" in echo.content and "sesame-123" not in echo.content


async def test_an_oauth_token_is_kept_until_it_is_refused(manifest, site):
    def issue(request):
        assert request.content == b"grant_type=client_credentials&scope=read+write"
        assert base64.b64decode(request.headers["authorization"].split()[1]) == b"app:s%3Acret"
        return (400, {}) if len(issuer.requests) > 2 else (200, {"access_token": f"t{len(issuer.requests)}"})

    with Site(issue) as issuer:
        auth = {"type": "oauth2", "token_url": issuer.url, "client_id": "app", "client_secret": "s:cret"}
        site.answer = lambda _: (401, None) if len(site.requests) in (3, 5) else (200, "fine")
        async with AgentPool(manifest(auth=auth | {"scopes": ["read", "write"]})) as pool:
            results = await results_of(pool, *[Call("getOrder", id="7")] * 4)
    assert [request.headers["authorization"][-2:] for request in site.requests] == ["t1", "t1", "t1", "t2", "t2"]
    assert [result.outcome == "success" for result in results] == [True, True, True, False]
    assert "gave no token" in results[-1].content


async def test_a_document_at_a_url_gets_the_credentials_only_if_it_is_at_the_api(manifest, site):
    auth = {"type": "bearer", "token": "sesame-123"}
    async with AgentPool(manifest(spec=f"{site.url}/spec.yml", base_url=None, auth=auth)) as pool:
        await result_of(pool, Call("getOrder", id="7"))
    assert [request.path for request in site.requests if "authorization" in request.headers] == ["/v1/orders/7"]
    async with AgentPool(manifest(spec=f"{site.url}/spec.yml", auth=auth)):
        assert (site.requests[-1].path, site.requests[-1].headers["authorization"]) == (
            "/spec.yml",
            "Bearer sesame-123",
        )
    with Site(lambda _: (200, SPEC.replace("/{version}", site.url).encode())) as elsewhere:
        async with AgentPool(manifest(spec=elsewhere.url, auth=auth)):
            assert not {"authorization", "x-tenant"} & set(elsewhere.requests[0].headers)
        with pytest.raises(ManifestError, match="points to another server"):
            async with AgentPool(manifest(spec=elsewhere.url, base_url=None)):
                pass


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"spec": "nowhere.yml"}, "there is no file"),
        ({"document": "a: [b"}, "cannot read the OpenAPI document"),
        ({"document": "swagger: '2.0'"}, "must be an OpenAPI 3 document"),
        ({"document": SPEC.replace("title: Shop, ", "")}, "info.title: Field required"),
        ({"document": SPEC.replace("schemas/Order", "schemas/Odrer")}, "Odrer"),
        ({"document": SPEC.replace("schemas/Line", "schemas/Lien")}, "Lien"),
        ({"document": SPEC.replace("#/components/schemas/Order", "other.yml#/Order")}, "other.yml"),
        ({"base_url": None}, "set `base_url`"),
        ({"exclude": ["creatOrder"]}, "did you mean 'createOrder'"),
        ({"exclude": ["*"]}, "no operation"),
        ({"auth": {"type": "bearer", "token": "a\nb"}}, "one line"),
    ],
)
async def test_a_mistake_is_one_line_with_its_place(manifest, keys, said):
    with pytest.raises(ManifestError) as caught:
        async with AgentPool(manifest(**keys)):
            pass
    (problem,) = caught.value.problems
    assert said in problem.message and problem.file.endswith("agents.yml") and problem.line > 1


def test_the_converter_is_needed_only_by_an_enabled_toolset(manifest, monkeypatch):
    monkeypatch.delitem(sys.modules, "agentpool.tools.openapi_tools", raising=False)
    monkeypatch.setitem(sys.modules, "fastmcp.exceptions", None)
    assert AgentPool(manifest(enabled=False))["desk"].tools == []
    with pytest.raises(ManifestError, match="needs the 'openapi' extra; run: "):
        AgentPool(manifest())


@pytest.mark.soak
def test_the_command_line_works_without_the_converter(manifest):
    program = "import sys; sys.modules['fastmcp'] = None; from agentpool_server.cli import main; main()"

    def run(config):
        command = [sys.executable, "-c", program, "run", config, "desk", "hello"]
        return subprocess.run(command, env=child_env(), capture_output=True, text=True, timeout=DEADLINE)

    assert "alpha says: hello" in run(manifest(enabled=False)).stdout
    assert "needs the 'openapi' extra; run: " in run(manifest()).stderr
