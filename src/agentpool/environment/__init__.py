"""Where the built-in tools work: a session's folder, its files and its processes."""
