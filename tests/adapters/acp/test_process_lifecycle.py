"""Programs start, stop, fail and start again."""

import asyncio
import os
import signal

import pytest

from agentpool.adapters.acp import client as acp_client
from tests.adapters.acp_programs.pools import asked, closed, desk, doing, failure_of, is_alive, received, serving
from tests.scenarios.stage import unique
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Hold, script


def shell(line, **keys):
    return {"type": "acp", "command": "sh", "args": ["-c", line], **keys}


def replying(reply):
    return shell(f"""read _; echo '{{"jsonrpc": "2.0", "id": 0, {reply}}}'; cat >/dev/null""")


async def pid_of(pool, session=None):
    return int((await pool["desk"].run(doing(Call("pid")), session_id=session)).content)


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(
    ("provider", "command"),
    [
        ("opencode", "opencode acp"),
        ("claude", "claude-agent-acp"),
        ("codex", "codex-acp"),
        ("gemini", "gemini --acp --approval-mode default"),
        ("goose", "goose acp"),
    ],
)
async def test_a_preset_names_its_program_and_takes_more_arguments(tmp_path, provider, command):
    (program := tmp_path / command.split()[0]).write_text(
        '#!/bin/sh\necho "${0##*/} $*" >&2\n[ "$1" = debug ] && echo {}'
    )
    program.chmod(0o755)
    entry = {"type": "acp", "provider": provider, "args": ["--more"], "env": {"PATH": str(tmp_path)}}
    async with serving(tmp_path, {"desk": entry}) as pool:
        assert (await failure_of(pool["desk"].run("hi"))).message.endswith(f"\n{command} --more")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"type": "acp", "command": "./missing"}, "cannot start the program './missing': it is not installed"),
        ({"type": "acp", "command": "./shop.py"}, "Permission denied"),
        (shell("echo no licence >&2; exit 2"), "exited with status 2. The last lines of its stderr:\nno licence"),
        (shell("yes Welcome"), "flooded its stdout, and was stopped. Its last line on stdout was not ACP: 'Welcome'"),
        (shell("cat >/dev/null", timeout=0.2), "did not answer initialize within 0.2 s"),
        (shell("yes warning >&2"), "flooded its stderr"),
        (replying('"result": {"protocolVersion": 9}'), "speaks version 9 of ACP"),
        (replying('"result": []'), "gave an invalid answer to initialize"),
        (replying('"error": {"code": -32000, "message": "Log in first"}'), "Log in first"),
        (desk(cwd="nowhere"), "There is no folder"),
    ],
    ids=["missing", "no-program", "exit", "noise", "hang", "flood", "version", "invalid", "login", "folder"],
)
async def test_a_program_that_does_not_start_fails_its_run_with_the_cause(tmp_path, entry, cause):
    async with serving(tmp_path, {"desk": entry}) as pool:
        assert cause in (await failure_of(pool["desk"].run("hi"))).message
        assert "hi" in (await pool["echo"].run("hi")).content


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("die", "exited with status 3"), pytest.param("babble", "flooded its stdout", marks=pytest.mark.soak)],
)
async def test_a_program_that_fails_in_a_turn_is_replaced_and_the_session_continues(
    tmp_path, monkeypatch, upstream, fault, cause
):
    monkeypatch.setenv("SHOP_TOKEN", secret := unique())
    async with serving(tmp_path, {"desk": desk("--load", env={"SHOP_TOKEN": "${SHOP_TOKEN}"})}) as pool:
        await pool["desk"].run(first := unique(), session_id="s")
        pid = await pid_of(pool, "s")
        message = (await failure_of(pool["desk"].run(script(Call("fault", name=fault)), session_id="s"))).message
        assert (cause in message, f"about to {fault}" in message, secret in message) == (True, True, False), message
        await async_wait_until(lambda: not is_alive(pid))
        await pool["desk"].run(last := unique(), session_id="s")
    assert upstream.requests_for(last)[0].messages[0]["content"] == first


@pytest.mark.soak
async def test_a_program_that_hangs_in_a_turn_fails_it_and_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(acp_client, "CANCEL_TIMEOUT", 0.2)
    async with serving(tmp_path, {"desk": desk()}) as pool:
        pid = await pid_of(pool)
        monkeypatch.setitem(vars(pool.manifest.agents["desk"]), "timeout", 0.5)  # only now, since a start takes longer
        failure = await failure_of(pool["desk"].run(script(Call("fault", name="hang"))))
        assert (failure.code, "was silent for 0.5 s" in failure.message) == ("timed_out", True)
        await async_wait_until(lambda: not is_alive(pid))


