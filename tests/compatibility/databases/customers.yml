# From 0.2.0 on, the workspace `shop` of the stored databases was written with this manifest. Add to it, but change
# nothing that is here.
approvals: {expire_after: 36500d}
storage: {encryption_key: the-key-of-the-stored-databases-and-no-secret}

server:
  auth:
    api_keys:
      - {key: the-admins-key-in-the-stored-databases, user: ops, workspace: shop, roles: [admin, finance]}

limits:
  budgets: {per_workspace: 500/month}

knowledge:
  handbook: {paths: [handbook]}

agents:
  concierge:
    model:
      type: scripted
      rules:
        - {match: 'refund (?P<id>\d+)', call: {tool: refund, arguments: {order_id: "{id}"}}, reply: "{result}"}
        - {match: invoice, call: {tool: handoff, arguments: {agent: billing, reason: An invoice.}}}
        - {match: 'remember (?P<fact>.+)', call: {tool: remember, arguments: {text: "{fact}"}}, reply: Noted.}
        - {match: returns, call: {tool: search_knowledge, arguments: {query: returns}}, reply: "{result}"}
        - {match: receipt, call: {tool: receipt}, reply: Here it is.}
        - {reply: "You said: {input}"}
    tools:
      - {type: knowledge, bases: [handbook]}
      - {type: user_memory}
      - receipts.receipt
      - import_path: shop.refund
        approval:
          - {when: "args.order_id > 50", then: ask, role: finance, reason: A large order.}
          - {then: ask}
    handoffs: [billing]
  billing:
    model: {identifier: "openai:billing", base_url: "${UPSTREAM_URL}", price: {input: 1, output: 2}}
  sales:
    model: {type: scripted, rules: [{call: {tool: whoami}, reply: "{result}"}]}
    mcp_servers: [{name: crm, url: "${CRM_URL}", auth: {type: oauth}}]
