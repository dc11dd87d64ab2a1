"""Schedules as other schedulers write them, and the nights when clocks change."""

from datetime import UTC, datetime
from itertools import islice

import pytest

from agentpool.errors import ManifestError
from agentpool.manifest import parse_manifest

FRIDAY_NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


def trigger_of(folder, schedule, **more):
    agent = {"model": "scripted", "triggers": [{"schedule": schedule, "prompt": "Check.", **more}]}
    return parse_manifest({"agents": {"a": agent}}, folder).agents["a"].triggers[0]


@pytest.mark.parametrize(
    ("copied", "plain"),
    [
        ("@daily", "0 0 * * *"),
        ("@midnight", "0 0 * * *"),
        ("@hourly", "0 * * * *"),
        ("@weekly", "0 0 * * 0"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        (" @Annually ", "0 0 1 1 *"),
        ("@every 15m", "*/15 * * * *"),
        ("rate(2 hours)", "0 */2 * * *"),
        ("0 9 ? * 1", "0 9 * * 1"),
        ("0 0 12 * * ?", "0 12 * * *"),
        ("0 0/5 14 1 * ?", "*/5 14 1 * *"),
        ("0 15 10 ? * MON-FRI", "15 10 * * 1-5"),
        ("0 15 10 ? * FRIL", "15 10 * * 5L"),
        ("0 15 10 ? * 6#3 *", "15 10 * * 5#3"),
        ("cron(0 18 ? * 2-6 *)", "0 18 * * 1-5"),
        ("0 12 * * ? *", "0 12 * * *"),
        ("0 9 * january,March Monday", "0 9 * 1,3 1"),
        ("0 9 * * MON-SUN", "0 9 * * *"),
        ("0 9 * * FRI-MON", "0 9 * * 5,6,0,1"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 22-2/2 * NOV-FEB *", "0 22,0,2 * 11,12,1,2 *"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "0 0 * * *"),
        ("TZ=Asia/Tokyo @daily", "0 15 * * *"),
    ],
)
def test_a_copied_schedule_has_the_times_that_its_scheduler_gives_it(tmp_path, copied, plain):
    one, other = (trigger_of(tmp_path, schedule) for schedule in (copied, plain))
    assert list(islice(one.ticks(FRIDAY_NOON), 30)) == list(islice(other.ticks(FRIDAY_NOON), 30))
    assert one.label.startswith(("At ", "Every "))


def test_an_interval_need_not_divide_a_day_and_jenkins_h_is_one_fixed_value(tmp_path):
    interval = trigger_of(tmp_path, "@every 1h10m")
    first, second = islice(interval.ticks(FRIDAY_NOON), 2)
    assert ((second - first).total_seconds(), interval.label) == (4200, "Every 70 minutes (UTC)")
    first, second = islice(trigger_of(tmp_path, "H H(2-4) * * *").ticks(FRIDAY_NOON), 2)
    assert 2 <= first.hour <= 4 and (second - first).total_seconds() == 86400
    first, second = islice(trigger_of(tmp_path, "H/15 * * * *").ticks(FRIDAY_NOON), 2)
    assert (second - first).total_seconds() == 900


@pytest.mark.parametrize(
    ("schedule", "said"),
    [
        ("@reboot", "@daily"),
        ("@every 0s", "from a second"),
        ("0 15 10 ? * 6", "name the day"),
        ("0 0 12 * * ? 2031", "the year must be"),
        ("TZ=Europe/Olso @daily", "did you mean 'Europe/Oslo'"),
        ("TZ=Asia/Tokyo @daily", "keep one"),
    ],
)
def test_a_schedule_that_is_ambiguous_or_cannot_be_kept_is_refused(tmp_path, schedule, said):
    with pytest.raises(ManifestError, match=said):
        trigger_of(tmp_path, schedule, timezone="Europe/Oslo")


@pytest.mark.parametrize("schedule", ["0 30 1 * * *", "20 30 2 * * *", "20 30 1 * * ?"])
@pytest.mark.parametrize("night", [datetime(2027, 3, 14, tzinfo=UTC), datetime(2027, 11, 7, tzinfo=UTC)])
def test_six_fields_with_a_fixed_hour_fire_once_when_the_clocks_change(tmp_path, schedule, night):
    trigger = trigger_of(tmp_path, schedule, timezone="America/New_York")
    first, second = islice(trigger.ticks(night), 2)
    assert (first.day, second.day, first.second) == (night.day, night.day + 1, int(schedule.split()[0]))
    assert next(trigger.ticks(first)) == second
