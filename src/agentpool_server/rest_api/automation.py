"""The routes for triggers, webhooks, and an agent's history and statistics."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import unquote

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import Forbidden, NotFound
from agentpool.manifest.triggers import Format, Operator
from agentpool.records import Page
from agentpool.service import Execution, Fired, PoolService, Statistics, TriggerState, WebhookChallenge
from agentpool_server.rest_api.operations import Json, Paging, RestBody, RestCall, RestOperation, Wait, respond
from agentpool_server.rest_api.runs import InvokeHeaders, run_response


@dataclass(frozen=True, slots=True)
class AlertView:
    """An alert, without its webhook. `cooldown` is in seconds."""

    name: str
    metric: str
    operator: Operator
    threshold: float
    cooldown: float
    format: Format


class ManualTrigger(RestBody):
    input: Json = None
    """Text, or any other JSON value. Default: the prompt of the time trigger."""
    trigger: str | None = None
    """The trigger whose prompt and `notify` apply. Default: the first time trigger."""
    wait: Wait = True


class ExecutionFilter(Paging):
    triggered: bool = False
    """Only the runs that a trigger started."""


class SignatureHeaders(BaseModel):
    id: str | None = Field(default=None, alias="webhook-id", description="A repeat with this id fires nothing.")
    time: str | None = Field(default=None, alias="webhook-timestamp", description="Seconds since 1970.")
    standard: str | None = Field(default=None, alias="webhook-signature", description="As in Standard Webhooks.")
    github: str | None = Field(default=None, alias="x-hub-signature-256", description="With `signature: github`.")
    github_event: str | None = Field(default=None, alias="x-github-event", description="`ping` fires nothing.")
    svix_id: str | None = Field(default=None, alias="svix-id", description="In place of `webhook-id`.")
    svix_time: str | None = Field(default=None, alias="svix-timestamp", description="In place of `webhook-timestamp`.")
    svix: str | None = Field(default=None, alias="svix-signature", description="In place of `webhook-signature`.")
    slack: str | None = Field(default=None, alias="x-slack-signature", description="With `signature: slack`.")
    slack_time: str | None = Field(default=None, alias="x-slack-request-timestamp", description="Seconds since 1970.")
    stripe: str | None = Field(default=None, alias="stripe-signature", description="With `signature: stripe`.")


class SignedOperation(RestOperation):
    """An operation without a caller. Its credential is a signature of the exact request body."""

    is_open = True

    async def handle(self, service: PoolService, request: Request) -> Response:
        names = map(unquote, request.path_params.values())
        headers = SignatureHeaders.model_validate(dict(request.headers))
        result = await self.handler(service, *names, headers, await request.body())
        if isinstance(result, WebhookChallenge):
            return respond(200, result)
        if headers.slack and request.headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
            return respond(200)  # Slack shows the user any other answer to a command or a button
        return respond(202, result)


async def trigger_agent(call: RestCall, name: str, body: ManualTrigger, headers: InvokeHeaders) -> Response:
    """Run an agent as its trigger would, and check its alerts.

    The run is your own. It starts even if the triggers are paused, or another run is unfinished.
    """
    key = headers.idempotency_key
    run = await call.service.triggers.fire(call.caller, name, trigger=body.trigger, input=body.input, key=key)
    return await run_response(call, run, wait=body.wait)


async def receive_webhook(
    service: PoolService, name: str, trigger: str, headers: SignatureHeaders, content: bytes
) -> Fired | WebhookChallenge:
    """Fire a webhook trigger.

    The body may be any text or JSON. It is signed with the trigger's secret, and needs no other credential.
    Slack gets 200 for its URL verification, and an empty 200 for a command or an interaction.
    """
    sent = headers.model_dump(by_alias=True, exclude_none=True)
    try:
        return await service.triggers.receive(name, trigger, sent, content)
    except (Forbidden, NotFound) as error:
        if isinstance(error, NotFound) and not service.manifest.server.auth:
            raise
        # With `server.auth`, do not reveal which agents exist.
        raise HTTPException(401, "The signature is missing, wrong or too old.") from None


async def list_triggers(call: RestCall, name: str) -> Page[TriggerState]:
    """List an agent's triggers."""
    return Page(await call.service.triggers.states(call.caller, name), None)


async def list_alerts(call: RestCall, name: str) -> Page[AlertView]:
    """List an agent's alerts."""
    alerts = call.service.triggers.alerts_of(call.caller, name)
    return Page([AlertView(a.id, a.metric, a.operator, a.threshold, a.cooldown, a.format) for a in alerts], None)


async def pause_triggers(call: RestCall, name: str) -> Page[TriggerState]:
    """Pause an agent's triggers, on all replicas and across restarts."""
    await call.service.triggers.pause(call.caller, name)
    return await list_triggers(call, name)


async def resume_triggers(call: RestCall, name: str) -> Page[TriggerState]:
    """Let an agent's triggers fire again.

    Skipped firings are not caught up.
    """
    await call.service.triggers.resume(call.caller, name)
    return await list_triggers(call, name)


async def list_executions(call: RestCall, name: str, query: ExecutionFilter) -> Page[Execution]:
    """List an agent's runs with their tools, costs and alerts, the newest first."""
    return await call.service.triggers.executions(call.caller, name, **query.model_dump())


async def get_statistics(call: RestCall, name: str) -> Statistics:
    """Get an agent's run count, success rate, mean duration, and last and next run."""
    return await call.service.triggers.statistics(call.caller, name)
