"""Alembic's entry point. It migrates on the connection that `upgrade` passes in."""

from alembic import context

context.configure(**context.config.attributes, render_as_batch=True)
context.run_migrations()
