"""A stand-in for Google. It routes by the discovery documents that Google's client ships, and checks each request,
its scopes and each response against them."""

import base64
import json
import re
from datetime import date, datetime
from functools import cache
from urllib.parse import parse_qs, unquote

from googleapiclient.discovery_cache import get_static_doc

_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


class Google:
    """An answer for `Site`. `replies` has a body, an error status or a function for a method's id."""

    def __init__(self, scopes):
        self.scopes, self.replies, self.calls = set(scopes), {}, []

    def __call__(self, request):
        if request.path == "/token":
            if parse_qs(request.content.decode())["refresh_token"] != ["refresh"]:
                return 400, {"error": "invalid_grant"}
            return 200, {"access_token": "access", "expires_in": 3600}
        assert request.headers["authorization"] == "Bearer access"
        document, method, arguments = _route(request)
        assert self.scopes & set(method["scopes"]), f"no scope allows {method['id']}"
        parameters = document["parameters"] | method["parameters"]
        for name, values in request.query.items():
            assert parameters[name].get("repeated") or len(values) == 1
            for value in values:
                _check(value if parameters[name]["type"] == "string" else json.loads(value), parameters[name], document)
            arguments[name] = ",".join(values)
        assert all(name in arguments for name, parameter in parameters.items() if parameter.get("required"))
        assert bool(request.content) == ("request" in method)
        if request.content:
            _check(request.json, method["request"], document)
            arguments["body"] = request.json
        self.calls.append((method["id"], arguments))
        reply = self.replies[method["id"]]
        reply = reply(arguments) if callable(reply) else reply
        if isinstance(reply, int):
            return reply, {"error": {"code": reply, "message": "Refused"}}
        if "response" not in method:
            assert reply is None
            return 204, None
        _check(reply, method["response"], document)
        return 200, reply

    def calls_to(self, id):
        return [arguments for called, arguments in self.calls if called == id]


@cache
def _documents():
    return [json.loads(get_static_doc(*api)) for api in (("calendar", "v3"), ("gmail", "v1"), ("tasks", "v1"))]


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from _methods(inner)


def _route(request):
    for document in _documents():
        for method in _methods(document):
            pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", f"/{document['servicePath']}{method['path']}")
            if method["httpMethod"] == request.method and (found := re.fullmatch(pattern, request.path)):
                return document, method, {name: unquote(value) for name, value in found.groupdict().items()}
    raise AssertionError(f"Google has no {request.method} {request.path}")


def _check(value, schema, document):
    schema = document["schemas"][schema["$ref"]] if "$ref" in schema else schema
    assert isinstance(value, _TYPES[schema["type"]]) and value in schema.get("enum", [value]), (value, schema)
    match schema["type"], schema.get("format"):
        case "object", _:
            for name, inner in value.items():
                _check(inner, schema["properties"][name], document)
        case "array", _:
            for inner in value:
                _check(inner, schema["items"], document)
        case "integer", _:
            assert int(schema.get("minimum", value)) <= value <= int(schema.get("maximum", value))
        case _, "date-time":
            assert "T" in value and datetime.fromisoformat(value).tzinfo
        case _, "date":
            date.fromisoformat(value)
        case _, "byte":
            base64.b64decode(value, altchars="-_", validate=True)
