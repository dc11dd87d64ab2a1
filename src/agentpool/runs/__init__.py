"""Runs, from their submission to their ending."""
