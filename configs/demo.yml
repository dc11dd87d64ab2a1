# A small shop. It runs on scripted models, which follow the rules at the end of this file and need no key.
# For a real model, set AGENTPOOL_MODEL (say, to openai:gpt-6-luna) and the provider's key.
name: shop
default_agent: desk

agents:
  desk:
    description: Looks up orders, and refunds them once a person approves.
    model: ${AGENTPOOL_MODEL:-scripted_desk}
    system_prompt: You work at the help desk of a tea shop. Use your tools for orders and refunds, and be brief.
    tools:
      - import_path: demo_shop.find_order
        category: read_only
      - import_path: demo_shop.refund
        requires_confirmation: true

  writer:
    description: Turns notes into a letter to the customer.
    model: ${AGENTPOOL_MODEL:-scripted_writer}
    system_prompt: Turn the help desk's notes into a short, friendly letter to the customer. Add no facts.

teams:
  support:
    description: The desk deals with the request, and the writer words the reply.
    mode: sequential
    members: [desk, writer]

model_variants:
  scripted_desk:
    type: scripted
    delay: 0.02
    rules:
      - match: 'refund\D*(?P<id>\d+)'
        reasoning: A refund moves money, so a person has to approve it.
        call: [{tool: refund, arguments: {order_id: "{id}"}}]
        reply: "{result}"
      - match: 'order\D*(?P<id>\d+)'
        reasoning: I should look up order {id}.
        call: [{tool: find_order, arguments: {order_id: "{id}"}}]
        reply: "{result}"
      - reply: >-
          I am a scripted model, and I know two things. Ask "Where is order 7?" to see a tool call,
          or say "Refund order 7" to see an approval. Set AGENTPOOL_MODEL to talk to a real model.

  scripted_writer:
    type: scripted
    delay: 0.02
    rules:
      - reply: "Dear customer,\n\n{input}\n\nKind regards,\nThe tea shop"
