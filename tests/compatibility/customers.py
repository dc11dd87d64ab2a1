"""What the databases hold from 0.2.0 on: a customer with a stored key, who has used what that release added."""

import asyncio
from contextlib import closing, contextmanager
from pathlib import Path

from tests.rest_api.client import Api
from tests.support.daemon import Daemon, wait_until, write_manifest
from tests.support.oauth_server import OAuthMcpServer, sign_in

MANIFEST = Path(__file__).parent / "databases/customers.yml"
ADMIN = {"X-API-Key": "the-admins-key-in-the-stored-databases"}
FILES = {
    "handbook/returns.md": "Returns are free for 30 days.",
    "receipts.py": "import agentpool\ndef receipt(): return agentpool.File('text/csv', b'tea,7', name='receipt.csv')",
}
SCHEDULED_AGENT = {"name": "weekly", "schedule": {"cron": "0 9 29 2 *", "prompt": "Report."}}


@contextmanager
def serving_shop(folder, database):
    """Gives the admin's client."""
    manifest = write_manifest(folder, MANIFEST.read_text(encoding="utf-8"), FILES)
    with (
        OAuthMcpServer(lists_openly=True) as crm,
        Daemon(manifest, "--protocol", "rest", "--db", f"sqlite:///{database}", env={"CRM_URL": crm.url}) as daemon,
        closing(Api(daemon, ADMIN)) as admin,
    ):
        yield admin


def fill_shop(admin):
    wait_until(lambda: admin.get("/knowledge/handbook")["status"] == "ready")
    admin.post("/agents", 201, **SCHEDULED_AGENT)
    key = {"X-API-Key": admin.post("/keys", 201, user="ada", budget="5/day")["key"]}
    # The database has only the key's digest, so the key is kept for tests in a session's metadata.
    admin.post("/sessions", 201, alias="key", metadata=key)

    with closing(Api(admin.daemon, key)) as ada:

        def say(text, session, status=200, **more):
            return ada.invoke(text, status, agent="concierge", session_id=session, **more)

        for text in "Please remember I drink green tea", "What about returns?", "My receipt, please":
            say(text, "tools")
        say("Where is my invoice?", "handoff")

        say("Helo", "edited")
        say("Hello", "edited", replace_from=ada.get("/sessions/edited/messages")["items"][0]["id"])

        (approval,) = say("Please refund 7", "granted", 202)["approvals"]
        ada.post(f"/approvals/{approval['id']}/approve", for_session=True)

        waiting = say("Please refund 70", "waiting", 202)
        say("Any news?", "waiting")
        ada.post(f"/runs/{waiting['run_id']}/steer", 202, input="Thank you")

        run = ada.invoke("Who am I?", 202, agent="sales")
        asyncio.run(sign_in(run["interrupts"][0]["arguments"]["url"], "ada", **key))
        wait_until(lambda: ada.get(f"/runs/{run['run_id']}")["output"] == "you are ada")
