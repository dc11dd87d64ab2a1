"""Converts between Slack's markup and plain text, and lays out messages. No text from here can notify anyone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from agentpool.interrupts import Interrupt
from agentpool.messages import as_text
from agentpool_server.shared.text_approvals import describe_interrupt, option_labels

PAGE_LENGTH = 3000
"""The characters of a reply in one message. Slack cuts a message's `text` at 4,000, and a section at 3,000."""
MAX_TEXT = 4000
MAX_SECTIONS = 10
MAX_BUTTONS = 25
MAX_LABEL = 75

APPROVE, REJECT, OPTION = "approve", "reject", "option_"
"""The ids of the buttons. An option's is followed by its index."""

Block = dict[str, Any]
Content = dict[str, Any]
"""A message's `text` and `blocks`."""

_TOKEN = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")
# Mentions, and links with a label. Any other `<` is left alone, since code would show its escape.
_TOKEN_START = re.compile(r"<(?=[@#]|!(?!--|doctype)|\w+:[^\s<>|]*\|)", re.IGNORECASE)
_BARE_MENTION = re.compile(r"@(?=(?:here|channel|everyone)\b)|(?<=\]\()@", re.IGNORECASE)
_FENCE = re.compile(r"^ {0,3}(`{3,10}|~{3,10})([\w+#-]{0,20}) *$", re.MULTILINE)


def plain_text(text: str, bot: str) -> str:
    """A message as its writer typed it, without the mentions of the app."""

    def readable(token: re.Match[str]) -> str:
        target, label = token.groups()
        if target[0] in "@#!":
            return ("#" if target[0] == "#" else "@") + (label or target[1:]).lstrip("@")
        if label and target.endswith(label):  # Slack made the link from a typed address
            return label
        return f"[{label}]({target})" if label else target

    text = _TOKEN.sub(readable, re.sub(rf"<@{re.escape(bot)}(\|[^<>]*)?>[:,]? ?", "", text))
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&").strip()


def pages(text: str) -> Iterator[str]:
    """Split Markdown into messages, between lines where possible. A block of code is closed and opened again."""
    start, opening = 0, ""
    while start < len(text):
        end = start + PAGE_LENGTH
        if end < len(text):
            breaks = (text.rfind(gap, start + PAGE_LENGTH // 2, end) + 1 for gap in "\n ")
            end = next(filter(None, breaks), end)
        page, fence = opening + text[start:end], None
        for line in _FENCE.finditer(page):
            fence = line if fence is None else None if line[1].startswith(fence[1]) and not line[2] else fence
        if page.strip():
            yield f"{page.rstrip()}\n{fence[1]}" if fence else page
        start, opening = end, f"{fence[1]}{fence[2]}\n" if fence else ""


def markdown_message(text: str, *footnotes: str) -> Content:
    markdown: Block = {"type": "markdown", "text": _TOKEN_START.sub("&lt;", _without_bare_mentions(text))}
    return {"text": _escaped(text), "blocks": [markdown, *map(_footnote, filter(None, footnotes))]}


def plain_message(text: str) -> Content:
    return {"text": _escaped(text), "blocks": _sections(text)}


def without_markdown(message: Content) -> Content:
    """For a message whose Markdown Slack cannot lay out."""
    blocks = (_sections(block["text"]) if block["type"] == "markdown" else [block] for block in message["blocks"])
    return {**message, "blocks": [block for group in blocks for block in group]}


def interrupt_message(asked: Interrupt, description: str, *, can_answer: bool, link: str) -> Content:
    """An interrupt, with buttons while it is open. `can_answer` is whether any reader may answer it."""
    lines = [description, f"Requested by {asked.requested_by}." if asked.kind == "approval" else "", _state(asked)]
    if len(description) > PAGE_LENGTH * (MAX_SECTIONS - 1):
        lines[0] = (
            f"{description[: PAGE_LENGTH * (MAX_SECTIONS - 1)]}…\nThis is only the beginning. Read it all at {link}"
        )
    message = plain_message("\n".join(filter(None, lines)))
    if asked.is_open and can_answer and (buttons := _buttons(asked)):
        message["blocks"].append({"type": "actions", "elements": buttons})
    return message


def describe(asked: Interrupt) -> str:
    """An interrupt with the arguments that it runs with, which an approver may have edited."""
    edited = asked.answer.arguments if asked.answer else None
    return describe_interrupt(asked) + ("" if edited is None else f"\nEdited arguments: {as_text(edited)}")


def _state(asked: Interrupt) -> str:
    by = f" by {asked.answered_by}" if asked.answered_by else ""
    if asked.is_open and asked.takes_reply:
        return f"{asked.requested_by} can answer with a reply in this thread."
    if asked.is_open:
        return f"This waits for {asked.approver}." if asked.approver_role else ""
    if asked.kind == "question" and asked.answer and asked.answer.approved:
        return f"Answered{by}: {as_text(asked.answer.value)}"
    if asked.kind == "sign_in" and asked.answer and asked.answer.approved:  # a reply may or may not be the right code
        return f"Answered{by}." if asked.answer.value else f"{asked.requested_by} has signed in."
    note = f" {asked.answer.note}" if asked.answer and asked.answer.note else ""
    return f"{'Expired' if asked.status == 'open' else asked.status.capitalize()}{by}.{note}"


def _buttons(asked: Interrupt) -> list[Block]:
    def button(action: str, label: str, **fields: str) -> Block:
        return {
            "type": "button",
            "action_id": action,
            "value": asked.id,
            "text": _plain(label[:MAX_LABEL] or "…"),
            **fields,
        }

    if asked.kind == "approval":
        return [button(APPROVE, "Approve", style="primary"), button(REJECT, "Reject", style="danger")]
    if asked.kind == "sign_in":  # a plain text has no links
        return [button("open", "Sign in", url=asked.arguments["url"])]
    if asked.kind != "question" or asked.arguments.get("multiple"):
        return []
    return [button(f"{OPTION}{index}", label) for index, label in enumerate(option_labels(asked)[:MAX_BUTTONS])]


def _sections(text: str) -> list[Block]:
    starts = range(0, len(text), PAGE_LENGTH)[:MAX_SECTIONS]
    return [{"type": "section", "text": _plain(text[start : start + PAGE_LENGTH])} for start in starts]


def _footnote(text: str) -> Block:
    return {"type": "context", "elements": [_plain(text)]}


def _plain(text: str) -> Block:
    """Slack reads no markup in such a text."""
    return {"type": "plain_text", "text": text, "emoji": False}


def _escaped(text: str) -> str:
    """For a message's `text`, which notifications show in place of its blocks."""
    escaped = _without_bare_mentions(text[:MAX_TEXT]).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return escaped.encode()[:MAX_TEXT].decode(errors="ignore")


def _without_bare_mentions(text: str) -> str:
    return _BARE_MENTION.sub("@\N{WORD JOINER}", text)
