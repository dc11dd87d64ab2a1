from contextlib import asynccontextmanager
from pathlib import Path

from agentpool.automation import file_watcher
from agentpool.automation.file_watcher import FileWatcher
from agentpool.manifest import parse_manifest
from agentpool.manifest.triggers import FileTriggerConfig
from agentpool.store import shared_timestamps
from tests.automation.pools import ended, executions, manifest, served, skipped
from tests.support.daemon import async_wait_until
from tests.support.upstream import Hold, script


def test_a_change_counts_after_the_debounce_time(tmp_path):
    (tmp_path / "old.md").write_text("old")
    trigger = FileTriggerConfig(paths=(".",), extensions=("md", ".db"), ignore_paths=("drafts/", "*.tmp.md"))
    watch = FileWatcher(trigger, tmp_path, tmp_path / "own.db")
    for name in ("a.md", "deep/b.MD", "c.txt", "drafts/d.md", "e.tmp.md", ".git/f.md", "own.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("new")
    (tmp_path / "old.md").unlink()
    assert watch.changes(0) == []
    (tmp_path / "a.md").write_text("still being written")
    changes = watch.changes(1)
    assert [(change.path.name, change.kind) for change in changes] == [("b.MD", "added"), ("old.md", "deleted")]
    for change in changes:
        watch.mark_handled(change)
    assert [change.path.name for change in watch.changes(2)] == ["a.md"]


async def test_each_change_starts_one_run_in_two_processes_and_they_take_turns(upstream, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    template = "{% if 'held' in path %}{% raw %}" + script(hold := Hold()) + "{% endraw %}{% endif %} {{ path }}"
    trigger = {"type": "file", "paths": ["inbox"], "debounce": 0, "template": template}
    source, db = parse_manifest(manifest(upstream, monitor={"triggers": [trigger]}), tmp_path), tmp_path / "a.db"
    async with served(source, f"sqlite:///{db}") as one, served(source, f"sqlite:///{db}") as other:

        async def watching():
            if not (found := await executions(one)):
                (inbox / f"probe-{len(list(inbox.iterdir())) % 2}").touch()
            return found

        await async_wait_until(watching)
        (inbox / "held").touch()
        await async_wait_until(lambda: upstream.is_holding(hold))
        (inbox / "next").touch()
        upstream.release(hold)

        async def both():
            found = [each for each in await ended(other, 1) if "probe" not in each.prompt]
            return len(found) > 1 and found

        first, second = await async_wait_until(both)
        assert [each.prompt.split()[-1] for each in (first, second)] == ["inbox/held", "inbox/next"]
        assert first.ended_at <= second.started_at


@asynccontextmanager
async def writing_into_its_inbox(folder, tool, call):
    """A pool whose agent answers each change in `inbox` with this call. Its first scan is over."""
    (folder / "inbox").mkdir()
    agent = {
        "model": {"type": "scripted", "rules": [{"match": r"file (?P<path>\S+)", "call": call, "reply": "Done."}]},
        "tools": [tool],
        "triggers": [{"type": "file", "paths": ["inbox"], "debounce": 0, "roles": ["admin"]}],
    }
    source = {"server": {"drain_timeout": 0}, "agents": {"monitor": agent}}
    async with served(parse_manifest(source, folder)) as pool:
        await async_wait_until(lambda: pool.get_context().storage.read(shared_timestamps.keys, "watch"))
        yield pool


def stamp(path: str) -> str:
    """Add a mark to a file."""
    with Path(path).open("a") as file:
        return str(file.write("x"))


async def test_a_file_that_a_run_writes_does_not_fire_its_own_trigger(tmp_path):
    call = {"tool": "write", "arguments": {"filePath": "{path}.out", "content": "Summary"}}
    async with writing_into_its_inbox(tmp_path, {"type": "file_access", "requires_confirmation": False}, call) as pool:
        for count, name in enumerate(["a", "b", "a.out"], 1):
            (tmp_path / "inbox" / name).touch()
            runs = await ended(pool, count)
        assert [run.prompt.split()[2] for run in runs] == ["inbox/a", "inbox/b", "inbox/a.out"]
    assert (tmp_path / "inbox/b.out").read_text() == "Summary"


async def test_runs_that_keep_changing_their_files_stop_until_a_change_from_outside(tmp_path, monkeypatch):
    monkeypatch.setattr(file_watcher, "MAX_CHAINED_RUNS", 3)
    call = {"tool": "stamp", "arguments": {"path": str(tmp_path / "inbox/a")}}
    async with writing_into_its_inbox(tmp_path, f"{__name__}.stamp", call) as pool:
        (tmp_path / "inbox/a").touch()
        await skipped(pool, "wait for the next one from outside")
        assert len(await ended(pool, 3)) == len(await executions(pool)) == 3
        (tmp_path / "inbox/b").touch()
        assert [run.prompt.split()[2] for run in (await ended(pool, 5))[3:5]] == ["inbox/a", "inbox/b"]
