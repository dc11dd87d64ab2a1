import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.test import TestModel

from agentpool import Agent, AgentPool, File, RunError
from tests.support.strict_provider import PNG


class NoPictures(AbstractCapability):
    async def before_model_request(self, ctx, request_context):
        if "BinaryImage" in repr(request_context.messages):
            raise ValueError("no pictures")
        return request_context


async def test_a_capability_that_refuses_a_file_fails_the_run():
    pool = AgentPool({"agents": {"echo": {"model": "scripted"}}}, db="memory")
    pool.register(Agent("desk", model=TestModel(), capabilities=[NoPictures()]))
    async with pool:
        with pytest.raises(RunError, match="ValueError"):
            await pool["desk"].run("look", files=[File("image/png", PNG)])
