"""Search by meaning, with an OpenAI-compatible embedder on loopback, and with the local one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentpool import AgentPool
from agentpool.requests import Caller
from tests.knowledge.conftest import ready, search, sources
from tests.store.databases import Store, sql
from tests.support.daemon import async_wait_until
from tests.support.postgres import Postgres, pgvector_programs
from tests.support.runs import LOCAL
from tests.support.tool_calls import result_of
from tests.support.upstream import Call

pytestmark = pytest.mark.sample("new_store")

TOPICS = [("return", "refund"), ("shipping", "postage"), ("jasmine", "flower")]


class Embeddings(BaseHTTPRequestHandler):
    """A text's vector counts its words on each topic."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.texts += request["input"]
        vectors = [[0.1, *(sum(map(text.lower().count, words)) for words in TOPICS)] for text in request["input"]]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        reply = {"error": {"message": "No embedder-key-123."}} if self.server.is_down else {"model": "m", "data": data}
        self.send_response(401 if self.server.is_down else 200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def use_embedder(config, embedder):
    config.write_text(config.read_text().replace("scan_interval", f"embedder: {embedder}, scan_interval"))


@pytest.fixture
def embedder(config):
    with ThreadingHTTPServer(("127.0.0.1", 0), Embeddings) as server:
        server.texts, server.is_down = [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        use_embedder(config, f"{{identifier: 'openai:first', base_url: '{url}', api_key: embedder-key-123}}")
        yield server
        server.shutdown()


async def check_vectors_follow_changes(pool, config, embedder):
    assert (await ready(pool)).embedded_chunks == 3
    assert [(await sources(pool, word))[0] for word in ("postage", "refund")] == ["shipping/costs.txt", "returns.md"]
    assert (await search(pool, "tins"))[0].section == "Returns > Tea"

    async def finds_flowers():
        await ready(pool)
        return "jasmine" in (await search(pool, "flower"))[0].text

    embedder.texts.clear()
    returns = config.parent / "handbook/returns.md"
    returns.with_suffix(".tmp").write_text(returns.read_text().replace("Opened", "Opened jasmine"))
    returns.with_suffix(".tmp").replace(returns)
    await async_wait_until(finds_flowers)
    assert len(await search(pool, "flower")) == 3
    assert len([text for text in embedder.texts if text != "flower"]) == 1

    embedder.texts.clear()
    config.write_text(config.read_text().replace("openai:first", "openai:second"))
    await pool.reload()
    assert ((await ready(pool)).embedded_chunks, len(embedder.texts)) == (3, 3)


async def test_vectors_join_the_words_and_follow_changes(open_pool, store, config, embedder):
    await check_vectors_follow_changes(await open_pool(db=store.url), config, embedder)


@pytest.mark.soak
async def test_postgres_keeps_vectors_in_pgvector_where_it_is_installed(config, embedder):
    with Postgres(pgvector_programs()) as server:
        store = Store(server.new_database())
        async with AgentPool(config, db=store.url) as pool:
            await check_vectors_follow_changes(pool, config, embedder)
        counts = [store.sql(f"SELECT count(*) FROM {table}") for table in ("knowledge_pgvectors", "knowledge_vectors")]
        assert counts == [[(3,)], [(0,)]]
        assert store.sql("SELECT 1 FROM pg_indexes WHERE indexdef LIKE '%hnsw%'")


async def test_while_the_embedder_fails_words_are_searched_and_the_failure_is_shown(open_pool, embedder):
    embedder.is_down = True
    pool = await open_pool()
    passages, caveats = await pool.service.knowledge.search(LOCAL, "handbook", "teapot", 5)
    state = await pool.service.knowledge.state(LOCAL, "handbook")
    assert (len(passages), "by words alone" in caveats[-1]) == (1, True)
    assert (state.status, "openai:first failed" in state.error, "key-123" in state.error) == ("indexing", True, False)
    embedder.is_down = False
    state = await ready(pool)
    assert (state.embedded_chunks, state.error) == (3, None)


async def test_an_embedders_cost_reaches_the_ledger_and_stops_at_a_budget(open_pool, config, embedder):
    text = config.read_text().replace("very-secret-key", "very-secret-key, price: {input: 0, output: 0}")
    config.write_text(text.replace("key-123", "key-123, price: 1000") + "limits: {budgets: {per_user: 1/day}}")
    pool, ann = await open_pool(), Caller("ann")
    await ready(pool)
    await result_of(pool, Call("search_knowledge", query="postage!"), caller=ann)
    for _ in range(3):
        caveats = (await pool.service.knowledge.search(ann, "handbook", "tea " * 500, 1)).caveats
    assert "by words alone" in caveats[0]
    charged = sql(pool.service.database_file, "SELECT DISTINCT user = 'ann', agent FROM ledger WHERE cost > 0")
    assert set(charged) == {(False, "(knowledge)"), (True, "desk"), (True, "(knowledge)")}


@pytest.mark.real_model
async def test_the_local_embedder_finds_a_passage_that_shares_no_word(open_pool, config):
    use_embedder(config, "local")
    pool = await open_pool()
    await ready(pool)
    assert (await sources(pool, "delivery fee for Scandinavia"))[0] == "shipping/costs.txt"
