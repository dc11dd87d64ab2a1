# From the project's root: docker build --file deploy/Dockerfile --tag agentpool .
FROM python:3.11-slim AS build
ARG EXTRAS=postgres,redis,tracing
WORKDIR /source
COPY pyproject.toml README.md requirements-dev.txt ./
COPY src src
RUN python -m venv /opt/agentpool \
    && /opt/agentpool/bin/pip install --no-cache-dir --disable-pip-version-check \
        --constraint requirements-dev.txt ".[${EXTRAS}]"

FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap && rm -r /var/lib/apt/lists
RUN useradd --uid 10001 --user-group --create-home agentpool \
    && install --directory --owner agentpool --group agentpool /agents /agents/.agentpool
COPY --from=build /opt/agentpool /opt/agentpool
COPY deploy/agents.yml /agents/agents.yml
ENV PATH=/opt/agentpool/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /agents
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readiness'); assert c.getresponse().status == 200"]
ENTRYPOINT ["agentpool"]
CMD ["serve", "/agents/agents.yml", "--host", "0.0.0.0", "--log-format", "json"]