@pytest.mark.slow
async def test_an_approval_closes_when_its_program_dies_or_the_pool_stops(tmp_path):
    async with serving(tmp_path, {"desk": desk()}) as pool:
        approval = await asked(pool["desk"].run(doing(Call("refund", order_id=1))))
        os.kill(received(tmp_path, "prompt")[-1]["pid"], signal.SIGKILL)
        assert "was killed by signal 9" in (await async_wait_until(lambda: closed(pool, approval))).answer.note
        assert (await pool.service.runs.get(LOCAL, approval.run_id)).status == "failed"
        approval = await asked(pool["desk"].run(doing(Call("refund", order_id=2))))
    async with serving(tmp_path, {"desk": desk()}) as pool:
        assert "shut down" in (await closed(pool, approval)).answer.note
    assert shop.ledger(tmp_path) == []


@pytest.mark.soak
async def test_a_reload_lets_a_program_finish_its_runs_and_leaves_no_process(tmp_path, upstream):
    async with serving(tmp_path, {"desk": desk(max_processes=1)}) as pool:
        old = await pid_of(pool, "s")
        approval = await asked(pool["desk"].run(doing(Call("refund", order_id=1))))
        run = await submit(pool, script(hold := Hold()))
        await async_wait_until(lambda: upstream.is_holding(hold))
        await pool.reload()
        new = await pid_of(pool, "s")
        upstream.release(hold)
        assert (await outcome_of(pool, run)).reply.content == hold.text + hold.then
        assert (await pool.approve(approval.id)).content == "refunded order 1"
        await async_wait_until(lambda: not is_alive(old))
        approval = await asked(pool["desk"].run(doing(Call("refund", order_id=2))))
        await pool.reload()  # and the pool stops while the replaced program still waits
        assert is_alive(new)
    assert (is_alive(new), shop.ledger(tmp_path)) == (False, ["refund 1"])


@pytest.mark.soak
async def test_an_approval_that_expires_cancels_the_prompt(tmp_path):
    async with serving(tmp_path, {"desk": desk()}, approvals={"expire_after": 0.1}) as pool:
        await pool.service.runs.adopt_orphans()
        approval = await asked(pool["desk"].run(doing(Call("refund", order_id=1))))
        [answer] = await async_wait_until(lambda: received(tmp_path, "answer"))
        assert (answer["outcome"], (await closed(pool, approval)).status) == ("cancelled", "expired")


@pytest.mark.soak
@pytest.mark.parametrize("flags", [["--resume"], ["--load"], []], ids=["resume", "load", "neither"])
async def test_after_a_restart_a_session_is_reloaded_or_given_its_history(tmp_path, upstream, flags):
    first, second = unique(), unique()
    for prompt in (first, second):
        async with serving(tmp_path, {"desk": desk(*flags)}) as pool:
            reply = await pool["desk"].run(prompt, session_id="s")
    [request] = upstream.requests_for(second)
    assert reply.content == f"desk says: {request.prompt}"  # and nothing of what it replayed
    if flags:
        assert [message["content"] for message in request.messages] == [first, f"desk says: {first}", second]
    else:
        assert len(request.messages) == 1
        assert f"[user] {first}\n\n[desk] desk says: {first}" in request.prompt


@pytest.mark.soak
async def test_an_idle_program_stops_and_a_session_that_it_lost_is_given_its_history(tmp_path, upstream):
    async with serving(tmp_path, {"desk": desk("--load", idle_timeout=0.1)}) as pool:
        await pool["desk"].run(first := unique(), session_id="s")
        await async_wait_until(lambda: not is_alive(received(tmp_path, "prompt")[0]["pid"]))
        next(tmp_path.glob("session-*.json")).unlink()
        await pool["desk"].run(second := unique(), session_id="s")
    assert f"[user] {first}" in upstream.requests_for(second)[0].prompt


@pytest.mark.soak
async def test_sessions_share_a_bounded_number_of_processes_and_do_not_wait_for_each_other(tmp_path, upstream):
    holds = [Hold(text=unique()) for _ in range(5)]
    async with serving(tmp_path, {"desk": desk(max_processes=2)}) as pool:
        runs = [await submit(pool, script(hold)) for hold in holds]
        await async_wait_until(lambda: all(map(upstream.is_holding, holds)))
        for hold in holds:
            upstream.release(hold)
        endings = await asyncio.gather(*(outcome_of(pool, run) for run in runs))
    assert [ending.reply.content for ending in endings] == [hold.text + hold.then for hold in holds]
    assert len({note["pid"] for note in received(tmp_path, "prompt")}) == 2
