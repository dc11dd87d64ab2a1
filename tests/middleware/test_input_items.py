"""A stored response holds the user's input only as the `before` hooks left it."""

import httpx2

from agentpool_server import create_app

MANIFEST = """
middleware: [{before: hooks.guard}]
agents:
  desk: {<<: *desk, middleware: [{before: hooks.redact}]}
"""


async def test_input_items_hold_nothing_that_a_hook_rewrote_or_refused(start):
    pool = await start(MANIFEST)
    transport = httpx2.ASGITransport(create_app(pool, protocols=["openai"]))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost/v1") as http:

        async def texts_kept(*messages):
            sent = [{"role": role, "content": text} for role, text in messages]
            created = await http.post("/responses", json={"model": "desk", "input": sent, "background": True})
            path = f"/responses/{created.json()['id']}"
            await http.get(path, params={"stream": True})
            items = (await http.get(f"{path}/input_items", params={"order": "asc"})).json()["data"]
            return [item["content"][0]["text"] for item in items]

        history = ("system", "Be brief."), ("user", "Old: hunter2"), ("assistant", "Noted.")
        assert await texts_kept(*history, ("user", "New: hunter2")) == ["Be brief.", "Old: ***", "Noted.", "New: ***"]
        assert await texts_kept(("user", "Something forbidden")) == []
    notes = str(await pool.service.notes.find(None, "responses.response"))
    assert ("Noted." in notes, "hunter2" in notes, "forbidden" in notes) == (True, False, False)
