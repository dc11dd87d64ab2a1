"""Looking into runs and steering them, on the journal: checkpoints, edits, re-runs and timelines."""
