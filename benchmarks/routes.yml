# The agent of bench.yml, once for each route to a provider. NO_PROXY exempts only `localhost` from the proxy.
x-agent: &agent
  system_prompt: You are a helpful assistant.
  tools:
    - shop_tools.find_order
    - shop_tools.search_catalogue
    - shop_tools.stock_level
    - shop_tools.delivery_estimate
    - shop_tools.open_ticket

default_agent: bench
agents:
  bench:
    <<: *agent
    model: {identifier: "openai:gpt-4o-mini", base_url: "${BENCH_UPSTREAM}/v1", api_key: unused}
  responses:
    <<: *agent
    model: {identifier: "openai:gpt-4o-mini", base_url: "${BENCH_UPSTREAM}/v1", api_key: unused, api_type: responses}
  anthropic:
    <<: *agent
    model: {identifier: "anthropic:claude-haiku-4-5", base_url: "${BENCH_UPSTREAM}", api_key: unused}
  tls:
    <<: *agent
    model: {identifier: "openai:gpt-4o-mini", base_url: "https://localhost:${BENCH_TLS_PORT}/v1", api_key: unused}
  proxied:
    <<: *agent
    model: {identifier: "openai:gpt-4o-mini", base_url: "https://127.0.0.1:${BENCH_TLS_PORT}/v1", api_key: unused}
