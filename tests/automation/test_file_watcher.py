from agentpool.automation.file_watcher import FileWatcher
from agentpool.manifest import parse_manifest
from agentpool.manifest.triggers import FileTriggerConfig
from tests.automation.pools import ended, executions, manifest, served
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
