"""Running a pool for other people: their API keys, and the export and erasure of their data."""
