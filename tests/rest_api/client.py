"""A client of the REST API that checks every response against the OpenAPI document that the daemon serves."""

import json
import re
from contextlib import contextmanager
from typing import NamedTuple

import httpx2
from jsonschema import Draft202012Validator

from tests.support.daemon import DEADLINE

MANIFEST = """
name: shop
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}, native: {type: int}}}}
server: {drain_timeout: 0}
agents:
  desk:
    description: Answers questions about orders.
    model: house
    tools:
      - shop.find_order
      - shop.slow_async
      - {import_path: shop.refund, requires_confirmation: true}
  judge: {model: house, output_type: Verdict}
  patient: {model: house}
teams:
  panel: {mode: sequential, members: [desk, judge]}
"""


class Frame(NamedTuple):
    id: str | None
    type: str
    data: dict


class Api:
    def __init__(self, daemon, headers=None):
        self.daemon = daemon
        self.http = httpx2.Client(base_url=f"{daemon.url}/api/v1", headers=headers, timeout=DEADLINE, trust_env=False)
        self.document = self.http.get("/openapi.json").json()

    def close(self):
        self.http.close()

    def send(self, method, path, status=None, **options):
        response = self.http.request(method, path, **options)
        assert status in (None, response.status_code), response.text
        if response.content:
            self._validator(response).validate(response.json())
        else:
            assert "content" not in self._described(response)
        return response

    def get(self, path, status=200, /, **params):
        return self.send("GET", path, status, params=params).json()

    def post(self, path, status=200, headers=None, **body):
        return self.send("POST", path, status, json=body or None, headers=headers).json()

    def invoke(self, input, status=200, agent="desk", **body):
        return self.post(f"/agents/{agent}/invoke", status, input=input, **body)

    def everything(self, path, **params):
        """All the items of a list, two to a page."""
        page = self.get(path, limit=2, **params)
        items = page["items"]
        while page["next"]:
            page = self.get(path, limit=2, after=page["next"], **params)
            items += page["items"]
        return items

    @contextmanager
    def stream(self, method, path, **options):
        with self.http.stream(method, path, **options) as response:
            assert response.status_code == 200, response.read()
            yield self._frames(response)

    def events(self, run_id, **options):
        with self.stream("GET", f"/runs/{run_id}/events", **options) as frames:
            return list(frames)

    def invoke_stream(self, input, agent="desk", headers=None, **body):
        path = f"/agents/{agent}/invoke/stream"
        with self.stream("POST", path, json={"input": input, **body}, headers=headers) as frames:
            return list(frames)

    def _frames(self, response):
        validator, fields = self._validator(response), {}
        for line in response.iter_lines():
            if line:
                name, _, value = line.partition(": ")
                fields[name] = value
            elif "data" in fields:
                frame, fields = Frame(fields.get("id"), fields["event"], json.loads(fields["data"])), {}
                validator.validate(frame.data)
                yield frame

    def _described(self, response):
        path = response.request.url.raw_path.decode().partition("?")[0]
        paths = self.document["paths"]  # as OpenAPI has it, a concrete path comes before a template
        (item,) = [paths[path]] if path in paths else (paths[at] for at in paths if re.fullmatch(_pattern(at), path))
        return item[response.request.method.lower()]["responses"][str(response.status_code)]

    def _validator(self, response):
        schema = self._described(response)["content"][response.headers["content-type"].partition(";")[0]]["schema"]
        if "contentSchema" in (data := schema.get("properties", {}).get("data", {})):  # an event's
            schema = data["contentSchema"]
        # Closed, so that a field which the document does not name fails too.
        schemas = {
            name: {**part, "additionalProperties": False} if "properties" in part else part
            for name, part in self.document["components"]["schemas"].items()
        }
        return Draft202012Validator({**schema, "components": {"schemas": schemas}})


def until(frames, kind):
    """The frames up to and with the first of this type."""
    seen = []
    for frame in frames:
        seen.append(frame)
        if frame.type == kind:
            return seen
    raise AssertionError(f"no {kind} in {seen}")


def text_of(frames):
    return "".join(frame.data["text"] for frame in frames if frame.type == "text_delta")


def _pattern(template):
    return re.sub(r"{\w+}", "[^/]+", template)
