"""What must hold once a pool has settled. Each check yields a line for each violation."""

import re
from collections import Counter, defaultdict

from agentpool.runs.transitions import MAX_RECOVERIES
from tests.soak.jobs import ENDED
from tests.soak.tools import APPROVER, EFFECTS

NANO = 10**9
WAKING_SECONDS = 3
"""Within this time, a daemon that wakes charges the requests that it had under way."""


class Evidence:
    """What REST, the file of effects and the database say of a pool."""

    def __init__(self, pool):
        self.pool = pool
        self.runs = defaultdict(list)
        for run in self._list("/runs?limit=200"):
            self.runs[run["prompt"]].append(run)
        self.effects = defaultdict(list)
        (pool.folder / EFFECTS).touch()
        for order, receipt, at in map(str.split, (pool.folder / EFFECTS).read_text(encoding="utf-8").splitlines()):
            self.effects[order].append((receipt, float(at)))
        self.budgets = {budget["name"]: budget for budget in self._list("/budgets?scope=user")}
        self.recoveries = dict(pool.query("SELECT id, recoveries FROM runs"))
        self.charges = dict(pool.query("SELECT run_id, count(*) FROM ledger GROUP BY run_id"))
        self.dearest = dict(pool.query('SELECT "user", max(cost) FROM ledger GROUP BY "user"'))
        self.ledger = defaultdict(list)
        for user, *charge in pool.query('SELECT "user", run_id, at, cost FROM ledger ORDER BY number'):
            self.ledger[user].append(charge)
        self.charged_on_waking = Counter()
        """By user: the cost of the requests whose reservations had lapsed in a long freeze, one for each run."""
        for run_id, woke_at in pool.wakings:
            since, until = int(woke_at * 1e6), int((woke_at + WAKING_SECONDS) * 1e6)
            charges = f"ledger WHERE run_id = '{run_id}' AND at BETWEEN {since} AND {until}"
            self.charged_on_waking.update(dict(pool.query(f'SELECT "user", cost FROM {charges} ORDER BY at LIMIT 1')))
        of_living = f"processes.id = process_id AND pid IN {tuple(daemon.pid for daemon in pool.daemons)}"
        self.reservations = pool.query(f"SELECT name, pid FROM reservations, processes WHERE {of_living}")
        self.endings, self.messages = {}, {}
        for name, (run, *_) in self.runs.items():
            if run["status"] in ENDED:
                _, events = pool.call(APPROVER, f"/runs/{run['run_id']}/events")
                self.endings[name] = re.findall(rf"^event: run_({'|'.join(ENDED)})$", events, re.MULTILINE)
            if pool.jobs[name].steering:
                messages = self._list(f"/sessions/{run['session_id']}/messages?limit=200")
                self.messages[name] = [m["parts"][0]["text"] for m in messages if m["role"] == "user"]

    def _list(self, path):
        after = ""
        while True:
            status, page = self.pool.call(APPROVER, path + after)
            assert status == 200, page
            yield from page["items"]
            if not page.get("next"):
                return
            after = f"&after={page['next']}"


def violations(evidence):
    pool = evidence.pool
    yield from pool.errors
    yield from (f"the model was sent {line!r} twice in one history" for line in pool.model.repeated_messages)
    yield from _check_budgets(evidence)
    for daemon in pool.daemons:
        if "Traceback" in daemon.log:
            yield f"daemon-{daemon.port}.log has a traceback"
    for job in pool.jobs.values():
        yield from (f"{job.name}: {line}" for line in _check_job(evidence, job))


def figures(evidence):
    jobs, runs = evidence.pool.jobs.values(), [run for found in evidence.runs.values() for run in found]
    counts = Counter(f"runs {run['status']}" + (f": {run['error']['code']}" if run["error"] else "") for run in runs)
    counts.update(
        {
            "runs": len(runs),
            "runs refused by a budget": sum(job.refused for job in jobs),
            "runs sent past a waiting run": sum(bool(job.passer and job.passer.run_id) for job in jobs),
            "recoveries": sum(evidence.recoveries.values()),
            "effects": sum(map(len, evidence.effects.values())),
            "outcomes reported as unknown": sum((run["output"] or "").count("=unknown") for run in runs),
            "approvals answered": sum(bool(order.answered_at) for job in jobs for order in job.orders),
            "steering messages": sum(len(job.steered) for job in jobs),
            "budgets spent": sum(budget["spent"] >= budget["limit"] for budget in evidence.budgets.values()),
            "budgets passed by a daemon that woke": sum(_excess(evidence, user) > 0 for user in evidence.budgets),
        }
    )
    return counts


