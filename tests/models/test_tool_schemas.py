"""Schemas that providers refuse are reshaped, and the tool still gets arguments for its real one."""

import json

import pytest
from jsonschema import Draft202012Validator
from pydantic_ai import Tool

from tests.models.stand_ins import answer, call, desk
from tests.support.site import Site
from tests.tools.test_mcp_connection import RawMcpServer

pytestmark = pytest.mark.sample("api")

APIS = ["chat", "responses", "anthropic"]
TEXT = {"type": "string"}
BY_ID = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"], "additionalProperties": False}
BY_MAIL = {"type": "object", "properties": {"mail": TEXT}, "required": ["mail"], "additionalProperties": False}
tool = None


def taking(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture
def offer(monkeypatch):
    """Has the model call a tool. Gives the definition and the schema that it was sent, and what the tool got."""

    async def offer(api, schema, arguments, **agent):
        received = []
        made = Tool.from_schema(lambda **given: received.append(given) or "done", "find_order", "Finds.", schema)
        monkeypatch.setitem(globals(), "tool", made)
        agent["tools"] = [f"{__name__}.tool"]
        async with desk(call(api, **arguments), answer(api), api=api, agent=agent) as (node, provider):
            assert (await node.run("hi")).content == "ok"
        [sent] = provider.requests[0].body["tools"]
        sent = sent.get("function", sent)
        return sent, sent.get("parameters") or sent["input_schema"], received

    return offer


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "schema",
    [
        taking(data={"type": "object"}) | {"required": ["data"]},
        taking(data={"type": "object", "properties": {}}),
        taking(data={"anyOf": [{"type": "object"}, {"type": "null"}]}),
        taking(data={"$ref": "#/$defs/Data"}) | {"$defs": {"Data": {"type": "object"}}},
        taking(data={"allOf": [taking(colour=TEXT), taking(size=TEXT)]}),
        {"type": "object"},
    ],
)
async def test_a_free_form_object_stays_open(offer, api, schema):
    arguments = {"data": {"colour": "red", "other": None}}
    definition, sent, received = await offer(api, schema, arguments)
    Draft202012Validator(sent).validate(arguments)
    assert (bool(definition.get("strict")), received) == (False, [arguments])


