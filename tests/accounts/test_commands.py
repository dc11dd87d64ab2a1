"""`agentpool keys`, `audit` and `users`."""

import csv
import io
import json

import pytest

from agentpool.errors import Forbidden
from tests.accounts.test_erasure import MARK, files_with_mark
from tests.manual.examples import examples, serving
from tests.support.daemon import run_cli, write_manifest

pytestmark = pytest.mark.soak


def succeed(*args):
    done = run_cli(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_first_admin_key_is_made_listed_and_revoked(tmp_path):
    config = write_manifest(tmp_path, examples("accounts", "yaml")[0])
    rights = "--role", "admin", "--workspace", "shop", "--expires", "2099-01-01", "--budget", "5/day"
    made = json.loads(succeed("keys", "create", config, "=ops", *rights, "--json"))
    assert (made["workspace"], made["roles"], made["expires_at"]) == ("shop", ["admin"], "2099-01-01T00:00:00Z")
    heading, row = succeed("keys", config).splitlines()
    assert heading.split()[:3] == ["ID", "WORKSPACE", "USER"]
    assert row.split()[:6] == [made["id"], "shop", "=ops", "admin", "all", "5/day"]
    succeed("keys", "revoke", config, made["id"])
    rows = csv.DictReader(io.StringIO(succeed("audit", config, "--action", "key", "--csv")))
    assert [(row["action"], row["user"]) for row in rows] == [("key.revoked", "'=ops"), ("key.created", "'=ops")]


async def test_a_user_is_exported_and_erased_beside_a_running_pool(shop, config):
    await shop.ann.invoke(f"Grüße {MARK}")
    exported = json.loads(succeed("users", "export", config, "ann", "--workspace", "shop"))
    assert exported["runs"][0]["prompt"] == f"Grüße {MARK}"
    assert run_cli("users", "erase", config, "ann").returncode == 2
    succeed("users", "erase", config, "ann", "--workspace", "shop")
    assert files_with_mark(config.parent / ".agentpool") == []
    assert await shop.ann.items("/sessions") == []


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (("keys", "create", "ops", "--db", "memory"), "would be lost"),
        (("keys", "create", "ops", "--expires", "soon"), "2027-01-31"),
        (("keys", "create", "ops", "--budget", "5"), "5/day"),
        (("keys", "revoke", "key_1"), "no stored key"),
        (("db", "backup", "copy.db"), "There is no database"),
    ],
)
def test_a_mistake_is_named(config, args, named):
    done = run_cli(*args[:2], config, *args[2:], cwd=config.parent)
    assert (done.returncode, done.stdout, named in done.stderr) == (2, "", True), done.stderr


def test_the_manuals_commands_run(tmp_path):
    write_manifest(tmp_path, examples("accounts", "yaml")[0])
    commands = "".join(examples("accounts", "sh")) + "agentpool sessions agents.yml --json\n"
    with serving(commands, tmp_path) as daemon:
        assert daemon.printed.count('"status":"completed"') == 2
        assert ('"user": "end-user:site:4711"' in daemon.printed, '"user": "ann"' in daemon.printed) == (True, False)
    assert json.loads((tmp_path / ".agentpool/ann.json").read_text())["runs"][0]["prompt"] == "Hello"


async def test_the_command_writes_a_backup_that_the_file_tools_refuse(shop, config):
    assert run_cli("db", "backup", config, config.with_name("backup.db")).returncode == 0
    folder = await shop.pool.service.session_folder(shop.pool.service.local_caller, None)
    with pytest.raises(Forbidden, match="private"):
        folder.resolve("backup.db")
