"""The soak that `scripts/soak` runs. `docs/operating/crashes.md` describes it."""
