"""Metrics, traces and log formats. Nothing here is called for each token."""
