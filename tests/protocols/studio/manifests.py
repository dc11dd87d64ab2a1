MANIFEST = """
name: shop
default_agent: desk
server: {drain_timeout: 0, allow_private_urls: true, max_body_size: 1MiB}
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
  other: {identifier: "openai:other", base_url: "${UPSTREAM_URL}", api_key: tiny}
builder: {model: house}
agents:
  desk:
    description: Answers questions about orders.
    model: house
    system_prompt: "Never guess.\\nBe brief."
    tools:
      - {import_path: shop.find_order, category: read_only}
      - {import_path: shop.refund, requires_confirmation: true}
      - type: question
      - shop.slow_async
  scribe:
    model: house
    tools: [{type: file_access}]
  chief:
    model: other
    workers: [desk]
  watch:
    display_name: <b>Watch</b>
    description: <img src=x onerror=alert(1)>
    model: other
    system_prompt: Watch the shelves.
    prompt_versions: {versions: {brief: Watch briefly.}}
    triggers: [{type: time, name: yearly, schedule: "0 0 29 2 *", prompt: Count the shelves.}]
  notary: {type: python, import_path: steps.notary}
  tally: {type: python, import_path: steps.Tally}
teams:
  panel: {mode: parallel, members: [desk, watch]}
  tolerant: {mode: parallel, members: [desk, watch], on_error: continue}
  nest: {mode: sequential, members: [panel, polish]}
graphs:
  polish:
    steps:
      - {id: draft, agent: desk}
      - {id: shout, function: steps.shout}
      - {id: sign, function: steps.sign}
    edges:
      - {from: start, to: draft}
      - {from: draft, to: shout}
      - {from: shout, to: shout, condition: "false", label: again}
      - {from: shout, to: sign}
      - {from: sign, to: end}
  forked:
    steps:
      - {id: left, function: steps.shout}
      - {id: right, function: steps.sign}
    edges:
      - {from: start, to: [left, right]}
      - {from: [left, right], to: end}
  grow:
    steps:
      - {id: double, function: steps.double}
      - {id: split, function: steps.split}
      - {id: invert, function: steps.invert}
    edges:
      - {from: start, to: double}
      - {from: double, to: double, condition: "size(output) < 8"}
      - {from: double, to: split, condition: "size(output) >= 8"}
      - {from: split, to: invert, map: true}
      - {from: invert, to: end}
"""

FILES = {
    "steps.py": """
        from pydantic import BaseModel

        from agentpool import GraphAgent, GraphBuilder


        class Count(BaseModel):
            text: str
            words: int = 0
            output: str = ""


        def count(state):
            return {"words": len(state.text.split())}


        def tell(state):
            return {"output": f"{state.words} in {state.text}"}


        class Tally(GraphAgent[Count]):
            def build_graph(self):
                return GraphBuilder(self.name).add_node("count", count).add_node("tell", tell)


        def notary(prompt: str, ctx):
            return "stamped" if ctx.approve("stamp", {"text": prompt}) else "not stamped"


        def shout(text):
            return text.upper()


        def double(text):
            return text * 2


        def split(text):
            return [1, 2, 0]


        def invert(number):
            return 1 / number


        def sign(text):
            return f"{text}, signed"
    """,
    "menu.txt": "sencha\noolong\nassam\n",
}

LANGGRAPH = """
server: {drain_timeout: 0}
agents:
  tally: {type: python, import_path: chain.graph}
"""

LANGGRAPH_FILES = {
    **FILES,
    "chain.py": """
        from langgraph.graph import START, StateGraph
        from steps import Count, count, tell

        graph = StateGraph(Count).add_sequence([count, tell]).add_edge(START, "count").compile()
    """,
}

ACCOUNTS = """
server:
  drain_timeout: 0
  auth:
    stored_keys: true
    api_keys:
      - {key: key-of-ann, user: ann, budget: 1/week}
      - {key: key-of-bob, user: bob, agents: [clerk]}
      - {key: key-of-ops, user: ops, roles: [admin, finance], can_name_end_users: true}
limits:
  budgets: {per_user: 2/day, per_workspace: 50/month}
model_variants:
  large: {identifier: "openai:large", base_url: "${UPSTREAM_URL}", api_key: unused, price: {input: 0, output: 40000}}
  small: {identifier: "openai:small", base_url: "${UPSTREAM_URL}", api_key: unused, price: {input: 0, output: 20000}}
knowledge:
  handbook: {paths: [handbook/], description: Returns and shipping}
agents:
  desk:
    model: large
    tools:
      - {type: knowledge, bases: [handbook]}
      - {type: user_memory}
      - {import_path: shop.refund, requires_confirmation: true}
  clerk: {model: small}
"""

ACCOUNTS_FILES = {
    "handbook/returns.md": "# Returns\n\nYou may return a teapot within <i>30</i> days.\n",
    "handbook/torn.pdf": "This is no PDF.",
}
