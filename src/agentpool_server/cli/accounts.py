"""The commands for running a pool for other people: `keys`, `audit` and `users`. They use only the database."""

from __future__ import annotations

from dataclasses import asdict, fields, replace
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool.errors import InvalidRequest
from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Csv, Db, Json, ListByDefault, Since, Until, Workspace, parse_time

if TYPE_CHECKING:
    from agentpool.accounts.keys import IssuedKey
    from agentpool.records import Page
    from agentpool.requests import Caller
    from agentpool.store.api_keys import ApiKey
    from agentpool.store.audit import AuditEntry
    from agentpool.store.database import Database

PAGE_SIZE = 500

keys_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="Make, list and revoke API keys.")
users_app = typer.Typer(no_args_is_help=True, help="Export or erase a user's data.")

User = Annotated[str, typer.Argument(metavar="USER", help="The user's name.")]
OneWorkspace = Annotated[
    str | None, typer.Option("--workspace", metavar="NAME", help="The user's workspace. Default: the local user's.")
]


@keys_app.command("create")
def create_key(
    config: Config,
    user: User,
    workspace: OneWorkspace = None,
    role: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A role, such as admin. Repeatable.")] = None,
    agent: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A node that it may use. Repeatable. Default: all.")
    ] = None,
    can_approve: Annotated[bool, typer.Option(help="Whether it may answer approvals.")] = True,
    can_name_end_users: Annotated[
        bool, typer.Option("--can-name-end-users", help="Let a request name the end user that it is for.")
    ] = False,
    budget: Annotated[str | None, typer.Option(metavar="AMOUNT", help="US dollars, such as 5/day.")] = None,
    expires: Annotated[
        datetime | None,
        typer.Option(metavar="TIME", parser=parse_time, help="A date or a time, in UTC unless it has an offset."),
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    from agentpool.accounts.keys import KeyRequest, KeyService
    from agentpool.store import stored_agents

    manifest = loading.read_manifest(config, allow_unset=True)
    request = KeyRequest(
        user=user,
        roles=tuple(role or ()),
        agents=tuple(agent) if agent else None,
        can_approve=can_approve,
        can_name_end_users=can_name_end_users,
        budget=budget,
        expires_at=expires,
    )

    async def create(database: Database, local: Caller) -> IssuedKey:
        if database.location is None:
            raise InvalidRequest("A key in a database in memory would be lost. Name another with --db.")
        # Whoever can open the database has every right.
        maker = replace(_admin_of(workspace, local), roles=("admin", *request.roles), can_name_end_users=True)
        for name in {*(agent or ())}.difference(manifest.agents, manifest.teams, manifest.graphs):
            if not (name.isprintable() and await database.read(stored_agents.get, maker.workspace, name)):
                console.print_note(f"Warning: neither the manifest nor the workspace has a node named {name!r}.")
        return await KeyService(database).create(maker, request)

    issued = loading.in_store(manifest, db, create, create=True)
    if as_json:
        console.print_json(issued)
    else:
        console.print_result(issued.key)
        console.print_note(f"Made {issued.id} for {issued.user} in {issued.workspace}. It cannot be shown again.")
    if not (manifest.server.auth and manifest.server.auth.stored_keys):
        console.print_note("Warning: the key works only once the manifest has `server.auth: {stored_keys: true}`.")


@keys_app.command("list")
def list_keys(
    config: Config,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's keys.")] = None,
    revoked: Annotated[bool, typer.Option("--revoked", help="Include the keys that were revoked.")] = False,
    workspace: Workspace = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the stored keys, the newest first (the default)."""
    from agentpool.store import api_keys

    async def read(database: Database, _: Caller) -> list[ApiKey]:
        return await loading.read_all_pages(
            lambda after: database.read(
                api_keys.recent, workspace, user=user, revoked=revoked, after=after, limit=PAGE_SIZE
            )
        )

    found = [asdict(key) for key in loading.in_store(config, db, read)]
    if not as_json:
        found = [{**key, "agents": "all" if key["agents"] is None else key["agents"]} for key in found]
    columns = ["id", "workspace", "user", "roles", "agents", "budget", "expires_at", "last_used_at"]
    console.print_records(found, columns + ["revoked_at"] * revoked, as_json=as_json, empty="There are no stored keys.")


@keys_app.command("revoke")
def revoke_key(
    config: Config, key_id: Annotated[str, typer.Argument(metavar="ID", help="The key's id.")], db: Db = None
) -> None:
    """Revoke a key, on every daemon that uses the database."""
    from agentpool.accounts.keys import KeyService
    from agentpool.store import api_keys

    async def revoke(database: Database, local: Caller) -> None:
        key = await database.read(api_keys.find, None, key_id)
        await KeyService(database).revoke(_admin_of(key and key.workspace, local), key_id)

    loading.in_store(config, db, revoke)
    console.print_note(f"Revoked {key_id}.")


def audit(
    config: Config,
    action: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as key.created, or key for all of them.")
    ] = None,
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="Only what this user did.")] = None,
    target: Annotated[str | None, typer.Option(metavar="ID", help="Only what was done to this.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only what was done to this user's things.")] = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most entries. Default: 100, or all for --json and --csv."),
    ] = None,
    workspace: Workspace = None,
    db: Db = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List the audit log, the newest first."""
    from agentpool.store.audit import AuditEntry, AuditQuery, recent

    query = AuditQuery(action=action, actor=actor, target=target, user=user, since=since, until=until)
    limit = limit or (None if as_json or as_csv else 100)

    async def read(database: Database, _: Caller) -> list[AuditEntry]:
        async def page(after: str | None) -> Page[AuditEntry]:
            return await database.read(recent, workspace, query, after=after, limit=min(limit or PAGE_SIZE, 2**31))

        if limit is None:
            return await loading.read_all_pages(page)
        if (first := await page(None)).next:
            console.print_note(f"These are the latest {limit} entries. Raise --limit for more.")
        return first.items

    found = [asdict(entry) for entry in loading.in_store(config, db, read)]
    columns = [field.name for field in fields(AuditEntry) if as_csv or field.name != "key_id"]
    console.print_records(found, columns, as_json=as_json, as_csv=as_csv, empty="There are no such entries.")


@users_app.command("export")
def export_user(config: Config, user: User, workspace: OneWorkspace = None, db: Db = None) -> None:
    """Print a user's data as JSON."""
    from agentpool.accounts.users import UserService
    from agentpool_server.rest_api.accounts import export_as_json

    manifest = loading.read_manifest(config, allow_unset=True)

    async def export(database: Database, local: Caller) -> None:
        batches = await UserService(database, lambda: manifest).export(_admin_of(workspace, local), user)
        async for chunk in export_as_json(batches):
            console.print_result(chunk.decode(), end="")

    loading.in_store(manifest, db, export)


@users_app.command("erase")
def erase_user(config: Config, user: User, workspace: OneWorkspace = None, db: Db = None) -> None:
    """Erase a user's data, and revoke their stored keys. This cannot be undone."""
    from agentpool.accounts.users import UserService

    manifest = loading.read_manifest(config, allow_unset=True)

    async def erase(database: Database, local: Caller) -> None:
        await UserService(database, lambda: manifest).erase(_admin_of(workspace, local), user)

    loading.in_store(manifest, db, erase)
    console.print_note(f"Erased {user}.")


def _admin_of(workspace: str | None, local: Caller) -> Caller:
    if workspace is not None and not (workspace and workspace.isprintable()):
        raise InvalidRequest("--workspace must be a name of printable characters.")
    return replace(local, workspace=workspace or local.workspace)
