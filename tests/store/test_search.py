from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest

from agentpool import AgentPool
from agentpool.errors import Unavailable
from agentpool.messages import Message
from agentpool.requests import Caller
from agentpool.store import runs, search, sessions
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Say, script


class Searcher:
    """Searches in each of the three ways, which must agree: directly, through the index, and session by session."""

    def __init__(self, pool, monkeypatch):
        self.pool, self.sessions, self._monkeypatch = pool, pool.service.sessions, monkeypatch

    async def add(self, alias, *texts, caller=LOCAL, title=None):
        await self.sessions.create(caller, alias=alias, title=title)
        await self.sessions.append(caller, alias, [Message.user(text) for text in texts])

    async def find(self, *phrases, caller=LOCAL):
        """For each phrase, the aliases of the sessions that it finds."""

        async def find_all():
            pages = [await self.sessions.search(caller, phrase) for phrase in phrases]
            return [" ".join(session.alias for session in page.items) for page in pages]

        found = await find_all()
        with self._monkeypatch.context() as patch:
            patch.setattr(search, "BACKLOG", 0)
            patch.setattr(search, "SETTLED_AFTER", timedelta(0))
            assert await find_all() == found
            patch.setattr(search, "MAX_ENTRIES", 0)
            assert await find_all() == found
        return found


@pytest.fixture
async def searcher(store, monkeypatch):
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db=store.url) as pool:
        yield Searcher(pool, monkeypatch)


async def test_a_phrase_is_found_from_the_start_of_a_word_in_any_case_and_script(searcher, store):
    await searcher.add("de", "Hello", "Ärger in der STRASSE (groß)")
    await searcher.add("el", "οδός ΛΩΔ, Привет", title="İstanbul")
    await searcher.add("zh", "我想申请退款。🙂", 'A pot for 50%, "red" OR\nblue*')
    expected = {
        "äRGER in": "de",
        "straße (GROSS)": "de",
        "Ärger in d": "de",
        "rger": "",
        "Hello Ärger": "",
        "ΟΔΟΣ λωδ": "el",
        "ПРИВ": "el",
        "istanbul": "el",
        "EL": "el",
        "请退": "zh",
        "退请": "",
        "🙂": "zh",
        "for 50%": "zh",
        "for 50$": "",
        '"RED" or blue*': "zh",
        "p": "zh",
        "' & !(": "",
        "role": "",
    }
    assert dict(zip(expected, await searcher.find(*expected), strict=True)) == expected
    assert store.sql("SELECT count(*) FROM search_entries") == [(8,)]


@pytest.mark.sample("new_store")
async def test_a_result_has_the_first_matching_message_and_a_page_follows_the_last(searcher):
    await searcher.add("old", "nothing", "Straße " * 40 + "a blue teapot " + "filler " * 40, "another teapot")
    await searcher.add("new", "nothing", title="Teapots")
    first = await searcher.sessions.search(LOCAL, "TEAPOT", limit=1)
    second = await searcher.sessions.search(LOCAL, "TEAPOT", limit=1, after=first.next)
    (named,), (said,) = first.items, second.items
    assert (named.alias, named.message, second.next) == ("new", None, None)
    assert said.message == (await searcher.sessions.messages(LOCAL, "old"))[1]
    assert said.excerpt[0] == said.excerpt[-1] == "…" and said.excerpt.index("teapot") == search.EXCERPT_MARGIN + 1


@pytest.mark.sample("new_store")
async def test_pages_of_a_common_phrase_go_on_past_the_latest_sessions(searcher, monkeypatch):
    monkeypatch.setattr(search, "SAMPLE_SIZE", 4)
    for alias in "abcdefg":
        await searcher.add(alias, "tea")
    assert await searcher.find("tea") == ["g f e d c b a"]
    pages = [await searcher.sessions.search(LOCAL, "tea", limit=2)]
    while after := pages[-1].next:
        pages.append(await searcher.sessions.search(LOCAL, "tea", limit=2, after=after))
    assert ["".join(session.alias for session in page.items) for page in pages] == ["gf", "ed", "cb", "a"]


async def pages_of(find):
    pages = [await find(after=None)]
    while after := pages[-1].next:
        pages.append(await find(after=after))
    return [page.items for page in pages]


async def test_a_page_that_the_index_cannot_give_ends_after_a_number_of_sessions(searcher, monkeypatch):
    for name, value in {"SESSIONS_PER_SEARCH": 2, "MAX_ENTRIES": 0, "BACKLOG": 0}.items():
        monkeypatch.setattr(search, name, value)
    for alias in "abcdefg":
        await searcher.add(alias, "tea 🙂" if alias in "abf" else "coffee")
    for phrase in "tea", "🙂":
        pages = await pages_of(partial(searcher.sessions.search, LOCAL, phrase))
        assert ["".join(session.alias for session in page) for page in pages] == ["f", "", "b", "a"]


