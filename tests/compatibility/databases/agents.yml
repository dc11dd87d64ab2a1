# The stored databases were written with this manifest. Add to it, but change nothing that is here.
approvals: {expire_after: 36500d}

model_variants:
  house:
    type: scripted
    rules:
      - {match: 'refund (?P<id>\d+)', call: {tool: refund, arguments: {order_id: "{id}"}}, reply: "{result}"}
      - {match: 'order (?P<id>\d+)', call: {tool: find_order, arguments: {order_id: "{id}"}}, reply: "{result}"}
      - {reply: "You said: {input}"}

agents:
  clerk:
    model: {type: scripted, rules: [{call: {tool: refund, arguments: {order_id: 1}}, reply: Please refund 7}]}
    tools: [shop.refund]
  desk:
    model: house
    tools: [shop.find_order, {import_path: shop.refund, requires_confirmation: true}]
  writer:
    model: {type: scripted, rules: [{reply: "Dear customer: {input}"}]}

teams:
  support: {mode: sequential, members: [clerk, desk, writer]}
