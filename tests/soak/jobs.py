"""What the soak's customers ask for, and how they see each request through."""

import time
from dataclasses import dataclass, field
from http import HTTPStatus

from tests.soak.tools import APPROVER

JOBS_PER_USER = 7
ENDED = ("completed", "failed", "cancelled")
MEMBERS = {"desk": ("desk",), "relay": ("desk", "clerk")}


@dataclass
class Order:
    name: str
    approve: bool | None = None
    """How its approval is answered. None if it needs none."""
    approvals: set = field(default_factory=set)
    answered_at: float | None = None


@dataclass
class Job:
    """One request for a run: its seeded plan, and then what its customer and the model saw."""

    name: str
    user: str
    session: str
    node: str = "desk"
    over_chat: bool = False
    rounds: dict = field(default_factory=dict)
    """For each model, the orders that it pays in each of its responses."""
    provider_fault: str | None = None
    """How the provider fails in place of the last answer."""
    steering: dict = field(default_factory=dict)
    """Each message, and the seconds after which it is sent."""
    passer: "Job | None" = None
    """Sent to the same session while the first approval waits."""

    run_id: str | None = None
    refused: bool = False
    """Whether it got a 429. So does a stored run whose budget is spent before its first model request."""
    steered: list = field(default_factory=list)
    """The steering messages that were acknowledged."""
    shown: dict | None = None
    """The status and output that the customer was given."""
    answers: set = field(default_factory=set)
    """The final answers that the model gave."""

    @property
    def orders(self):
        return [order for rounds in self.rounds.values() for orders in rounds for order in orders]


def plan_job(chance, name, user):
    kind = chance.choices(["agent", "team", "chat"], [6, 2, 1])[0]
    job = Job(name, user, session=name, node="relay" if kind == "team" else "desk", over_chat=kind == "chat")
    for model in MEMBERS[job.node]:
        sizes = [chance.choice([1, 1, 2]) for _ in range(1 if kind == "team" else chance.randint(1, 3))]
        job.rounds[model] = [[Order(f"{name}.{model}.{r}.{n}") for n in range(size)] for r, size in enumerate(sizes)]
    if kind != "chat" and chance.random() < 0.5:
        chance.choice(job.orders).approve = chance.random() < 0.75
        if kind == "agent" and chance.random() < 0.4:
            job.passer = Job(f"{name}p", user, job.session, rounds={"desk": [[Order(f"{name}p.desk.0.0")]]})
    if kind == "agent":
        job.steering = {f"{name} note-{n}": chance.uniform(0, 2) for n in range(chance.choice([0, 1, 1, 2]))}
    if chance.random() < 0.1:
        job.provider_fault = chance.choice(["error", "cut"])
    return job


def carry_out(pool, job, daemon):
    """Send a job to a daemon, and follow it to its end through whichever daemons are up."""
    if job.over_chat:
        _chat(pool, job, daemon)
    elif _submit(pool, job, daemon):
        for message, delay in job.steering.items():
            pool.spawn(_steer, pool, job, message, delay)
        _follow(pool, job)


def _invoke(pool, job, *, wait, via=None):
    body = {"input": job.name, "session_id": job.session, "wait": wait}
    status, reply = pool.call(job.user, f"/agents/{job.node}/invoke", body, key=job.name, via=via)
    job.refused = status == HTTPStatus.TOO_MANY_REQUESTS and reply["code"] == "budget_exceeded"
    assert job.refused or status in (HTTPStatus.OK, HTTPStatus.ACCEPTED), f"{job.name}: invoke gave {status} {reply}"
    return None if job.refused else reply


def _submit(pool, job, daemon=None):
    if run := _invoke(pool, job, wait=False, via=daemon):
        job.run_id = run["run_id"]
    return bool(run)


def _follow(pool, job):
    """A repeat with the same idempotency key answers once the run has ended or waits."""
    while run := _invoke(pool, job, wait=True):
        assert run["run_id"] == job.run_id, f"{job.name}: a repeat for {job.run_id} gave {run}"
        if run["status"] in ENDED:
            job.shown = {"status": run["status"], "output": run["output"]}
            return
        for approval in run["approvals"]:
            if job.passer and not (job.passer.run_id or job.passer.refused) and _submit(pool, job.passer):
                pool.spawn(_follow, pool, job.passer)
            _answer(pool, job, approval)


def _answer(pool, job, approval):
    order = next(order for order in job.orders if order.name == approval["arguments"]["order"])
    order.approvals.add(approval["id"])
    time.sleep(0.3)  # a tool that did not wait would show in this time
    order.answered_at = order.answered_at or time.monotonic()
    path = f"/approvals/{approval['id']}/{'approve' if order.approve else 'reject'}"
    status, body = pool.call(APPROVER, path, {"wait": False})
    # A conflict means that an earlier try went through.
    assert status < 300 or status == HTTPStatus.CONFLICT, f"{job.name}: {path} gave {status} {body}"


def _steer(pool, job, message, delay):
    time.sleep(delay)
    status, body = pool.call(job.user, f"/runs/{job.run_id}/steer", {"input": message}, key=message)
    assert status in (HTTPStatus.ACCEPTED, HTTPStatus.CONFLICT), f"{job.name}: steering gave {status} {body}"
    if status == HTTPStatus.ACCEPTED:
        job.steered.append(message)


def _chat(pool, job, daemon):
    """Such a run needs its caller, and has no idempotency key, so it is sent once."""
    body = {"model": job.node, "messages": [{"role": "user", "content": job.name}]}
    status, reply = pool.send(daemon, job.user, "/v1/chat/completions", body, {"x-session-id": job.session}, timeout=60)
    if status == HTTPStatus.OK:
        *_, answer = reply["choices"][0]["message"]["content"].split("\n\n")  # after the texts of the tool calls
        job.shown = {"status": "completed", "output": answer}
