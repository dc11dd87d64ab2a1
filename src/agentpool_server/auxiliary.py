"""Recognises what chat clients ask on their own behalf, by their default prompts: titles, tags and suggestions."""

from __future__ import annotations

import re
from dataclasses import replace

from agentpool.requests import RunRequest

_SUGGESTION_TOOL = "copilotkitSuggest"

_PROMPTS = (
    r"### Task:(?!\s*Respond to the user query)",  # Open WebUI; the exception wraps a real question about files
    r"Your task is to reflect the speaker's likely facial expression",  # Open WebUI
    r"You have been provided with a set of responses from various models",  # Open WebUI
    r".{0,80}5-word-or-less title for the conversation",  # LibreChat
    r"Analyze this conversation and provide:\s+1\. The detected language",  # LibreChat, with structured output
    r"Generate a title for this conversation:",  # OpenCode
    r"Given the following\.\.\. please reply with a title",  # Continue
    r"Please generate a four to five word title summarizing our conversation",  # NextChat
    r"Based on the chat history, give this conversation a name",  # Chatbox
    rf"Suggest what the user could say next\.[\s\S]*{_SUGGESTION_TOOL}",  # CopilotKit
)
_INSTRUCTIONS = (
    r"Available Tools: [\s\S]*Your task is to choose and return the correct tool",  # Open WebUI
    r"You are a title generator\. You output ONLY a thread title",  # OpenCode
    r"You are a professional conversation summarizer\. Generate a concise title",  # LobeChat
    r"你是一名擅长会话的助理.你需要将用户的会话总结为",  # LobeChat, in earlier releases
    r"(- )?You will generate a short title based on the first message",  # Vercel's chatbot, Crush
)
_PROMPT, _INSTRUCTION = (re.compile("|".join(starts), re.IGNORECASE) for starts in (_PROMPTS, _INSTRUCTIONS))


def is_auxiliary(request: RunRequest) -> bool:
    last = request.messages[-1] if request.messages else None
    prompt = last.text if last and last.role == "user" else ""
    return bool(_PROMPT.match(prompt.lstrip()) or _INSTRUCTION.match((request.options.instructions or "").lstrip()))


def as_auxiliary(request: RunRequest) -> RunRequest:
    """Outside the chat's session. Of the client's tools it keeps those through which the answer is to be given."""
    options = request.options
    wanted = (*options.required_tools, _SUGGESTION_TOOL)
    tools = tuple(tool for tool in options.client_tools if tool.name in wanted)
    return replace(request, session=None, auxiliary=True, options=replace(options, client_tools=tools))
