"""The routes for API keys, the audit log, a user's data, and the caller's accounts at MCP servers."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import asdict, fields
from typing import Any

from pydantic import AwareDatetime, Field
from starlette.responses import Response, StreamingResponse

from agentpool.errors import Conflict, InvalidRequest
from agentpool.records import Page
from agentpool.service import ApiKey, AuditEntry, AuditQuery, ConnectedAccount, ExportBatch, KeyRequest
from agentpool_server.rest_api.operations import (
    CsvOption,
    Moment,
    Paging,
    RestBody,
    RestCall,
    csv_response,
    public,
    respond,
)
from agentpool_server.shared.web import encode_json

AUDIT_COLUMNS = [field.name for field in fields(AuditEntry)]
ENTRIES_PER_BATCH = 500


class NewKey(RestBody):
    user: str
    """Whom the key identifies, in your workspace."""
    roles: tuple[str, ...] = Field(default=(), max_length=256)
    """Any of your own."""
    agents: tuple[str, ...] | None = Field(default=None, max_length=4096)
    """The nodes that it may use. Default: the same as you."""
    can_approve: bool | None = None
    """Default: the same as you."""
    can_name_end_users: bool = False
    """Let a request name the end user that it is for, in `X-End-User` or OpenAI's `user`."""
    budget: str | None = None
    """US dollars for a day, week or month, such as `5/day`. Default: your own key's, which it also counts against."""
    expires_at: AwareDatetime | None = None
    """Default: the same as your own key or, for a key with roles, as your token."""


class KeyFilter(Paging):
    user: str | None = None
    revoked: bool = False
    """Include the keys that were revoked."""


class AuditFilter(Paging, CsvOption):
    action: str | None = None
    """An action such as `key.created`, or its first word."""
    actor: str | None = None
    target: str | None = None
    user: str | None = None
    """The owner of the target."""
    since: Moment | None = None
    until: Moment | None = None


async def create_key(call: RestCall, body: NewKey) -> Response:
    """Make an API key.

    Only an admin may, and the key can have no right that its maker lacks. Its secret is shown only here.
    """
    if call.caller.is_admin:
        auth = call.service.manifest.server.auth
        if not (auth and auth.stored_keys):
            raise Conflict("This server would not accept the key. Set `server.auth: {stored_keys: true}`.")
        if call.caller.agents is None and (unknown := {*(body.agents or ())} - call.nodes.keys()):
            raise InvalidRequest(f"agents: There is no agent or team {min(unknown)!r}.")
    response = respond(201, await call.service.keys.create(call.caller, KeyRequest(**dict(body))))
    response.headers["cache-control"] = "no-store"
    return response


async def list_keys(call: RestCall, query: KeyFilter) -> Page[ApiKey]:
    """List the workspace's stored keys, the newest first.

    Only an admin may. The manifest's keys are not among them.
    """
    return await call.service.keys.recent(call.caller, **dict(query))


async def revoke_key(call: RestCall, key_id: str) -> None:
    """Revoke a key.

    Only an admin may. Once this is answered no replica accepts the key, and its streams end within two seconds.
    """
    await call.service.keys.revoke(call.caller, key_id)


async def list_audit(call: RestCall, query: AuditFilter) -> Page[AuditEntry] | Response:
    """List the audit log, the newest first.

    Only an admin may.
    """
    filters = AuditQuery(**query.model_dump(exclude={"after", "limit", "format"}))
    first = await call.service.audit.recent(call.caller, filters, after=query.after, limit=query.limit)
    if not query.wants_csv(call.request):
        return first

    async def later_pages() -> AsyncIterator[list[dict[str, Any]]]:
        page = first
        while page.next:
            page = await call.service.audit.recent(call.caller, filters, after=page.next, limit=ENTRIES_PER_BATCH)
            yield [asdict(entry) for entry in page.items]

    return csv_response("audit", AUDIT_COLUMNS, [asdict(entry) for entry in first.items], later_pages())


async def export_user(call: RestCall, user: str) -> Response:
    """Export a user's data.

    The user and admins may. The object has a list of rows for each kind of data.
    """
    batches = await call.service.users.export(call.caller, user)
    return StreamingResponse(export_as_json(batches), media_type="application/json")


async def erase_user(call: RestCall, user: str) -> None:
    """Erase a user's data, and revoke their stored keys.

    Only an admin may. The ledger and the audit log keep their rows, without the user's text.
    """
    await call.service.users.erase(call.caller, user)


async def list_connected_accounts(call: RestCall, query: Paging) -> Page[ConnectedAccount]:
    """List the MCP servers that you have signed in to, the newest first."""
    return await call.service.connected_accounts.recent(call.caller, after=query.after, limit=query.limit)


async def disconnect_account(call: RestCall, account_id: str) -> None:
    """Delete your tokens for an MCP server, and ask their issuer to revoke them."""
    await call.service.connected_accounts.disconnect(call.caller, account_id)


async def export_as_json(batches: AsyncIterator[ExportBatch]) -> AsyncIterator[bytes]:
    """One JSON object, with a row on each line. It is not valid JSON until the last batch has been read."""
    table = None
    async for batch in batches:
        opening = b",\n"
        if batch.table != table:
            opening, table = (b"\n],\n" if table else b"{") + encode_json(batch.table) + b": [\n", batch.table
        rows = ({name: public(value) for name, value in row.items()} for row in batch.rows)
        yield opening + b",\n".join(map(encode_json, rows))
    yield b"\n]}\n"
