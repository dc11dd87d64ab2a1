"""Everything that can be given a message and answers it."""
