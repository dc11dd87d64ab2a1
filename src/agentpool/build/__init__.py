"""Builds the nodes that a manifest defines."""
