"""Metrics, traces and the context of log lines. Nothing here is called for each token."""
