"""A pool with one agent, `desk`, whose model is a stand-in for one of the providers' APIs."""

import json
from contextlib import asynccontextmanager

from agentpool import AgentPool
from tests.models.lowlevel.formats import FORMATS, model
from tests.support.provider import Provider, Reply, chunks
from tests.support.upstream import chunk


def answer(api, *parts):
    """By default, the text `ok`."""
    return Reply(b"".join(FORMATS[api](parts or [("text", ["ok"])])).decode())


def call(api, **arguments):
    """A call of the tool `find_order`."""
    return answer(api, ("call", [json.dumps(arguments)]))


def with_usage(**usage):
    ending = [{"choices": [], "usage": usage}] if usage else []
    return Reply(chunks(chunk(content="ok"), chunk("stop"), *ending) + "data: [DONE]\n\n")


@asynccontextmanager
async def desk(*replies, api="chat", agent=None, top=None, **keys):
    """Gives the agent and its provider. `keys` go to the model, and `top` to the manifest."""
    with Provider(*(replies or [answer(api)])) as provider:
        agents = {"desk": {"model": model(api, provider.url, **keys), **(agent or {})}}
        async with AgentPool({"agents": agents, **(top or {})}, db="memory") as pool:
            yield pool["desk"], provider
