"""Agents that work unattended."""
