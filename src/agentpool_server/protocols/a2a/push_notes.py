"""The session notes of push notifications. A daemon reads them before it has imported the SDK."""

TAKEOVER_INTERVAL = 5
"""Seconds between checks for subscriptions whose process has died."""

SUBSCRIPTION_NOTE = "a2a.push"
POSITION_NOTE = "a2a.push.place"
"""The position in the run's log up to which notifications are queued. Deleted after the last one."""
PROCESS_NOTE = "a2a.push.teller"
"""The id of the process that follows the run."""
