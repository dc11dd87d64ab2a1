"""The index follows the files, and takes only what changed."""

import asyncio
import shutil

import pytest

from agentpool.knowledge import indexer
from agentpool.store import knowledge
from tests.knowledge.conftest import ready, sources, until_found
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL

LONG = "\n".join(f"# Rule {number}\n\nNumber {number} is about cups." for number in range(150))


@pytest.fixture
def documents_read(monkeypatch):
    read, original = [], indexer.read_document
    monkeypatch.setattr(indexer, "read_document", lambda suffix, data: read.append(data) or original(suffix, data))
    return read


async def test_edits_and_deletions_are_followed_and_leave_nothing_behind(open_pool, store, handbook):
    pool = await open_pool(db=store.url)
    await ready(pool), await ready(pool, "payroll")
    tables = "SELECT * FROM knowledge_terms", "SELECT name, chunks, length FROM knowledge_bases"
    before = [set(store.sql(query)) for query in tables]
    (handbook / "long.md").write_text(LONG)
    assert (await until_found(pool, "149", ["long.md"])).chunks == 153
    numbers = set(store.sql("SELECT number FROM knowledge_chunks"))
    (handbook / "new.tmp").write_text(LONG.replace("Number 7 is about cups", "Saucers"))
    (handbook / "new.tmp").replace(handbook / "long.md")
    await until_found(pool, "saucer", ["long.md"])
    assert len(numbers ^ set(store.sql("SELECT number FROM knowledge_chunks"))) == 2
    (handbook / "long.md").unlink()
    state = await until_found(pool, "cups saucer", [])
    assert (state.files, state.files_done, state.chunks) == (2, 2, 3)
    assert [set(store.sql(query)) for query in tables] == before


async def test_replicas_with_copies_of_the_files_read_each_once(open_pool, store, config, documents_read):
    copy = shutil.copytree(config.parent, config.parent / "copy") / config.name
    pools = await asyncio.gather(open_pool(db=store.url), open_pool(manifest=copy, db=store.url))
    assert [(await ready(pool, name)).chunks for pool in pools for name in ("handbook", "payroll")] == [3, 1, 3, 1]
    assert len(documents_read) == 3


async def test_a_file_that_was_cut_short_is_finished(open_pool, handbook, monkeypatch):
    (handbook / "long.md").write_text(LONG)
    original = knowledge.update_file

    def fail_at_the_end(connection, base, source, added, removed, state):
        if source.endswith("long.md") and state.digest:
            raise OSError
        original(connection, base, source, added, removed, state)

    with monkeypatch.context() as patch:
        patch.setattr(knowledge, "update_file", fail_at_the_end)
        first = await open_pool()
        assert (await first.service.knowledge.search(LOCAL, "handbook", "149", 1)).caveats
        state = await first.service.knowledge.state(LOCAL, "handbook")
        assert (state.status, state.chunks, "Indexing failed" in state.error) == ("indexing", 128, True)
    assert (await ready(await open_pool())).chunks == 153


async def test_a_reload_reads_only_what_it_adds(open_pool, config, documents_read):
    pool = await open_pool()
    await ready(pool), await ready(pool, "payroll")
    documents_read.clear()
    config.write_text(config.read_text().replace("paths: [handbook]", "paths: [handbook/returns.md, payroll]"))
    await pool.reload()
    assert (await sources(pool, "Norway"), len(documents_read)) == (["payroll/salaries.md"], 1)


async def test_a_folder_that_vanishes_is_reported(open_pool, handbook):
    pool = await open_pool()
    await ready(pool)
    handbook.rename(handbook.with_name("moved"))

    async def failures():
        return (await ready(pool)).failures

    (failure,) = await async_wait_until(failures)
    assert (failure.source, failure.reason) == ("handbook", "It cannot be opened: No such file or directory.")
