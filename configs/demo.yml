# A small shop. It runs on scripted models, which follow the rules at the end of this file and need no key.
# Open http://127.0.0.1:8000 to see it in Studio. For a real model, set AGENTPOOL_MODEL (say, to openai:gpt-6-luna)
# and the provider's key.
name: shop
default_agent: desk

builder:
  model: ${AGENTPOOL_MODEL:-scripted_builder}

stored_agents:
  models: [house]

knowledge:
  handbook: {paths: [demo_handbook], description: The shop's rules for returns and shipping}

responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}, notes: {type: str}}}}

agents:
  desk:
    description: Looks up orders and the handbook, and refunds orders once a person approves.
    model: ${AGENTPOOL_MODEL:-scripted_desk}
    system_prompt: You work at the help desk of a tea shop. Use your tools for orders, refunds and rules, and be brief.
    tools:
      - import_path: demo_shop.find_order
        category: read_only
      - import_path: demo_shop.refund
        requires_confirmation: true
      - {type: knowledge, bases: [handbook], max_results: 1}
    handoffs: [billing]
    triggers:
      - {type: time, name: morning, schedule: "0 9 * * 1", prompt: "Where is order 9?", skip_missed: true}

  billing:
    description: Answers questions about invoices and payments.
    model: ${AGENTPOOL_MODEL:-scripted_billing}
    system_prompt: You work in a tea shop's billing department. Hand anything else back to the desk.
    tools:
      - import_path: demo_shop.find_order
        category: read_only
    handoffs: [desk]

  writer:
    description: Turns notes into a letter to the customer.
    model: ${AGENTPOOL_MODEL:-scripted_writer}
    system_prompt: Turn the help desk's notes into a short, friendly letter to the customer. Add no facts.
    prompt_versions:
      versions:
        brief: Turn the help desk's notes into a letter of two sentences. Add no facts.
      split: {base: 80, brief: 20}

  sommelier:
    description: Knows the teas, and how to brew them.
    model: ${AGENTPOOL_MODEL:-scripted_sommelier}
    system_prompt: Recommend a tea that suits the customer, with a small table on how to brew it.

  critic:
    description: Checks a letter before it is sent.
    model: ${AGENTPOOL_MODEL:-scripted_critic}
    system_prompt: A letter is ok if it thanks the customer. Otherwise say in the notes what to add.
    output_type: Verdict

teams:
  support:
    description: The desk deals with the request, and the writer words the reply.
    mode: sequential
    members: [desk, writer]

  counter:
    description: The desk and the sommelier answer side by side.
    mode: parallel
    members: [desk, sommelier]

graphs:
  letter:
    description: Looks the order up, and mends a letter until the critic is content. Try it in the debugger.
    output: draft
    max_steps: 12
    steps:
      - {id: look_up, agent: desk}
      - id: draft
        agent: writer
        prompt_template: "{{ steps.look_up }}{% if steps.check %} {{ steps.check.notes }}{% endif %}"
      - {id: check, agent: critic}
    edges:
      - {from: start, to: look_up}
      - {from: look_up, to: draft}
      - {from: draft, to: check}
      - {from: check, to: draft, condition: "!output.ok", label: mend}
      - {from: check, to: end, condition: output.ok, label: ok}

model_variants:
  house: ${AGENTPOOL_MODEL:-scripted_desk}

  scripted_desk:
    type: scripted
    delay: 0.02
    rules:
      - match: invoice
        call: [{tool: handoff, arguments: {agent: billing, reason: The customer asks about an invoice.}}]
      - match: 'refund\D*(?P<id>\d+)'
        reasoning: A refund moves money, so a person has to approve it.
        call: [{tool: refund, arguments: {order_id: "{id}"}}]
        reply: "{result}"
      - match: 'order\D*(?P<id>\d+)'
        reasoning: I should look up order {id}.
        call: [{tool: find_order, arguments: {order_id: "{id}"}}]
        reply: "{result}"
      - match: 'return|shipping|\bship\b|deliver|parcel|postage|handbook'
        reasoning: The handbook should say.
        call: [{tool: search_knowledge, arguments: {query: "{input}"}}]
        reply: "{result}"
      - reply: >-
          I am a scripted model, and I know four things. Ask "Where is order 7?" to see a tool call,
          say "Refund order 7" to see an approval, ask "Can I return a teapot?" to see a search of the handbook,
          or ask for "the invoice for order 7" to see a handoff.
          Set AGENTPOOL_MODEL to talk to a real model.

  scripted_billing:
    type: scripted
    delay: 0.02
    rules:
      - match: 'invoice\D*(?P<id>\d+)'
        call: [{tool: find_order, arguments: {order_id: "{id}"}}]
        reply: "This is billing. {result} Say thanks to get back to the desk."
      - match: '^(?!.*invoice).*(thank|order|refund)'
        call: [{tool: handoff, arguments: {agent: desk, reason: Billing is done.}}]
      - reply: This is billing. Ask for "the invoice for order 7", or say thanks to get back to the desk.

  scripted_writer:
    type: scripted
    delay: 0.02
    rules:
      - reply: "Dear customer,\n\n{input}\n\nKind regards,\nThe tea shop"

  scripted_sommelier:
    type: scripted
    delay: 0.02
    rules:
      - reply: |-
          Try our **sencha** while you wait.

          | Tea | Water | Time |
          |---|--:|--:|
          | Sencha | 70 °C | 1 min |
          | Oolong | 90 °C | 3 min |

  scripted_critic:
    type: scripted
    rules:
      - match: thank
        reply: {ok: true, notes: It is ready.}
      - reply: {ok: false, notes: Thank you for shopping with us.}

  scripted_builder:
    type: scripted
    rules:
      - reply:
          name: order-watch
          description: A sample from the scripted model, which drafts this whatever you describe.
          system_prompt: "{input}"
          tools: [find_order]
          cron: "0 9 * * *"
          suggested_query: Where is order 7?
