# What the image, compose.yaml and the Kubernetes manifests serve. Put your own agents here.
server:
  public_url: ${AGENTPOOL_URL:-http://localhost:8000}
  allowed_hosts: [agentpool]
  drain_timeout: 30  # if you raise it, raise the grace periods in compose.yaml and kubernetes/deployment.yaml too
  auth:
    api_keys:
      - {key: "${AGENTPOOL_KEY}", user: ops, roles: [admin]}
  rate_limits:
    per_user: ${AGENTPOOL_RATE:-600/minute}
    storage: ${REDIS_URL:-memory}

agents:
  assistant:
    model: ${AGENTPOOL_MODEL:-scripted}
    system_prompt: You are a helpful assistant.