def _check_job(evidence, job):
    yield from _check_effects(evidence, job)
    runs = evidence.runs.get(job.name, [])
    expected = (1,) if job.run_id or job.shown else (0, 1) if job.over_chat or job.refused else (0,)
    if len(runs) not in expected:
        yield f"it has {len(runs)} runs"
    if job.refused and not _has_spent(evidence, job.user):
        yield "it was refused, though its budget is not spent"
    if job.refused and any(evidence.effects.get(order.name) for order in job.orders):
        yield "it was refused, but took effect"
    for run in runs:
        if job.refused and (run["error"] or {}).get("code") != "budget_exceeded":
            yield f"it was refused, but its run is {run['status']}"
        if run["status"] not in ENDED:
            yield f"its run is still {run['status']}"
            continue
        if evidence.endings[job.name] != [run["status"]]:
            yield f"its run is {run['status']}, and its events end it as {evidence.endings[job.name]}"
        if job.shown not in (None, {"status": run["status"], "output": run["output"]}):
            yield f"its customer was shown {job.shown}, but its run is {run['status']} with {run['output']!r}"
        for message in job.steering:
            if (count := evidence.messages[job.name].count(message)) != (message in job.steered):
                yield f"{message!r} is in the session {count} times"
        if run["status"] == "completed":
            yield from _check_answer(evidence, job, run)
        elif not _may_fail(evidence, job, run):
            yield f"its run ended with {run['error']} for no reason"


def _check_effects(evidence, job):
    for order in job.orders:
        effects = evidence.effects.get(order.name, [])
        if len(effects) > 1:
            yield f"{order.name} was paid {len(effects)} times"
        if len(order.approvals) > 1:
            yield f"{order.name} was asked about {len(order.approvals)} times"
        approved_at = 0 if order.approve is None else (order.approve and order.answered_at) or float("inf")
        if any(at < approved_at for _, at in effects):
            yield f"{order.name} was paid without an approval"


def _check_answer(evidence, job, run):
    if run["output"] not in job.answers:
        yield f"its run completed with {run['output']!r}, which the model did not say"
        return
    words = run["output"].split()[1:]
    if sorted(f"{job.name} {word}" for word in words if word.startswith("note-")) != sorted(job.steered):
        yield f"it was steered with {job.steered}, but its answer is {run['output']!r}"
    reported = dict(word.split("=") for word in words if "=" in word)
    for order in job.orders:
        receipts = [receipt for receipt, _ in evidence.effects.get(order.name, [])]
        true = (
            ["refused"] if order.approve is False else receipts + ["unknown"] * bool(evidence.recoveries[run["run_id"]])
        )
        if reported.get(order.name) not in true:
            yield f"{order.name} is reported as {reported.get(order.name)}, and its receipts are {receipts}"
    if evidence.charges.get(run["run_id"], 0) < sum(len(rounds) + 1 for rounds in job.rounds.values()):
        yield "the ledger lacks some of its requests"


def _may_fail(evidence, job, run):
    match run["error"]["code"]:
        case "budget_exceeded":
            return _has_spent(evidence, job.user)
        case "interrupted":
            return job.over_chat or evidence.recoveries[run["run_id"]] == MAX_RECOVERIES
        case "cancelled":  # its caller gave up on a frozen daemon
            return job.over_chat
        case code:
            return bool(job.provider_fault) and code != "internal"


def _has_spent(evidence, user):
    budget = evidence.budgets.get(user)
    return budget is not None and budget["spent"] >= budget["limit"]


def _excess(evidence, user):
    """What a user has spent beyond their budget and one request."""
    budget = evidence.budgets[user]
    return round((budget["spent"] - budget["limit"]) * NANO) - evidence.dearest.get(user, 0)


def _check_budgets(evidence):
    for user, budget in evidence.budgets.items():
        if _excess(evidence, user) > evidence.charged_on_waking[user]:
            rows = evidence.ledger[user]
            yield f"{user} spent ${budget['spent']} of ${budget['limit']}, more than one request over, in {rows}"
    if evidence.reservations:
        yield f"{len(evidence.reservations)} reservations are left, such as {evidence.reservations[0]}"
