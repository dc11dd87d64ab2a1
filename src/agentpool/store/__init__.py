"""The database: its schema, its transactions, and for each table a module of plain functions over a connection."""
