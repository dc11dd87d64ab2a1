"""A LangChain model's failure fails its turn, and no later one."""

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langgraph.graph import START, MessagesState, StateGraph

from agentpool import RunError
from agentpool.messages import File, Message
from tests.support.runs import outcome_of, submit


class TextOnlyModel(BaseChatModel):
    """It ends its answer with the finish reason that the last message names."""

    @property
    def _llm_type(self):
        return "text-only"

    def _generate(self, messages, stop=None, run_manager=None, **_):
        blocks = [block for message in messages for block in message.content_blocks]
        if any(block["type"] != "text" for block in blocks) or messages[-1].text == "see":
            raise ValueError("No files")
        answer = AIMessage("done", response_metadata={"finish_reason": str(messages[-1].text)})
        return ChatResult(generations=[ChatGeneration(message=answer)])


def template():
    return ChatPromptTemplate([("placeholder", "{history}"), ("user", "{question}")]) | TextOnlyModel()


def graph():
    builder = StateGraph(MessagesState)
    builder.add_node("ask", lambda state: {"messages": [TextOnlyModel().invoke(state["messages"])]})
    return builder.add_edge(START, "ask").compile()


@pytest.mark.parametrize("build", [TextOnlyModel, template, graph])
async def test_a_refused_file_or_a_broken_off_answer_fails_only_its_own_turn(serving, build):
    async with serving(build()) as pool:
        message = Message.user("see", File("application/zip", b"PK", name="a.zip"))
        assert "No files" in (await outcome_of(pool, await submit(pool, [message], "it", session="s"))).error.message
        with pytest.raises(RunError, match="finish reason 'abort'"):
            await pool["it"].run("abort", session_id="s")
        assert (await pool["it"].run("stop", session_id="s")).content == "done"
