# Two replicas behind nginx, on http://localhost:8080. See docs/operating/deploy.md.
name: agentpool

services:
  agentpool:
    build: {context: .., dockerfile: deploy/Dockerfile}
    deploy: {replicas: 2}
    environment:
      AGENTPOOL_DB: postgresql://agentpool@postgres/agentpool
      AGENTPOOL_KEY: ${AGENTPOOL_KEY:?set it to a long random key}
      AGENTPOOL_MODEL: ${AGENTPOOL_MODEL:-scripted}
      AGENTPOOL_URL: ${AGENTPOOL_URL:-http://localhost:8080}
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}
      REDIS_URL: redis://redis:6379
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
    volumes: ["./agents.yml:/agents/agents.yml:ro"]
    init: true  # reaps what tools leave behind
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 60s
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}

  nginx:
    image: nginx:stable-alpine
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    stop_grace_period: 60s
    restart: unless-stopped
    depends_on:
      # It looks up the replicas' addresses only as it starts.
      agentpool: {condition: service_healthy, restart: true}

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: agentpool
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: while it sets itself up, a temporary server answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, agentpool]
      interval: 2s
      retries: 30
    restart: unless-stopped

  redis:
    image: redis:8-alpine
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  database:
