"""The debugger: checkpoints, edits, re-runs and timelines, all built on a run's journal."""
