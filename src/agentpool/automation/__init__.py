"""Unattended work: triggers, alerts, notices to webhooks, the tasks of chat apps, and the agents that users store."""
