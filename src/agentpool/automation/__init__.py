"""Unattended work: triggers, alerts, the outbox for webhooks, and the agents that users store."""
