"""`MessageNode`, and what every kind of node works with: turns, transcripts, contexts, hooks and plans."""
