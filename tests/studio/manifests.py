MANIFEST = """
name: shop
default_agent: desk
server: {drain_timeout: 0}
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
  other: {identifier: "openai:other", base_url: "${UPSTREAM_URL}", api_key: tiny}
builder: {model: house}
agents:
  desk:
    description: Answers questions about orders.
    model: house
    system_prompt: Never guess.
    tools:
      - {import_path: shop.find_order, category: read_only}
      - {import_path: shop.refund, requires_confirmation: true}
      - type: question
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
teams:
  panel: {mode: parallel, members: [desk, watch]}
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
"""

FILES = {
    "steps.py": """
        def shout(text):
            return text.upper()


        def sign(text):
            return f"{text}, signed"
    """,
    "menu.txt": "sencha\noolong\nassam\n",
}
