"""What a client chooses for a session or a prompt: the model, and whether anyone is there to answer questions."""

from __future__ import annotations

from typing import Literal

from pydantic import AliasChoices, Field

from agentpool.errors import InvalidRequest
from agentpool.store import Session
from agentpool_server.opencode_server.views import OWN_MODEL, PROVIDER, Json
from agentpool_server.opencode_server.visit import OpenCodeBody, OpenCodeRequest

_NOTE = ("opencode", "settings")


class ModelChoice(OpenCodeBody):
    provider_id: str
    model_id: str = Field(validation_alias=AliasChoices("modelID", "id"))

    def variant(self, visit: OpenCodeRequest) -> str | None:
        """One of the manifest's `model_variants`, or None for the agent's own model."""
        names = visit.pool.get_context().models_for(visit.caller)
        if self.provider_id != PROVIDER or self.model_id not in (OWN_MODEL, *names):
            available = ", ".join(f"{PROVIDER}/{name}" for name in (OWN_MODEL, *names))
            raise InvalidRequest(f"There is no model {self.provider_id}/{self.model_id}. Available: {available}.")
        return self.model_id if self.model_id in names else None


class PermissionRule(OpenCodeBody):
    permission: str
    action: Literal["allow", "deny", "ask"]


def denies_questions(rules: tuple[PermissionRule, ...]) -> bool:
    """`opencode run` denies questions, and a plan mode that no agent here has. No other rule can be kept."""
    for rule in rules:
        if rule.action != "deny" or rule.permission not in ("question", "plan_enter", "plan_exit"):
            raise InvalidRequest(
                f"A session cannot have a rule for {rule.permission!r}: the manifest says what needs approval."
            )
    return any(rule.permission == "question" for rule in rules)


async def remember(visit: OpenCodeRequest, session: Session, **settings: str | bool | None) -> None:
    def merge(known: Json | None) -> Json:
        return {**(known or {}), **settings}

    await visit.pool.notes.update(session.id, *_NOTE, merge)


async def recall(visit: OpenCodeRequest, session: Session) -> Json:
    notes = await visit.pool.notes.find(visit.caller, _NOTE[0], key=_NOTE[1], session_id=session.id)
    return notes[0].value if notes else {}
