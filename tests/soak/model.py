"""The soak's provider. Like a real model it knows only the history that it is sent, so a lost result is paid again."""

import json
import time
from collections import Counter, deque

from tests.support.upstream import Call, Calls, Cut, Hold, HttpError, Upstream, text_of

PAUSE = 0.25
"""The seconds that each reply stops for, after its first words."""


class SoakModel(Upstream):
    def __init__(self, jobs):
        super().__init__()
        self.requests = deque(maxlen=0)
        self.repeated_messages = set()
        self._jobs = jobs

    def step_for(self, request):
        said = [text_of(message) for message in request.messages if message["role"] == "user"]
        said = [line for text in said for line in text.splitlines() if line]
        self.repeated_messages.update(line for line, count in Counter(said).items() if count > 1)
        job = self._jobs[said[-1].split()[0]]
        results = _results_in(request.messages)
        for orders in job.rounds[request.model]:
            if due := [order for order in orders if order.name not in results]:
                calls = (Call("pay" if order.approve is None else "gated", order=order.name) for order in due)
                return Hold("Paying.", Calls(*calls))
        is_last = request.model == list(job.rounds)[-1]
        if job.provider_fault and is_last:
            return HttpError(500) if job.provider_fault == "error" else Cut(f"{job.name} half")
        told = [word for line in said if line.split()[0] == job.name for word in line.split()[1:]]
        paid = [f"{order.name}={results[order.name]}" for orders in job.rounds[request.model] for order in orders]
        rest = "".join(f" {word}" for word in (*told, *paid))
        if is_last:
            job.answers.add(job.name + rest)
        return Hold(job.name, rest)

    def _hold(self, hold, connection):
        time.sleep(PAUSE)


def _results_in(messages):
    """For each order with a result: its receipt, `unknown`, or `refused`."""
    calls = (call for message in messages for call in message.get("tool_calls") or [])
    orders = {call["id"]: json.loads(call["function"]["arguments"])["order"] for call in calls}
    texts = {orders[message["tool_call_id"]]: text_of(message) for message in messages if message["role"] == "tool"}
    return {
        order: text if text.startswith("receipt-") else "unknown" if "outcome is unknown" in text else "refused"
        for order, text in texts.items()
    }
