"""LangChain runnables as agents, and failures of LangChain's models."""

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langgraph.graph import START, MessagesState, StateGraph

from agentpool import RunError
from agentpool.messages import File, Message
from tests.support.runs import outcome_of, submit
from tests.support.upstream import Say, script, text_of


async def test_a_chain_streams_with_the_history_and_is_drawn(serving, model, upstream):
    template = ChatPromptTemplate([("system", "Be brief."), ("placeholder", "{history}"), ("user", "{question}")])
    prompt = script(Say("It has shipped"))
    async with serving(template | model() | StrOutputParser()) as pool:
        earlier = await pool["echo"].run("earlier", session_id="s")
        events = [event async for event in pool["it"].run_stream(prompt, session_id="s")]
    assert [event.text for event in events if event.type == "text_delta"] == ["It", " has", " shipped"]
    sent = [text_of(message) for message in upstream.requests_for(prompt)[-1].messages]
    assert sent == ["Be brief.", "earlier", earlier.text, prompt]
    drawn = pool.service.diagram(pool["it"])
    assert all(f'["{step}"]' in drawn for step in ("ChatPromptTemplate", "ChatOpenAI", "StrOutputParser"))


async def test_a_chain_names_the_variables_that_its_input_lacks(serving, model):
    async with serving(ChatPromptTemplate([("user", "{text} in {language}")]) | model()) as pool:
        assert (await pool["it"].run({"text": "tea", "language": "Thai"})).text == "desk says: tea in Thai"
        with pytest.raises(RunError, match="lacks language, text"):
            await pool["it"].run("tea")


class TextOnlyModel(BaseChatModel):
    """Refuses files, and ends its answer with the finish reason that the last message names."""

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
async def test_a_refused_file_or_a_truncated_answer_fails_only_its_own_turn(serving, build):
    async with serving(build()) as pool:
        message = Message.user("see", File("application/zip", b"PK", name="a.zip"))
        assert "No files" in (await outcome_of(pool, await submit(pool, [message], "it", session="s"))).error.message
        with pytest.raises(RunError, match="finish reason 'abort'"):
            await pool["it"].run("abort", session_id="s")
        assert (await pool["it"].run("stop", session_id="s")).content == "done"
