"""The database: its schema, its transactions, and for each topic a module of functions that take a connection."""
