"""The routes for feedback on runs. An admin sees the whole workspace's, and anyone else only their own."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, field_validator
from starlette.responses import Response

from agentpool.records import Page
from agentpool.service import Feedback, FeedbackQuery, FeedbackTotals
from agentpool_server.rest_api.operations import Json, JsonLines, Paging, RestBody, RestCall, RestQuery, respond
from agentpool_server.rest_api.sessions import session_id_for

Rating = Annotated[int, Field(ge=1, le=5)]


class NewFeedback(RestBody):
    run_id: str
    rating: Rating | None = None
    """From 1, the worst, to 5."""
    comment: str | None = None
    correction: Json = None
    """What the answer should have been: text, or any other JSON value."""

    @field_validator("comment", "correction")
    @classmethod
    def _blank_is_none(cls, value: object) -> object:
        return None if isinstance(value, str) and not value.strip() else value


class FeedbackFilter(RestQuery):
    agent: str | None = None
    prompt_version: str | None = None
    run_id: str | None = None
    session_id: str | None = None
    """A session's id or alias."""
    min_rating: Rating | None = None
    max_rating: Rating | None = None
    corrected: bool | None = None
    """Only feedback with a correction, or only without."""


class FeedbackPaging(Paging, FeedbackFilter):
    pass


async def give_feedback(call: RestCall, body: NewFeedback) -> Response:
    """Rate, comment on or correct a run.

    You have one feedback for each run. Sending it again changes the fields that are given, and answers 200.
    """
    given = {name: getattr(body, name) for name in body.model_fields_set}
    stored, is_new = await call.service.feedback.give(call.caller, body.run_id, given)
    return respond(201 if is_new else 200, stored)


async def list_feedback(call: RestCall, query: FeedbackPaging) -> Page[Feedback]:
    """List feedback, the newest first."""
    selection = await _feedback_query(call, query)
    return await call.service.feedback.recent(call.caller, selection, after=query.after, limit=query.limit)


async def total_feedback(call: RestCall, query: FeedbackFilter) -> Page[FeedbackTotals]:
    """Total the feedback for each prompt version of each agent."""
    return Page(await call.service.feedback.totals(call.caller, await _feedback_query(call, query)), None)


async def export_feedback(call: RestCall, query: FeedbackFilter) -> Response:
    """Export feedback as a dataset.

    It has a case for each run that was corrected, or rated 4 or 5.
    """
    return JsonLines(await call.service.feedback.export(call.caller, await _feedback_query(call, query)))


async def get_feedback(call: RestCall, feedback_id: str) -> Feedback:
    """Get one feedback."""
    return await call.service.feedback.get(call.caller, feedback_id)


async def delete_feedback(call: RestCall, feedback_id: str) -> None:
    """Delete one feedback."""
    await call.service.feedback.delete(call.caller, feedback_id)


async def _feedback_query(call: RestCall, query: FeedbackFilter) -> FeedbackQuery:
    values = query.model_dump(exclude={"session_id", "after", "limit"})
    return FeedbackQuery(**values, session_id=await session_id_for(call, query.session_id))
