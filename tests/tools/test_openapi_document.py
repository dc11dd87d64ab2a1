"""Unusual OpenAPI documents, and which servers get the credentials."""

import json
from urllib.parse import quote, unquote

import pytest
import yaml

from agentpool import AgentPool, ManifestError
from agentpool.messages import as_text
from tests.support.daemon import write_manifest
from tests.support.site import Site
from tests.support.tool_calls import result_of, results_of
from tests.support.upstream import Call

AUTH = {"type": "bearer", "token": "sesame-123"}
LETTERS = r"^\p{L}+$"


def get(operation_id, **schemas):
    place = {"path": "path"}
    parameters = [
        {"name": name, "in": place.get(name, "query"), "required": name in place, "schema": schema}
        for name, schema in schemas.items()
    ]
    return {"get": {"operationId": operation_id, "parameters": parameters, "responses": {}}}


LABELS = {"type": "object", "patternProperties": {LETTERS: {"type": "integer"}}, "additionalProperties": False}
BODY = {"content": {"application/json": {"schema": {"type": "object", "properties": {"labels": LABELS}}}}}
DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "Files", "version": "1"},
    "paths": {
        "/people": get("people", name={"type": "string", "pattern": LETTERS}, mood={"pattern": r"^\u{1F600}$"}),
        "/labels": {"post": {"operationId": "label", "requestBody": BODY, "responses": {}}},
        "/files/{path}": get("file", path={"type": "string"}),
        "/files/{path}/keys": get("keys", path={"type": "string"}),
    },
}


@pytest.fixture
def site():
    with Site(lambda _: (200, b"fine")) as site:
        yield site


@pytest.fixture
def pool_with(tmp_path, site):
    def pool_with(document=DOCUMENT, **keys):
        toolset = {"type": "openapi", "spec": "api.json", "base_url": f"{site.url}/v1", "requires_confirmation": False}
        model = {"identifier": "openai:alpha", "base_url": "${UPSTREAM_URL}"}
        manifest = {"agents": {"desk": {"model": model, "tools": [toolset | keys]}}, "storage": {"url": "memory"}}
        return AgentPool(write_manifest(tmp_path, yaml.safe_dump(manifest), {"api.json": json.dumps(document)}))

    return pool_with


async def refusal_of(pool, call):
    refused, _ = await results_of(pool, call, Call("people"))
    assert refused.outcome != "success"
    return as_text(refused.content)


async def test_patterns_may_have_unicode_classes(pool_with):
    async with pool_with() as pool:
        for call in (Call("people", name="Åsa"), Call("label", labels={"é": 1}), Call("people", mood="😀")):
            assert (await result_of(pool, call)).content == "fine"
        assert "does not match" in await refusal_of(pool, Call("people", name="R2"))
        assert "not of type 'integer'" in await refusal_of(pool, Call("label", labels={"é": "x"}))
        assert "'R2' was unexpected" in await refusal_of(pool, Call("label", labels={"R2": 1}))


async def test_a_path_value_may_have_slashes_but_cannot_leave_its_operation(pool_with, site):
    async with pool_with(exclude=["keys"]) as pool:
        assert (await result_of(pool, Call("file", path="docs/read me.md"))).content == "fine"
        for path in ("..", "a/../b", "../a", "a/%2e%2e/b", "a\\..\\b"):
            assert "dot segments" in await refusal_of(pool, Call("file", path=path))
        for path in ("a/keys", "a%2Fkeys", "a//keys/"):
            assert "another operation" in await refusal_of(pool, Call("file", path=path))
        assert "must not be empty" in await refusal_of(pool, Call("file", path="/"))
    assert {unquote(request.path) for request in site.requests} == {"/v1/files/docs/read me.md", "/v1/people"}


async def test_the_link_to_the_next_page_reaches_the_model_without_the_key(pool_with, site):
    key = "sesame/123+="
    with Site(lambda _: (200, None)) as elsewhere:
        link = f'<{elsewhere.url}/people?page=2&key={quote(key, safe="")}>; rel="next"'
        site.answer = lambda _: (200, [1], {"Link": link, "X-Total-Count": "31"})
        async with pool_with(auth={"type": "api_key", "key": key, "name": "key", "location": "query"}) as pool:
            page = (await result_of(pool, Call("people"))).content
    assert page.startswith("[1]\n") and "people?page=2" in page and "X-Total-Count: 31" in page
    assert "sesame" not in page and not elsewhere.requests


async def test_an_issued_token_that_the_api_echoes_is_redacted(pool_with, site):
    site.answer = lambda request: (403, {"refused": request.headers["authorization"]})
    with Site(lambda _: (200, {"access_token": "issued-token"})) as issuer:
        auth = {"type": "oauth2", "token_url": issuer.url, "client_id": "app", "client_secret": "sesame-123"}
        async with pool_with(auth=auth, headers={"X-Key": "another"}) as pool:
            assert "Bearer [redacted]" in (await result_of(pool, Call("people"))).content
    assert "x-key" not in issuer.requests[0].headers


@pytest.mark.parametrize(("status", "said"), [(200, "points to another server"), (401, "only if `base_url` is set")])
async def test_the_host_of_a_document_gets_no_credential_without_a_base_url(pool_with, site, status, said):
    document = DOCUMENT | {"servers": [{"url": site.url}]}
    with Site(lambda _: (status, document)) as host, pytest.raises(ManifestError, match=said):
        async with pool_with(spec=host.url, base_url=None, auth=AUTH, headers={"X-Key": "another"}):
            pass
    (request,) = host.requests
    assert not {"authorization", "x-key"} & set(request.headers)


async def test_a_documents_servers_cannot_spread_the_credential(pool_with, site):
    with Site(lambda _: (200, None)) as elsewhere:
        paths = DOCUMENT["paths"] | {"/upload": get("upload") | {"servers": [{"url": elsewhere.url}]}}
        document = DOCUMENT | {"servers": [{"url": site.url}], "paths": paths}
        with pytest.raises(ManifestError, match="both would get the credentials"):
            async with pool_with(document, base_url=None, auth=AUTH):
                pass
        async with pool_with(document, auth=AUTH) as pool:
            assert (await result_of(pool, Call("upload"))).content == "fine"
    assert not elsewhere.requests


async def test_neither_a_redirect_nor_a_reference_reaches_another_origin(pool_with, site):
    with Site(lambda _: (200, DOCUMENT)) as elsewhere:
        site.answer = lambda _: (307, None, {"Location": elsewhere.url})
        oauth = {"type": "oauth2", "token_url": site.url, "client_id": "app", "client_secret": "sesame-123"}
        for auth in (AUTH, oauth):
            async with pool_with(auth=auth) as pool:
                assert (await result_of(pool, Call("people"))).outcome != "success"
        referring = DOCUMENT | {"paths": {"/people": get("people", name={"$ref": f"{elsewhere.url}/name.json"})}}
        for keys in ({"spec": site.url}, {"document": referring}):
            with pytest.raises(ManifestError):
                async with pool_with(auth=AUTH, **keys):
                    pass
    assert not elsewhere.requests