async def test_a_closed_schema_is_still_strict(offer):
    definition, sent, _ = await offer("chat", BY_ID, {"id": 7})
    assert (definition["strict"], sent) == (True, BY_ID)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("schema", "given", "real"),
    [
        ({"anyOf": [BY_ID, BY_MAIL]}, {"mail": "a@b"}, {"mail": "a@b"}),
        ({"type": "object", "oneOf": [BY_ID, BY_MAIL]}, {"id": 7, "mail": ""}, {"id": 7}),
        ({"anyOf": [{"$ref": "#/$defs/A"}, BY_MAIL], "$defs": {"A": BY_ID}}, {"id": 7}, {"id": 7}),
        ({"allOf": [taking(a=TEXT), taking(b=TEXT)]}, {"a": "1", "b": "2"}, {"a": "1", "b": "2"}),
        (taking(a=TEXT, b=TEXT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": "2"}, {"b": "2"}),
        (taking(a=TEXT) | {"not": {"required": ["b"]}}, {"a": "1"}, {"a": "1"}),
        ({"$ref": "#/definitions/A", "definitions": {"A": BY_ID}}, {"id": 7}, {"id": 7}),
    ],
)
async def test_the_top_of_a_schema_is_one_plain_object(offer, api, schema, given, real):
    _, sent, received = await offer(api, schema, given)
    assert sent["type"] == "object" and not sent.keys() & {"anyOf", "oneOf", "allOf", "not", "enum", "$ref"}
    assert given.keys() <= sent["properties"].keys()
    Draft202012Validator(sent).validate(given)
    assert received == [real]


@pytest.mark.parametrize("api", APIS)
async def test_older_and_looser_spellings_become_valid_json_schema(offer, api):
    schema = taking(
        tags={"type": "array"},
        pair={"type": "array", "items": [TEXT, TEXT]},
        count={"type": "int", "minimum": 0, "exclusiveMinimum": True, "required": True},
        name={"type": "string", "pattern": r"^\p{L}+$", "description": None},
    )
    _, sent, _ = await offer(api, schema, {"count": 1})
    Draft202012Validator.check_schema(sent)
    assert sent["properties"]["tags"] == {"type": "array", "items": {}}
    assert sent["properties"]["count"] == {"type": "integer", "exclusiveMinimum": 0}
    assert sent["properties"]["name"] == {"type": "string", "description": r"Must match ^\p{L}+$"}


async def test_references_that_multiply_or_loop_are_followed_once(offer):
    levels = {f"L{n}": {"anyOf": [{"$ref": f"#/$defs/L{n + 1}"}] * 2} for n in range(40)}
    schema = {"$ref": "#/$defs/L0", "$defs": levels | {"L40": BY_ID | {"allOf": [{"$ref": "#/$defs/L0"}]}}}
    _, sent, received = await offer("chat", schema, {"id": 7})
    assert (list(sent["properties"]), received) == (["id"], [{"id": 7}])


async def test_names_that_anthropic_refuses_are_replaced_and_restored(offer):
    schema = taking(**{"$top": TEXT, "_top": TEXT, "filter[name]": TEXT}) | {"required": ["$top"]}
    _, sent, received = await offer("anthropic", schema, {"_top_2": "a", "_top": "b", "filter_name_": "c"})
    assert (list(sent["properties"]), sent["required"]) == (["_top_2", "_top", "filter_name_"], ["_top_2"])
    assert received == [{"$top": "a", "_top": "b", "filter[name]": "c"}]


@pytest.mark.parametrize("agent", [{}, {"capabilities": [{"type": "Thinking"}]}])
async def test_arguments_are_fitted_only_where_the_real_schema_refuses_them(offer, agent):
    schema = taking(skip=TEXT, clear={"type": ["string", "null"]}, data={"type": "object"}, text=TEXT)
    data = json.dumps({"a": 1})
    *_, received = await offer("chat", schema, {"skip": None, "clear": None, "data": data, "text": data}, **agent)
    assert received == [{"clear": None, "data": {"a": 1}, "text": data}]


@pytest.mark.parametrize("api", APIS)
async def test_an_mcp_tool_is_reshaped_and_gets_arguments_for_its_real_schema(api):
    server = RawMcpServer()
    server.tools = [{"name": "find_order", "inputSchema": {"type": "object", "oneOf": [BY_ID, BY_MAIL]}}]
    with Site(server) as site:
        agent = {"mcp_servers": [{"name": "crm", "url": site.url}]}
        async with desk(call(api, id=7, mail=""), answer(api), api=api, agent=agent) as (node, provider):
            assert (await node.run("hi")).content == "ok"
    sent = sent_schema(provider)
    assert ("oneOf" in sent, list(sent["properties"])) == (False, ["id", "mail"])
    calls = [request.json["params"] for request in site.requests if b'"tools/call"' in request.content]
    assert [each["arguments"] for each in calls] == [{"id": 7}]


async def test_an_openapi_tool_is_reshaped_and_gets_arguments_for_its_real_schema():
    operation = {
        "operationId": "find_order",
        "parameters": [
            {"name": "$top", "in": "query", "schema": {"type": "integer"}},
            {"name": "filter[name]", "in": "query", "schema": {"type": "string", "pattern": r"^\p{L}+$"}},
        ],
        "responses": {"200": {"description": "Orders"}},
    }
    spec = {"openapi": "3.0.3", "info": {"title": "Shop", "version": "1"}, "paths": {"/orders": {"get": operation}}}
    with Site(lambda request: (200, spec if request.path == "/spec.json" else [])) as site:
        agent = {"tools": [{"type": "openapi", "spec": f"{site.url}/spec.json", "base_url": site.url}]}
        replies = call("anthropic", _top=3, filter_name_="Åsa"), answer("anthropic")
        async with desk(*replies, api="anthropic", agent=agent) as (node, provider):
            assert (await node.run("hi")).content == "ok"
    sent = sent_schema(provider)["properties"]
    assert (list(sent), "pattern" in sent["filter_name_"]) == (["_top", "filter_name_"], False)
    assert site.requests[-1].query == {"$top": ["3"], "filter[name]": ["Åsa"]}


def sent_schema(provider):
    tools = [each.get("function", each) for each in provider.requests[0].body["tools"]]
    return next(each.get("parameters") or each["input_schema"] for each in tools if each["name"] == "find_order")
