# A support desk for a shop's customers. See docs/guides/support.md.
# Set OPENAI_API_KEY, and set SITE_KEY, FINANCE_KEY and ADMIN_KEY to three long random strings.
name: support
default_agent: desk

server:
  auth:
    api_keys:
      - {key: "${SITE_KEY}", user: site, can_name_end_users: true, agents: [desk, billing]}
      - {key: "${FINANCE_KEY}", user: accounts, roles: [finance]}
      - {key: "${ADMIN_KEY}", user: ops, roles: [admin]}

limits:
  budgets: {per_user: 1/day, per_workspace: 200/month}

model_variants:
  house: {identifier: "openai:gpt-6-luna", max_tokens: 2000}

knowledge:
  handbook: {paths: [demo_handbook], description: The shop's rules for returns and shipping}

agents:
  desk:
    description: Answers questions about orders, returns and shipping, and gives refunds.
    model: house
    system_prompt: |
      You work at the help desk of a tea shop. Be brief, and never guess.
      Search the handbook before you state a rule, and name the file that you found it in.
      Look an order up before you refund it. Hand questions about invoices to billing.
      When a customer tells you a lasting preference, remember it.
    tools:
      - {type: knowledge, bases: [handbook]}
      - {type: user_memory}
      - {import_path: support_shop.find_order, category: read_only}
      - import_path: support_shop.refund
        approval:
          - {when: "args.amount > 500", then: deny, reason: Refunds that large go through accounting.}
          - {when: "args.amount > 50", then: ask, role: finance, reason: The refund is over $50.}
          - {then: allow}
    handoffs: [billing]

  billing:
    description: Answers questions about invoices and payments.
    model: house
    system_prompt: You work in a tea shop's billing department. Hand anything else back to the desk.
    tools:
      - {import_path: support_shop.find_order, category: read_only}
    handoffs: [desk]
