# Every shorthand and older spelling, in one manifest.
x-careful: &careful {temperature: 0, timeout: 2m}
name: shop
default_agent: desk
storage: {providers: [{type: sql, url: "sqlite:///chat.db"}]}
approvals: {expire_after: 2h}
delegation: {max_depth: "${SHOP_DEPTH:-3}"}
server: {drain_timeout: 500ms, max_body_size: 1MiB, allowed_hosts: [shop.test], local_user: {user: ops}}
skills: []
mcp_servers:
  - python 'order server.py' --fast
  - http://127.0.0.1:9/sse
  - {command: unused, enabled: false}
prompts:
  system_prompts:
    tone: {content: Be kind., category: style}
    short: Be brief.
model_variants:
  house: {<<: *careful, identifier: "openai:gpt-5-mini", base_url: "http://127.0.0.1:9/v1", api_key: house-key-123}
  sturdy: {type: fallback, models: [house, "anthropic:claude-sonnet-4-5", scripted]}
  canned:
    delay: 10ms
    rules:
      - {match: "order (?P<id>\\d+)", call: {tool: find_order, arguments: {id: "{id}"}}, reply: "{result}"}
      - {reply: {ok: true}}
responses:
  Verdict:
    response_schema:
      type: inline
      fields:
        ok: bool
        score: {type: int, constraints: {ge: 1, le: 5}}
        mood: {type: str, constraints: {enum: [good, bad]}, optional: true}
        notes: {type: "list[str]", default: []}
agents:
  desk:
    model: house
    system_prompts: [Hello., {type: library, reference: tone}, {function: shop.today}]
    tools:
      - shop.find_order
      - {import_path: "shop:stock", category: read_only}
      - {type: import_tools, requires_confirmation: true, tools: [shop.refund, {import_path: shop.void, name: cancel}]}
    toolsets: [{type: subagent, agents: [critic, pair]}]
    workers: [critic, {type: team, name: pair}]
    mcp_servers:
      - {url: "http://127.0.0.1:9/mcp", headers: {Authorization: Bearer crm-token-456}, requires_confirmation: [drop]}
      - {type: stdio, command: crm, args: [--port, 8080], env: {CRM_TOKEN: env-token-789, LEVEL: verbose-mode}}
    usage_limits: {request_limit: null, cost_limit: 0.5}
    connections:
      - type: node
        name: critic
        filter_condition: {type: or, conditions: [{type: word_match, words: [refund]}, {type: time, duration: 5m}]}
  critic: {model: "${SHOP_MODEL:-sturdy}", system_prompt: Judge., output_type: Verdict}
  writer: {type: native, model: {type: gemini, identifier: gemini-2.5-pro}}
  parrot: {model: canned, event_handlers: [simple, {type: builtin, handler: detailed}]}
teams:
  pair: {mode: parallel, members: [critic, {name: writer, prompt_template: "{{ prompt }}"}], member_timeout: 30}
graph:
  name: polish
  output: draft
  steps: [{id: draft, agent: pair}, {id: check, agent: critic}]
  edges:
    - {from: start, to: draft}
    - {from: draft, to: [check]}
    - {from: check, to: draft, condition: "!output.ok"}
    - {from: check, to: end, condition: {type: match, field: ok, value: true}}
graphs:
  line: {steps: [{id: one, agent: writer}, {id: two, function: shop.shout}]}
