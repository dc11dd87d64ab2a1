"""Slack, through its stand-in: the local user writes direct messages, with a thread for each session.

A scenario's daemon must be served `with_slack(manifest)`.
"""

import atexit
import json
import re
from contextlib import asynccontextmanager
from functools import cache

import httpx2

from tests.scenarios.driver import Approval, Driver, Outcome
from tests.support import slack
from tests.support.daemon import DEADLINE, async_wait_until

_ASKED = re.compile(r"wants to run (\S+) with (.+) \(approval (\w+)\)$", re.MULTILINE)
_STOPPED = ("completed", "waiting", "failed", "cancelled", "refused")


@cache
def stand_in():
    server = slack.Slack().__enter__()
    atexit.register(server.__exit__)
    return server


def with_slack(manifest):
    first, *others = [*manifest["agents"], *manifest.get("teams", ())]
    settings = stand_in().settings(agent=first, agents=others, users={"U1": {"user": "local"}})
    return {**manifest, "channels": {"slack": settings}}


class DirectMessages(Driver):
    @asynccontextmanager
    async def connect(self):
        self._slack, self._threads, self._asking = stand_in(), {}, {}
        async with httpx2.AsyncClient(base_url=self.daemon.url, timeout=DEADLINE) as self._http:
            yield

    async def send(self, node, prompt, session=None):
        sent = await self._write(node, prompt, session)
        if run_id := self._asking.pop(session, None):  # the rest of its reply is labelled with the run's first message
            return await self._outcome(sent["event"]["channel"], sent["event"]["ts"], "run_id", run_id)
        return await self._reply_to(sent)

    async def answer(self, node, session, approval, *, approved):
        verb = "approve" if approved else "reject"
        if not (shown := self._slack.about(approval.id)):
            return await self.send(node, f"{verb} {approval.id}", session)
        [asking] = shown
        await self._deliver(self._slack.click(asking, verb))
        run_id = slack.labels(asking)["run_id"]
        return await self._outcome(asking["channel"], asking["ts"], "run_id", run_id)

    async def send_and_cancel(self, node, prompt, session, under_way):
        sent = await self._write(node, prompt, session)
        await under_way()
        await self._deliver(self._slack.message("stop", after=sent))
        return await self._reply_to(sent)

    async def _write(self, node, prompt, session):
        thread = self._threads.get(session)
        options = f"agent:{node} session:{session}" if session and not thread else f"agent:{node}"
        sent = self._slack.message(f"{options} {slack.escape(prompt)}", after=thread)
        if session:
            self._threads[session] = sent
        await self._deliver(sent)
        return sent

    async def _deliver(self, payload):
        path, body, headers = slack.signed(payload)
        (await self._http.post(path, content=body, headers=headers)).raise_for_status()

    async def _reply_to(self, sent):
        event = sent["event"]
        outcome = await self._outcome(event["channel"], event["ts"], "in_reply_to", event["ts"])
        if outcome.session:
            self._threads[outcome.session] = sent
        return outcome

    async def _outcome(self, channel, since, label, value):
        """Wait for the messages after `since` that have this label, up to one that says how their run stopped."""

        def replies():
            found = [
                m for m in self._slack.messages[channel] if m["ts"] > since and slack.labels(m).get(label) == value
            ]
            return found if any(slack.labels(message).get("status") in _STOPPED for message in found) else None

        messages = await async_wait_until(replies)
        last, text = slack.labels(messages[-1]), "".join(map(slack.shown, messages))
        status, session = "failed" if last["status"] == "refused" else last["status"], last.get("session_id")
        if status == "waiting":
            asked = tuple(Approval(tool, json.loads(given), id) for tool, given, id in _ASKED.findall(text))
            if "(question int_" in text:
                self._asking[session] = last["run_id"]
            return Outcome(status, session, approvals=asked)
        return Outcome(status, session, text) if status == "completed" else Outcome(status, session, error=text)


DRIVERS = {"slack": DirectMessages}
