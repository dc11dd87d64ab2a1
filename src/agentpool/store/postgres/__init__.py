"""The store on PostgreSQL. It needs the `postgres` extra, and is imported only for a URL that names it."""
