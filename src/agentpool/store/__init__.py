"""The database: its schema, its transactions, and for each table a module of functions that take a connection."""
