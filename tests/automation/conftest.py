from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from agentpool.automation import firings, notices, outbox, scheduler
from agentpool.manifest.triggers import TimeTriggerConfig
from tests.automation.pools import FREQUENT
from tests.automation.receiver import receiving
from tests.support.daemon import DEADLINE

TICK = timedelta(seconds=0.2)


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    """Pools in this process poll and retry sooner, and the schedule `FREQUENT` ticks faster than cron can."""
    real_ticks, epoch = TimeTriggerConfig.ticks, datetime(1970, 1, 1, tzinfo=UTC)

    def ticks(trigger, after):
        if trigger.schedule != FREQUENT:
            return real_ticks(trigger, after)
        return (epoch + number * TICK for number in count((after - epoch) // TICK + 1))

    monkeypatch.setattr(TimeTriggerConfig, "ticks", ticks)
    monkeypatch.setattr(outbox, "RETRY_DELAYS", [0.05 * 2**attempt for attempt in range(10)])
    monkeypatch.setattr(notices, "FLUSH_TIMEOUT", DEADLINE)  # a busy machine must not cut a flush short
    for module, name in (firings, "ACTIVE_INTERVAL"), (scheduler, "REGISTRY_INTERVAL"), (scheduler, "SCAN_INTERVAL"):
        monkeypatch.setattr(module, name, 0.03)


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.soak)])
def db(request, tmp_path):
    """The URL of a new database, for several pools to share. A test with `ALWAYS_BOTH` needs no soak for PostgreSQL."""
    is_file = request.param == "sqlite"
    return f"sqlite:///{tmp_path}/a.db" if is_file else request.getfixturevalue("postgres").new_database()


@pytest.fixture(scope="module")
def module_receiver():
    with receiving() as receiver:
        yield receiver
