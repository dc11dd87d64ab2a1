from contextlib import closing, contextmanager

import pytest

from tests.rest_api.client import Api
from tests.support.daemon import Daemon, write_manifest

KEYS = {name: f"{name}-key-0123456789abcdef" for name in ("root", "ann", "bob", "bot")}

MANIFEST = f"""
_model: &model {{base_url: "${{UPSTREAM_URL}}", api_key: very-secret-key}}
_tools: &tools [shop.find_order, {{import_path: shop.refund, requires_confirmation: true}}]
server:
  drain_timeout: 0
  auth:
    api_keys:
      - {{key: {KEYS["root"]}, user: root, roles: [admin]}}
      - {{key: {KEYS["ann"]}, user: ann}}
      - {{key: {KEYS["bob"]}, user: bob}}
      - {{key: {KEYS["bot"]}, user: ann, can_approve: false}}
responses:
  Verdict: {{response_schema: {{type: inline, fields: {{ok: {{type: bool}}}}}}}}
agents:
  desk: {{model: {{<<: *model, identifier: "openai:desk"}}, tools: *tools}}
  echo: {{model: {{<<: *model, identifier: "openai:echo"}}}}
  judge: {{model: {{<<: *model, identifier: "openai:judge"}}, output_type: Verdict}}
  boss: {{model: {{<<: *model, identifier: "openai:boss"}}, workers: [{{name: chain}}]}}
  sender: {{model: {{<<: *model, identifier: "openai:sender"}}, connections: [{{name: echo}}]}}
  shout: {{type: python, import_path: own.shout}}
  tally: {{type: python, import_path: own.Tally}}
teams:
  pair: {{mode: sequential, members: [echo, desk]}}
  both: {{mode: parallel, members: [echo, desk]}}
  outer: {{mode: sequential, members: [echo, chain]}}
graphs:
  chain:
    steps: [{{id: a, function: own.a}}, {{id: b, function: own.b}}, {{id: c, function: own.c}}]
  polish:
    output: draft
    steps:
      - {{id: draft, function: own.a, prompt_template: "{{{{ steps.draft or input }}}}"}}
      - {{id: check, function: own.long}}
    edges:
      - {{from: start, to: draft}}
      - {{from: draft, to: check}}
      - {{from: check, to: draft, condition: "!output"}}
      - {{from: check, to: end, condition: output}}
  fan:
    steps: [{{id: a, function: own.a}}, {{id: b, function: own.b}}, {{id: c, function: own.c}}]
    edges: [{{from: start, to: [a, b]}}, {{from: [a, b], to: c}}, {{from: c, to: end}}]
  judged:
    steps: [{{id: rate, agent: judge}}, {{id: read, function: own.verdict}}]
"""

CODE = """
from pathlib import Path

from pydantic import BaseModel

from agentpool import GraphAgent, GraphBuilder, MessageNode, sketch


def step(letter):
    def work(value):
        with Path(__file__).with_name("calls.txt").open("a") as calls:
            calls.write(f"{letter}:{value}\\n")
        if "broken" in str(value) and letter == "b":
            raise ValueError("no good")
        return f"{value}{letter}"

    return work


a, b, c = map(step, "abc")


def long(text):
    return len(text) >= 4


def verdict(given):
    return "yes" if given.ok else "no"


class Shout(MessageNode):
    view = sketch(("start", "trim"), ("trim", "raise"), ("raise", "end"))

    async def process(self, turn):
        return await turn.step("raise", str.upper, await turn.step("trim", str.strip, turn.input.text))


shout = Shout("shout")


class Count(BaseModel):
    text: str
    words: int = 0
    output: str = ""


class Tally(GraphAgent[Count]):
    def build_graph(self):
        graph = GraphBuilder(self.name).add_node("count", lambda state: {"words": len(state.text.split())})
        return graph.add_node("tell", lambda state: {"output": f"{state.words} in {state.text}"})
"""


class Debugging(Api):
    def __init__(self, daemon):
        super().__init__(daemon, headers={"X-API-Key": KEYS["root"]})

    @contextmanager
    def acting_as(self, name):
        self.http.headers["X-API-Key"] = KEYS[name]
        try:
            yield
        finally:
            self.http.headers["X-API-Key"] = KEYS["root"]

    def checkpoints(self, run):
        return {point["path"]: point for point in self.everything(f"/runs/{run['run_id']}/checkpoints")}

    def paused(self, run):
        return [path for path, point in self.checkpoints(run).items() if point["status"] == "paused"]

    def edit(self, run, status=200, **body):
        return self.send("PATCH", f"/runs/{run['run_id']}/state", status, json=body).json()

    def resume(self, run, status=200, **body):
        return self.post(f"/runs/{run['run_id']}/continue", status, **body)

    def rerun(self, run, at, status=200, **body):
        return self.send("POST", f"/runs/{run['run_id']}/rerun", status, json={"path": at, **body}).json()

    def spans(self, run):
        return self.get(f"/runs/{run['run_id']}/timeline")["spans"]

    def calls(self, marker):
        return [line for line in (self.folder / "calls.txt").read_text().splitlines() if marker in line]


@pytest.fixture(scope="package")
def api(tmp_path_factory, upstream):
    config = write_manifest(tmp_path_factory.mktemp("debugger"), MANIFEST, {"own.py": CODE})
    with Daemon(config, "--protocol", "rest") as daemon, closing(Debugging(daemon)) as api:
        api.folder = config.parent
        yield api