async def test_a_page_for_a_phrase_without_words_passes_the_sessions_that_lack_its_symbols(searcher, monkeypatch):
    monkeypatch.setattr(search, "BACKLOG", 0)
    for alias, text in zip("abcd", ["Tea :) 🙂 $5, 50% off_\\", "tea", "tea!", "(tea)"], strict=True):
        await searcher.add(alias, text)
    for phrase in "🙂", ":) 🙂", "\N{FULLWIDTH DOLLAR SIGN}":
        page = await searcher.sessions.search(LOCAL, phrase, limit=1)
        assert ([session.alias for session in page.items], page.next) == (["a"], None)
    assert await searcher.find("%", "_\\", "):") == ["a", "a", ""]


async def test_a_page_of_a_search_of_runs_ends_after_a_number_of_runs(searcher, monkeypatch):
    monkeypatch.setattr(runs, "RUNS_PER_SEARCH", 2)
    ids = {}
    for name in "abcdefg":
        run = await submit(searcher.pool, "🙂" if name in "abcf" else "coffee")
        await outcome_of(searcher.pool, run)
        ids[run.id] = name
    for limit, expected in (50, ["f", "", "cb", "a"]), (1, ["f", "", "c", "b", "a"]):
        pages = await pages_of(partial(searcher.pool.service.runs.recent, LOCAL, phrase="🙂", limit=limit))
        assert ["".join(ids[run.id] for run in page) for page in pages] == expected


async def test_a_search_finds_only_what_its_caller_may_see(searcher):
    ann, bob, stranger = Caller("ann"), Caller("bob"), Caller("ann", "elsewhere", ("admin",))
    for alias, caller in ("anns", ann), ("bobs", bob), ("strangers", stranger):
        await searcher.add(alias, "a secret", caller=caller)
    found = [await searcher.find("secret", caller=caller) for caller in (ann, LOCAL, stranger)]
    assert found == [["anns"], ["bobs anns"], ["strangers"]]


async def test_the_index_follows_changes_and_keeps_nothing_of_what_was_removed(searcher, store):
    await searcher.add("s", "apples", "pears", title="plums")
    assert await searcher.find("apples", "plums") == ["s", "s"]
    await searcher.sessions.update(LOCAL, "s", title="figs")
    figs = Message.user("dates").parts
    await searcher.sessions.revise(LOCAL, "s", lambda m: replace(m, parts=figs) if m.text == "apples" else None)
    assert store.sql("SELECT terms FROM search_entries") == []
    assert await searcher.find("apples", "pears", "plums", "figs", "dates") == ["", "", "", "s", "s"]
    await searcher.sessions.delete(LOCAL, "s")
    assert store.sql("SELECT terms FROM search_entries") == []
    if store.path:
        assert store.sql("SELECT rowid FROM search_index('dates OR figs OR apples')") == []


@pytest.mark.sample("new_store")
async def test_a_search_leaves_out_undone_turns_until_they_are_restored(searcher):
    folder = await searcher.pool.get_context().folder(LOCAL, None)
    for prompt in "apples", "pears":
        await searcher.pool["desk"].run(prompt, session_id="s")
    first, _, second, _ = await searcher.sessions.messages(LOCAL, "s")
    await searcher.sessions.rewind(LOCAL, "s", second.id, folder)
    assert await searcher.find("apples", "pears") == ["s", ""]
    await searcher.sessions.rewind(LOCAL, "s", first.id, folder)
    assert await searcher.find("said: apples") == [""]
    await searcher.sessions.rewind(LOCAL, "s", None, folder)
    assert await searcher.find("pears") == ["s"]


async def test_a_running_pool_indexes_by_itself(store, monkeypatch):
    monkeypatch.setattr(search, "INDEX_INTERVAL", 0.01)
    monkeypatch.setattr(search, "ROWS_PER_BATCH", 2)
    async with AgentPool(db=store.url) as pool:
        await Searcher(pool, monkeypatch).add("s", *"abcde")
        await async_wait_until(lambda: store.sql("SELECT count(message_number) FROM search_entries") == [(5,)])


async def test_ids_lead_back_to_their_run_and_workspace(pool):
    run = await submit(pool, script(Call("refund", order_id=7), Say("Done.")))
    (asked,) = (await outcome_of(pool, run)).interrupts
    await pool.service.notes.put(run.session_id, "output", "call_1", run.id)
    read = pool.get_context().storage.read
    assert await read(runs.ids_by_output, "output", ["call_1", "call_2", asked.id]) == {
        "call_1": run.id,
        asked.id: run.id,
    }
    found = [await read(sessions.workspace_of, own_id) for own_id in (run.session_id, asked.id, "ses_0")]
    assert found == ["default", "default", None]


async def test_a_search_does_not_wait_for_a_long_backlog(store, monkeypatch):
    for name, value in {"INDEX_INTERVAL": 3600, "SEARCH_WAIT": 0, "BACKLOG": 0, "ROWS_PER_BATCH": 2}.items():
        monkeypatch.setattr(search, name, value)
    monkeypatch.setattr(search, "MAX_UNINDEXED", 3)
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db=store.url) as pool:
        searcher, ann = Searcher(pool, monkeypatch), Caller("ann")
        await searcher.add("many", *["A teapot"] * 20)
        await searcher.add("few", "A teapot", caller=ann)
        with pytest.raises(Unavailable, match="still being indexed"):
            await searcher.sessions.search(LOCAL, "teapot")
        assert [session.alias for session in (await searcher.sessions.search(ann, "teapot")).items] == ["few"]
